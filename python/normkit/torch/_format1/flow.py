"""Which layer's output a call takes, as format 1's `fold` followed a method."""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from normkit.torch._convert import known
from normkit.torch._scope import attribute

NO_SOURCE = None, True


def is_linear(module: Any) -> bool:
    return getattr(known.LAYERS.get(type(module)), "role", None) == "linear"


class Method(ast.NodeTransformer):
    def __init__(self, module: nn.Module, tree: ast.FunctionDef) -> None:
        self.module, self.self_name = module, tree.args.args[0].arg
        self.generic_visit(tree)
        self.parents = {part: one for one in ast.walk(tree) for part in ast.iter_child_nodes(one)}

    def visit_If(self, node: ast.If) -> Any:
        """A test of whether a layer is there gives way to its branch."""
        self.generic_visit(node)
        match node.test:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                if self.resolve(left) is not None:
                    return node.orelse if isinstance(test, ast.Is) else node.body
        return node

    def resolve(self, node: ast.AST | None) -> nn.Module | None:
        found = None
        match node:
            case ast.Name(name) if name == self.self_name:
                found = self.module
            case ast.Attribute(owner, name) if (parent := self.resolve(owner)) is not None:
                found = attribute(parent, name)
            case ast.Subscript(owner, index) if (parent := self.resolve(owner)) is not None:
                children, key = list(parent.children()), ast.unparse(index).strip("'")
                is_last = key[:1] == "-" and key[1:].isdigit() and int(key[1:]) <= len(children)
                found = children[int(key)] if is_last else attribute(parent, key)
        return found if isinstance(found, nn.Module) else None

    def source(self, call: ast.Call) -> tuple[nn.Module | None, bool]:
        """The module whose output goes straight and only to this call, and whether that is sure."""
        given = call.args[0]
        if not isinstance(given, ast.Name):
            return self._callee(given), True
        around = list(self._around(call))
        statement = next(node for node in around if isinstance(node, ast.stmt))
        names = [n for n in self.parents if isinstance(n, ast.Name) and n.id == given.id]
        stores = [self.parents[name] for name in names if isinstance(name.ctx, ast.Store)]
        first = max((s for s in stores if _start(s) < _start(statement)), key=_start, default=None)
        if not isinstance(first, ast.Assign) or (layer := self._callee(first.value)) is None:
            return NO_SOURCE
        is_last = statement in stores or isinstance(statement, ast.Return)
        others = [n for n in names if isinstance(n.ctx, ast.Load) and n is not given]
        if any(
            _end(first) <= _start(n) and (not is_last or _start(n) < _end(statement))
            for n in others
        ):
            return NO_SOURCE

        block = next(
            b for _, b in ast.iter_fields(self.parents[first]) if type(b) is list and first in b
        )
        if self._passes_another(block[: block.index(first) + 1]):
            return NO_SOURCE
        after = block[block.index(first) + 1 :]
        following = next(
            (one for one in after if one is statement or not self._is_shortcut(one)), None
        )
        if following is statement:
            is_looped = any(isinstance(node, ast.For | ast.While) for node in around)
            path = itertools.pairwise(around[: around.index(statement) + 1])
            return layer, all(itertools.starmap(_leads, path)) and (is_last or not is_looped)
        # Any other simple statement ended the wait, and a branch made the pair uncertain.
        is_ended = isinstance(following, ast.Assign | ast.AugAssign | ast.Expr | ast.Assert)
        is_optional = isinstance(following, ast.If) and following in around
        return NO_SOURCE if is_ended or is_optional else (layer, False)

    def _callee(self, node: ast.expr) -> nn.Module | None:
        return self.resolve(node.func) if isinstance(node, ast.Call) else None

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        yield node
        if node in self.parents:
            yield from self._around(self.parents[node])

    def _is_shortcut(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name()], ast.Call(callee, [ast.Name()], [])):
                return self.resolve(callee) is not None
        return False

    def _passes_another(self, statements: list[ast.stmt]) -> bool:
        """Whether the last runs while another layer's output waits. Only one could."""
        named: set[str] = set()
        for earlier, later in reversed(list(itertools.pairwise(statements))):
            if not self._is_shortcut(later):
                break
            named |= {node.id for node in ast.walk(later) if isinstance(node, ast.Name)}
            match earlier:
                case ast.Assign([ast.Name(name)], value) if is_linear(self._callee(value)):
                    return name not in named
        return False


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _leads(node: ast.AST, parent: ast.AST) -> bool:
    """Whether nothing that acts is evaluated before `node` within its parent."""
    match parent:
        case ast.Call(callee, [first, *_]) if node is first:
            return not any(isinstance(part, ast.Call) for part in ast.walk(callee))
        case ast.BinOp(ast.Name(), ast.Add()) | ast.Return() | ast.Assign([ast.Name()]):
            return True
        case ast.Call(first) | ast.Attribute(first) | ast.BinOp(first) | ast.Tuple([first, *_]):
            return node is first
    return isinstance(parent, ast.Subscript) and node is parent.value

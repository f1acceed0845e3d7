"""Whether format 1 had folded a 1-D BatchNorm into a layer that has a bias of its own.

The keys are the same either way. It did if the two were only ever called one straight after the
other, and the folding could be undone.
"""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from normkit.torch._convert import classes, folded
from normkit.torch._scope import attribute, own_methods
from normkit.torch._source import decorated, parse

_FURTHEST_OFFSET = 16
"""In usual deviations of a channel. Folding could not be undone past 128 of the channel's own."""


def was_absorbed(
    model: nn.Module, layer: Any, norm: nn.Module, path: str, scale: Tensor, offset: Tensor
) -> bool:
    is_1d = issubclass(vars(norm)[folded.FORMER_CLASS], nn.BatchNorm1d | nn.SyncBatchNorm)
    if not (is_1d and layer.bias is not None and layer.weight.dtype.itemsize >= 4 and scale.all()):
        return False
    uses = _Uses(model)
    owners = sum(layer.weight is one for _, one in model.named_parameters(remove_duplicate=False))
    if owners > 1 or not 0 < uses.pairs[layer, norm] == uses.calls[layer] == uses.calls[norm]:
        return False
    is_near = (offset / scale).abs().max() < _FURTHEST_OFFSET * (1 / scale).abs().median()
    if not is_near or layer in uses.unclear or norm in uses.unclear:
        raise RuntimeError(
            f"this state dict of normkit 0.1.0 does not show whether {path}scale is in the weights"
            " of the layer before: load the weights from before `fold`, or a pickle of the model"
        )
    return True


class _Uses:
    """The places in a model's code that name each of its modules."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: Counter[Any] = Counter()
        self.pairs: Counter[Any] = Counter()
        self.unclear: set[nn.Module] = set()
        """Those that a forward pass does more with than call."""
        for module in model.modules():
            kind = classes.original_class(type(module))
            if kind.forward is nn.Sequential.forward:
                self.calls.update(iter(module))  # type: ignore[call-overload]
                self.pairs.update(itertools.pairwise(module))  # type: ignore[arg-type]
            elif any(True for _ in module.children()):
                methods = {name: decorated(function)[-1] for name, function in own_methods(kind)}
                running = {"forward", *methods.get("forward", parse).__code__.co_names}
                for name, function in methods.items():
                    if (tree := parse(function)) and tree.args.args:
                        self._read(_Method(module, tree), name in running)

    def _read(self, method: "_Method", is_running: bool) -> None:
        for parent in ast.walk(method.tree):
            self.pairs.update(method.pairs_in(parent))
            for node in ast.iter_child_nodes(parent):
                found = method.resolve(node)
                if found is None or found is method.module or method.resolve(parent) is not None:
                    continue
                if node is getattr(parent, "func", None):
                    self.calls[found] += 1
                elif is_running and not isinstance(parent, ast.Compare | ast.If):
                    is_sequence = isinstance(found, nn.Sequential)
                    self.unclear.update(found.children() if is_sequence else [found])


class _Method:
    def __init__(self, module: nn.Module, tree: ast.FunctionDef) -> None:
        self.module, self.tree = module, tree

    def resolve(self, node: ast.AST) -> nn.Module | None:
        found = None
        match node:
            case ast.Name(name) if name == self.tree.args.args[0].arg:
                found = self.module
            case ast.Attribute(owner, name) if (parent := self.resolve(owner)) is not None:
                found = attribute(parent, name)
            case ast.Subscript(owner, index) if (parent := self.resolve(owner)) is not None:
                children, key = list(parent.children()), ast.unparse(index).strip("'")
                is_last = key[0] == "-" and key[1:].isdigit() and int(key[1:]) <= len(children)
                found = children[int(key)] if is_last else attribute(parent, key)
        return found if isinstance(found, nn.Module) else None

    def pairs_in(self, node: ast.AST) -> Iterator[tuple[Any, Any]]:
        match node:
            case ast.Call(second, [ast.Call(first)]):
                yield self.resolve(first), self.resolve(second)
        for block in (getattr(node, "body", ()), getattr(node, "orelse", ())):
            statements = list(self._run(block)) if isinstance(block, list) else []
            for index, statement in enumerate(statements):
                match statement:
                    case ast.Assign([ast.Name(name)], ast.Call(first)):
                        yield self.resolve(first), self._reader(name, statements[index + 1 :])

    def _run(self, block: list[ast.stmt]) -> Iterator[ast.stmt]:
        """The statements, with the branch in place of each test of whether a layer is there."""
        for statement in block:
            match statement:
                case ast.If(ast.Compare(left, [ast.IsNot()], [ast.Constant(None)])) if (
                    self.resolve(left) is not None
                ):
                    yield from self._run(statement.body)
                case _:
                    yield statement

    def _reader(self, name: str, statements: list[ast.stmt]) -> nn.Module | None:
        """The module that the variable is next passed to, on every path."""
        for statement in statements:
            nodes = list(ast.walk(statement))
            if any(getattr(node, "id", None) == name for node in nodes):
                calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
                call = next((c for c in calls if getattr(c.args[0], "id", None) == name), None)
                return self.resolve(call.func) if call and not hasattr(statement, "body") else None
        return None

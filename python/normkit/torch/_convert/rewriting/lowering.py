"""The last changes to a rewritten tree, which only make it cheap to run."""

import ast
from typing import Any

from normkit.torch._convert.rewriting.effects import METADATA, PURE_METHODS
from normkit.torch._convert.rewriting.routing import RUNTIME, runtime

_CALLEE = f"{RUNTIME}_callee"


def _doubt(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(runtime("doubt", at)), at)


class Lowering(ast.NodeTransformer):
    """Looks each call's route up in place, and ends `trust` wherever other code may have run."""

    def __init__(self) -> None:
        self._may_assign = True

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), function)) if name == RUNTIME:
                is_direct = function == "call" and not isinstance(node.args[1], ast.Starred)
                return self._routed(node) if is_direct and self._may_assign else node
            case ast.Call(ast.Attribute(attr=name)) if name in METADATA or name in PURE_METHODS:
                return node
            case ast.Call(ast.Name("super" | "isinstance" | "len" | "getattr" | "hasattr")):
                return node
        both = ast.Tuple([node, runtime("doubt", node)], ast.Load())
        return ast.copy_location(ast.Subscript(both, ast.Constant(0), ast.Load()), node)

    def _routed(self, node: ast.Call) -> ast.Call:
        kept = ast.NamedExpr(ast.Name(_CALLEE, ast.Store()), node.args[0])
        key = runtime("id_of", node, runtime("type_of", node, kept))
        node.func = runtime("route", node, key, node.func)
        node.args[0] = ast.Name(_CALLEE, ast.Load())
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        """Python allows no `:=` here."""
        before, self._may_assign = self._may_assign, False
        self.generic_visit(node)
        self._may_assign = before
        return node

    def visit_Lambda(self, node: ast.Lambda | ast.GeneratorExp) -> ast.AST:
        """Anything may run these, and go on afterwards."""
        self.generic_visit(node)
        field = "body" if isinstance(node, ast.Lambda) else "elt"
        parts = [runtime("doubt", node), getattr(node, field), runtime("doubt", node)]
        setattr(
            node, field, ast.Subscript(ast.Tuple(parts, ast.Load()), ast.Constant(1), ast.Load())
        )
        return node

    visit_GeneratorExp = visit_Lambda

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        self.generic_visit(node)
        start = int(ast.get_docstring(node) is not None)
        body = ast.Try([_doubt(node), *node.body[start:]], [], [], [_doubt(node)])
        node.body[start:] = [body]
        return node

    def visit_With(self, node: ast.With | ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _doubt(node))
        if isinstance(node, ast.ExceptHandler):
            return node
        return ast.copy_location(ast.Try([node], [], [], [_doubt(node)]), node)

    visit_ExceptHandler = visit_With

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        is_local = all(isinstance(target, ast.Name | ast.Tuple) for target in node.targets)
        return node if is_local else [node, _doubt(node)]

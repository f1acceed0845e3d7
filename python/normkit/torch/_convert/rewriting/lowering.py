"""The last changes to a rewritten tree, which need no knowledge of what waits."""

import ast
import inspect
import re
from typing import Any

from normkit.torch._convert.rewriting.effects import METADATA, PURE_METHODS
from normkit.torch._convert.rewriting.routing import RUNTIME, runtime
from normkit.torch._scope import UNKNOWN, Names


def _doubt(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(runtime("doubt", at)), at)


class Lowering(ast.NodeTransformer):
    """Speeds up finding a child, and ends trust wherever other code may have run."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        self._hand_on(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), function)) if name == RUNTIME:
                if function == "call":
                    node.args[0] = self._callee(node.args[0])
                return node
            case ast.Call(ast.Attribute(attr=name)) if name in METADATA or name in PURE_METHODS:
                return node
            case ast.Call(ast.Name("super" | "isinstance" | "len" | "getattr" | "hasattr")):
                return node
        both = ast.Tuple([node, runtime("doubt", node)], ast.Load())
        return ast.copy_location(ast.Subscript(both, ast.Constant(0), ast.Load()), node)

    def _hand_on(self, node: ast.Call) -> None:
        """A wrapper may leave its call to `partial(function, self)`, or to a checkpoint."""
        is_routed = getattr(getattr(node.func, "value", None), "id", None) == RUNTIME
        match [*([] if is_routed else [node.func]), *node.args]:
            case [callee, ast.Name(name) as function, module, *_] if self._names.is_self(module):
                # Other code may tell the rewritten function from the original.
                only_calls = re.search("partial$|checkpoint", ast.unparse(callee))
                if only_calls and name in self._names.function.__code__.co_freevars:
                    node.args[is_routed] = runtime("handed_on", node, function, module)

    def _callee(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Attribute(owner, name) if self._names.is_self(owner):
                may_be_child = inspect.getattr_static(self._names.owner, name, UNKNOWN) is UNKNOWN
                return runtime("child", node, owner, ast.Constant(name)) if may_be_child else node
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

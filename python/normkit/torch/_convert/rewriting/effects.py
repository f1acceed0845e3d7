"""What evaluating an expression can do to a norm that has not run yet."""

import ast
import enum

from normkit.torch._convert.known import CASTS
from normkit.torch._description import STATE
from normkit.torch._scope import Names

# Methods of a tensor that leave it as it is, and functions that only ask about their arguments.
PURE_METHODS = frozenset(
    {"chunk", "contiguous", "expand", "float", "permute", "reshape", "squeeze", "tanh", "to"}
    | {"transpose", "type", "type_as", "unbind", "unsqueeze", "view"}
)
_QUESTIONS = (getattr, hasattr, isinstance, len)
METADATA = frozenset({"device", "dim", "dtype", "ndim", "shape", "size"})
_STRUCTURE = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Slice, ast.Starred, ast.keyword),
    *(ast.BoolOp, ast.IfExp, ast.JoinedStr, ast.FormattedValue),
    *(ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop),
)


class Effect(enum.IntEnum):
    NONE = 0
    READS = 1
    """It may read a tensor's values, and so the running statistics that a norm is yet to update."""
    ACTS = 2


class Effects:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._totals: dict[ast.AST, Effect] = {}

    def total(self, node: ast.AST) -> Effect:
        """The effect of `node` with all its parts, as they were when first asked."""
        if node not in self._totals:
            parts = list(ast.iter_child_nodes(node))
            if isinstance(node, ast.Call) and self.is_lookup(node.func):
                parts.remove(node.func)
            self._totals[node] = max([self.own(node), *map(self.total, parts)])
        return self._totals[node]

    def is_lookup(self, node: ast.expr) -> bool:
        """Whether `node`, which is to be called, only finds something that exists already."""
        match node:
            case ast.Attribute(ast.Call(ast.Name("super"))) | ast.Name():
                return True
            case ast.Attribute(owner):
                return not self._names.is_property(node) and self.is_lookup(owner)
            case ast.Subscript(owner, index):
                return self.is_lookup(owner) and self.total(index) < Effect.ACTS
        return False

    def own(self, node: ast.AST) -> Effect:
        """The effect of the last step of `node`, once its parts have been evaluated."""
        match node:
            case ast.Attribute() if self._names.is_property(node):
                return Effect.ACTS
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in STATE:
                return Effect.READS
            case ast.Attribute(ast.Name()) | ast.UnaryOp(ast.Not()):
                return Effect.NONE
            case ast.Attribute(attr=name) | ast.Call(ast.Attribute(attr=name)) if name in METADATA:
                return Effect.NONE
            case ast.Compare(left, relations, others):
                is_identity = all(isinstance(one, ast.Is | ast.IsNot) for one in relations)
                is_text = all(isinstance(getattr(one, "value", None), str) for one in others)
                is_local = any(isinstance(one, ast.Name) for one in (left, *others))
                return Effect.READS if is_local and not (is_identity or is_text) else Effect.NONE
            case ast.Attribute() | ast.Subscript() | ast.BinOp() | ast.UnaryOp():
                return Effect.READS
            case ast.Call(ast.Attribute(owner, name), args) if name in PURE_METHODS:
                may_be_layer = len(args) == 1 and name not in CASTS and not _is_size(args[0])
                return Effect.ACTS if may_be_layer or self._names.is_self(owner) else Effect.READS
            case ast.Call(callee) if any(self._names.resolve(callee) is f for f in _QUESTIONS):
                return Effect.NONE
        return Effect.NONE if isinstance(node, _STRUCTURE) else Effect.ACTS


def _is_size(node: ast.expr) -> bool:
    """Whether `node` is plainly a size or an axis. A layer may be called `expand` too."""
    match node:
        case ast.Subscript(inner) | ast.Call(inner) | ast.UnaryOp(operand=inner):
            return _is_size(inner)
        case ast.Attribute(attr=name):
            return name in METADATA
        case ast.BinOp(left, _, right):
            return _is_size(left) and _is_size(right)
    return isinstance(node, ast.Constant | ast.Tuple | ast.List | ast.Starred)

"""What a model's own code does that `convert` and `fold` could disturb.

It may ask about the classes of its modules, or change a tensor where autograd cannot see.
"""

import ast
import dis
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from normkit._native import IdCache
from normkit.torch._convert import classes, known
from normkit.torch._scope import UNKNOWN, Names, own_methods
from normkit.torch._source import codes, decorated, parse

_TELLING = frozenset({"type", "__class__", "isinstance", "issubclass", "data"})
_TESTS = {dis.opmap["MATCH_CLASS"], dis.opmap["IS_OP"]}
_MESSAGES = ("warn", "warning", "warning_once", "info", "debug", "error", "print", "_assert")


class Demands(NamedTuple):
    """`UNKNOWN` stands for a class that only the running code knows."""

    by_identity: list[Any]
    """The classes that it compares with `is`."""
    by_kind: list[Any]
    """Those that it tests for in any way, on the way to a result."""
    writes_data: bool
    """Whether a forward pass may change an activation through `.data`."""


def demands_of(modules: list[nn.Module]) -> Demands:
    kinds = {classes.original_class(type(module)) for module in modules}
    methods = [method for kind in kinds for method in _methods(kind)]
    running, more = set[str](), {"forward", "__call__"}
    while more:
        running |= more
        more = {name for one in methods if one.name in more for name in one.names} - running
    found = Demands([], [], any(one.writes_data for one in methods if one.name in running))
    for one in methods:
        found.by_identity.extend(one.by_identity if one.name != "__init__" else ())
        if one.name in running:
            found.by_kind.extend(one.by_kind)
        elif one.has_result and one.name != "__init__":
            found.by_kind.extend(kind for kind in one.by_kind if kind is not UNKNOWN)
    return found


def names_itself(kind: type) -> bool:
    """Whether it calls `super(type(self), self)`, which no subclass survives."""
    return any(method.names_itself for method in _methods(kind))


class _Method(ast.NodeVisitor):
    """What a method does, or a global function that it calls."""

    def __init__(self, name: str, function: FunctionType, owner: type | None) -> None:
        self.name = name
        self.names = {name for code in codes(function.__code__) for name in code.co_names}
        self.by_identity: list[Any] = []
        self.by_kind: list[Any] = []
        self.has_result = self.names_itself = self.writes_data = False
        if _TELLING.isdisjoint(self.names) and not _has_test(function):
            return
        tree, self._scope = parse(function), Names(function, owner)
        nodes = list(ast.walk(tree)) if tree else []
        self._types = {name for node in nodes for name in _bound_to_type(node)}
        for node in nodes:
            self._scope.note_import(node)
        # A loop's variable is a parameter, as in an update of averaged weights.
        loops = [node.target for node in nodes if isinstance(node, ast.For)]
        self._looped = {getattr(part, "id", None) for loop in loops for part in ast.walk(loop)}
        if tree:
            self.generic_visit(tree)
        # The cache must not keep the class alive.
        del self._scope

    def visit_Return(self, node: ast.Return) -> None:
        self.has_result |= node.value is not None and getattr(node.value, "id", "") != "self"
        self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> None:
        pass

    def visit_Assert(self, node: ast.Assert) -> None:
        self.visit(node.test)

    def visit_MatchClass(self, node: ast.MatchClass) -> None:
        self.by_kind += self._classes(node.cls)
        self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.writes_data |= self._is_data(node.target)
        self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.writes_data |= isinstance(node.ctx, ast.Store) and self._is_data(node)
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self._note_escape(node)

    def visit_Call(self, node: ast.Call) -> None:
        match node:
            case ast.Call(ast.Name("super"), [first, _]):
                self.names_itself |= self._is_type(first)
            case ast.Call(ast.Name("isinstance" | "issubclass"), [value, kinds]):
                self.by_kind += self._classes(kinds)
                self._visit_all([] if self._is_type(value) else [value])
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _MESSAGES:
                pass
            case ast.Call(maker, args, keywords) if _operand_of_type(maker):
                self._visit_all([*args, *keywords])
            case ast.Call(ast.Attribute(owner, name)) if name.endswith("_"):
                self.writes_data |= self._is_data(owner)
                self.generic_visit(node)
            case _:
                self._note_escape(node)

    def visit_Compare(self, node: ast.Compare) -> None:
        sides = [node.left, *node.comparators]
        others = [side for side in sides if not self._is_type(side)]
        is_identity = isinstance(node.ops[0], ast.Is | ast.IsNot)
        if len(sides) == 2 and len(others) == 1:
            asked = list(self._classes(others[0]))
            self.by_kind += asked
            self.by_identity += asked if is_identity else ()
            return
        # A class may have come here by any way.
        for found in map(self._scope.resolve, others if is_identity else ()):
            self.by_identity += [found] if isinstance(found, type) else ()
        self.generic_visit(node)

    def _visit_all(self, nodes: list[Any]) -> None:
        for node in nodes:
            self.visit(node)

    def _note_escape(self, node: ast.expr) -> None:
        """A class that is not compared on the spot may be looked up, or have its name read."""
        operand = _operand_of_type(node)
        if operand is not None and not self._scope.is_self(operand):
            self.by_kind.append(UNKNOWN)
        self.generic_visit(node)

    def _is_type(self, node: ast.expr) -> bool:
        return _operand_of_type(node) is not None or getattr(node, "id", None) in self._types

    def _is_data(self, node: ast.expr) -> bool:
        """Whether `node` is some of the `.data` of a variable."""
        match node:
            case ast.Attribute(ast.Name(name) as owner, "data"):
                return not self._scope.is_self(owner) and name not in self._looped
            case ast.Subscript(inner) | ast.Call(ast.Attribute(inner, "view" | "narrow")):
                return self._is_data(inner)
        return False

    def _classes(self, node: ast.expr) -> Iterator[Any]:
        match node:
            case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
                for part in parts:
                    yield from self._classes(part)
            case ast.BinOp(left, ast.BitOr(), right):
                yield from (*self._classes(left), *self._classes(right))
            case ast.Constant() | ast.Call(ast.Name("type"), [ast.Constant()]):
                pass
            case _:
                found = self._scope.resolve(node)
                is_many = isinstance(found, tuple | list | set | frozenset | dict)
                yield from found if is_many else getattr(found, "__args__", [found])


@IdCache
def _methods(kind: type) -> list[_Method]:
    found = []
    for owner in kind.__mro__:
        for name, method in own_methods(owner) if hasattr(owner, "forward") else ():
            method = decorated(method)[-1]
            if name in vars(owner) and _is_models(method):
                named = map(method.__globals__.get, method.__code__.co_names)
                helpers = filter(_is_models, [decorated(f)[-1] for f in named if _is_models(f)])
                found += [_Method(name, method, owner), *(_Method(name, f, None) for f in helpers)]
    return found


def _is_models(function: Any) -> bool:
    return type(function) is FunctionType and known.may_rewrite(function)


def _has_test(function: FunctionType) -> bool:
    return any(_TESTS.intersection(code.co_code[::2]) for code in codes(function.__code__))


def _operand_of_type(node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Call(ast.Name("type"), [operand]) | ast.Attribute(operand, "__class__"):
            return operand
    return None


def _bound_to_type(node: ast.AST) -> list[str]:
    match node:
        case ast.Assign([ast.Name(name)], value) | ast.NamedExpr(ast.Name(name), value):
            return [name] if _operand_of_type(value) else []
    return []

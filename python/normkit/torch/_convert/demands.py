"""What a model's own code does that `convert` and `fold` could disturb.

It may ask about the classes of its modules, or change a tensor where autograd cannot see.
"""

import ast
import dis
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, get_args

from torch import nn
from torch.autograd import Function

from normkit._native import IdCache
from normkit.torch._convert import known
from normkit.torch._convert.data_writes import writes_data
from normkit.torch._convert.metaclass import original_class
from normkit.torch._scope import UNKNOWN, Names
from normkit.torch._source import codes, decorated, parse

_TELLING = frozenset({"type", "__class__", "isinstance", "issubclass", "data"})
_TESTS = {dis.opmap["MATCH_CLASS"], dis.opmap["IS_OP"]}
_MESSAGES = {"warn", "warning", "warning_once", "info", "debug", "error", "print", "_assert"}
"""Calls of these only tell the user something."""


class Demands(NamedTuple):
    """`UNKNOWN` stands for a class that only the running code knows."""

    by_identity: list[Any]
    """The classes that it compares with `is`."""
    by_kind: list[Any]
    """Those that it tests for in any way, on the way to a result."""
    by_mode: list[Any]
    """Those that `train` tests for."""
    writes_data: bool
    """Whether a forward pass may change an activation through `.data`."""


def demands_of(modules: list[nn.Module]) -> Demands:
    kinds = {original_class(type(module)) for module in modules}
    parents = {original_class(type(m)) for m in modules if any(True for _ in m.children())}
    methods = [(one, kind in parents) for kind in kinds for one in _methods(kind)]

    def reached(*first: str) -> set[str]:
        names, more = set[str](), set(first)
        while more:
            names |= more
            more = {name for one, _ in methods if one.name in more for name in one.names} - names
        return names

    running, switching = reached("forward", "__call__"), reached("train")
    found = Demands([], [], [], any(one.writes_data for one, _ in methods if one.name in running))
    for one, has_children in methods:
        if one.name == "__init__":
            continue
        found.by_identity.extend(one.by_identity)
        found.by_mode.extend(one.by_kind if one.name in switching else ())
        if one.name in running and has_children:
            found.by_kind.extend(one.by_kind)
        elif one.name in running or one.has_result:
            found.by_kind.extend(kind for kind in one.by_kind if kind is not UNKNOWN)
    return found


def names_itself(kind: type) -> bool:
    """Whether it calls `super(type(self), self)`, which no subclass survives."""
    return any(method.names_itself for method in _methods(kind))


def comparers_of(kind: type) -> Iterator[type]:
    """The loaded classes of modules that name it in an `is`, where the model is not known yet."""
    others: list[type] = [nn.Module]
    for other in others:
        others += type.__subclasses__(other)
        functions = (function for one in vars(other).values() if (function := _models_code(one)))
        if any(kind.__name__ in function.__code__.co_names for function in functions) and any(
            kind is compared for method in _methods(other) for compared in method.by_identity
        ):
            yield other


class _Method(ast.NodeVisitor):
    """What a method does, or a global function that it calls."""

    def __init__(self, name: str, function: FunctionType, owner: type | None) -> None:
        self.name = name
        self.names = {
            name for code in codes(function.__code__) for name in code.co_names
        } - _MESSAGES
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
        if tree:
            self.generic_visit(tree)
            self.writes_data = "data" in self.names and writes_data(tree, self._scope)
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
                yield from found if is_many else get_args(found) or [found]


@IdCache
def _methods(kind: type) -> list[_Method]:
    found: list[_Method] = []
    for owner in sorted(kind.__mro__, key=lambda base: not issubclass(base, nn.Module)):
        # A library's mixins are long, and most of their methods have no part in a forward pass.
        named = {"forward", *(name for one in found if one.name == "forward" for name in one.names)}
        for name, value in vars(owner).items():
            is_bare = isinstance(value, staticmethod | classmethod)
            is_used = issubclass(owner, nn.Module) or name in named
            if is_used and (method := _models_code(value.__func__ if is_bare else value)):
                found.append(_Method(name, method, None if is_bare else owner))
                found += [_Method(name, helper, None) for helper in _helpers(method)]
    return found


def _helpers(method: FunctionType) -> list[FunctionType]:
    """The functions that it names, globally or in a module, and such autograd functions' `forward`.

    Those in its own file lead to more.
    """
    found = [method]
    for caller in (one for one in found if one.__globals__ is method.__globals__):
        names = [name for code in codes(caller.__code__) for name in code.co_names]
        values = list(map(caller.__globals__.get, names))
        modules = [value for value in values if isinstance(value, ModuleType)]
        for value in (*values, *(vars(module).get(name) for module in modules for name in names)):
            is_function = isinstance(value, type) and issubclass(value, Function)
            function = _models_code(getattr(value, "forward", None) if is_function else value)
            found += [function] if function and function not in found else []
    return found[1:]


def _models_code(value: Any) -> FunctionType | None:
    """The function within any decorators, if it is the model's and no library's."""
    function = decorated(value)[-1] if type(value) is FunctionType else None
    return function if type(function) is FunctionType and known.may_rewrite(function) else None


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

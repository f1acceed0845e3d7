"""The classes that a model's own code asks about, and that its modules must therefore keep."""

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from normkit._native import IdCache
from normkit.torch._convert import known
from normkit.torch._scope import Names, own_methods
from normkit.torch._source import codes, decorated, parse

_ASKING = frozenset({"type", "__class__", "isinstance", "issubclass"})


class Tests(NamedTuple):
    by_identity: list[Any]
    """Those compared with `is`, and `UNKNOWN` for one that only the running code knows."""
    by_kind: list[Any]
    """Those that a method with a result tests for in any way."""
    names_itself: bool
    """Whether it calls `super(type(self), self)`, which no subclass survives."""


@IdCache
def tests_in(kind: type) -> Tests:
    by_identity: list[Any] = []
    by_kind: list[Any] = []
    names_itself = False
    for name, function in _functions(kind):
        tree, names = parse(function), Names(function, None)
        if tree is None:
            continue
        is_building = name == "__init__"
        results = [
            getattr(node, "value", None) for node in ast.walk(tree) if type(node) is ast.Return
        ]
        has_result = not is_building and any(
            node and getattr(node, "id", "") != "self" for node in results
        )
        for node in ast.walk(tree):
            asked: list[Any] = []
            match node:
                case ast.Call(ast.Name("super"), [first, _]):
                    names_itself |= _is_type_of(first)
                case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]):
                    asked = list(_classes(classes, names))
                case ast.Compare(left, [relation], [right]) if _is_type_of(left) != _is_type_of(
                    right
                ):
                    asked = list(_classes(right if _is_type_of(left) else left, names))
                    is_identity = isinstance(relation, ast.Is | ast.IsNot)
                    by_identity += asked if is_identity and not is_building else ()
            by_kind += asked if has_result else ()
    return Tests(by_identity, by_kind, names_itself)


def _functions(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The methods that may ask about a class, and the global functions that they call."""
    for owner in kind.__mro__:
        for name, method in own_methods(owner) if hasattr(owner, "forward") else ():
            method = decorated(method)[-1]
            if name in vars(owner) and type(method) is FunctionType and known.may_rewrite(method):
                helpers = map(method.__globals__.get, method.__code__.co_names)
                for function in (method, *helpers):
                    if type(function) is FunctionType and _asks(function):
                        yield name, function


def _asks(function: FunctionType) -> bool:
    is_asking = any(_ASKING.intersection(code.co_names) for code in codes(function.__code__))
    return is_asking and known.may_rewrite(function)


def _is_type_of(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name("type"), [_]) | ast.Attribute(attr="__class__"):
            return True
    return False


def _classes(node: ast.expr, names: Names) -> Iterator[Any]:
    match node:
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
            for part in parts:
                yield from _classes(part, names)
        case ast.BinOp(left, ast.BitOr(), right):
            yield from (*_classes(left, names), *_classes(right, names))
        case ast.Constant() | ast.Call(ast.Name("type"), [ast.Constant()]):
            pass
        case _:
            found = names.resolve(node)
            yield from (
                found if isinstance(found, tuple | list | set | frozenset | dict) else [found]
            )

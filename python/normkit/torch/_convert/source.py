"""From a function to its syntax tree, and back."""

import __future__

import ast
import functools
import linecache
import pickle
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from normkit.torch._convert import pending

RUNTIME = "_normkit"


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=16)
def _compiled(text: str, flags: int) -> list[tuple[ast.stmt, set[CodeType]]]:
    """A file's statements, each with the code that it gives. A notebook compiles them singly."""

    def codes(body: list[ast.stmt]) -> set[CodeType]:
        return set(_codes(compile(ast.Module(body, []), "", "exec", flags, dont_inherit=True)))

    body = ast.parse(text).body
    whole = codes(body)
    return [(statement, whole | codes([statement])) for statement in body]


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


@functools.lru_cache(maxsize=1024)
def _definition(function: FunctionType) -> bytes | None:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        statements = _compiled(text, _future_flags(code))
    except SyntaxError:
        return None
    for statement, codes in statements:
        for node in ast.walk(statement) if code in codes else ():
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
                if first == code.co_firstlineno:
                    return pickle.dumps(node)
    return None


def parse(function: FunctionType) -> ast.FunctionDef | None:
    """A fresh tree, or `None` unless there is source that compiles to the very code that runs."""
    definition = _definition(function)
    return None if definition is None else pickle.loads(definition)


def rebuild(function: FunctionType, tree: ast.FunctionDef) -> FunctionType:
    """`function` with the body of `tree`, and its own globals, closure, defaults and lines."""
    original = function.__code__
    cells: dict[str, Any] = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[RUNTIME] = CellType(pending)
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    tree.name = f"{RUNTIME}_method"
    outer.body[0].body = [tree]
    ast.fix_missing_locations(outer)
    module = compile(outer, original.co_filename, "exec", _future_flags(original), True)
    code = next(code for code in _codes(module) if code.co_name == tree.name)
    rebuilt = FunctionType(
        code.replace(co_name=original.co_name),
        function.__globals__,
        function.__name__,
        function.__defaults__,
        tuple(cells[name] for name in code.co_freevars),
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt

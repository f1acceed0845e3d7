"""From a function to its syntax tree."""

import __future__

import ast
import functools
import linecache
import pickle
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple


def codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of each function within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


class _Place(NamedTuple):
    definition: ast.FunctionDef
    statement: ast.stmt
    owner: str
    """The name of the innermost class around it."""


class _File:
    """The functions of a source file, by their first lines."""

    def __init__(self, text: str, flags: int) -> None:
        self.body, self.flags = ast.parse(text).body, flags
        self.places: dict[int, _Place] = {}
        self.compiled: dict[ast.stmt | None, set[CodeType]] = {}
        for statement in self.body:
            self.index(statement, statement, "")

    def index(self, node: ast.AST, statement: ast.stmt, owner: str) -> None:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            self.places[first] = _Place(node, statement, owner)
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                self.index(child, statement, node.name if isinstance(node, ast.ClassDef) else owner)

    def gives(self, code: CodeType, statement: ast.stmt | None) -> bool:
        """Whether one statement, or with `None` the file, compiles to `code`."""
        if statement not in self.compiled:
            module = ast.Module(self.body if statement is None else [statement], [])
            self.compiled[statement] = set(codes(compile(module, "", "exec", self.flags, True)))
        return code in self.compiled[statement]


_file = functools.lru_cache(maxsize=16)(_File)


@functools.lru_cache(maxsize=2048)
def _definition(code: CodeType, path: str) -> bytes | None:
    try:
        file = _file("".join(linecache.getlines(path)), future_flags(code))
        place = file.places.get(code.co_firstlineno)
        # A decorator may rename its wrapper's code, for tracebacks.
        code = code.replace(co_name=place.definition.name) if place else code
        # A notebook compiles statements singly, which gives other code.
        if place is None or not (file.gives(code, None) or file.gives(code, place.statement)):
            return None
        return pickle.dumps(_mangled(pickle.loads(pickle.dumps(place.definition)), place.owner))
    except (SyntaxError, RecursionError):
        return None


def _mangled(tree: ast.FunctionDef, owner: str) -> ast.FunctionDef:
    """Spells private names as the compiler does within a class."""
    if owner := owner.lstrip("_"):
        for node in ast.walk(tree):
            field = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}.get(type(node))
            name = getattr(node, field) if field else ""
            if field and name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{owner}{name}")
    return tree


def parse(function: Any) -> ast.FunctionDef | None:
    """A fresh tree, or `None` unless there is source that compiles to the very code that runs.

    For a decorator's wrapper it is the wrapper's own: `decorated` gives the functions within.
    """
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    definition = _definition(code, code.co_filename)
    return None if definition is None else pickle.loads(definition)


def decorated(function: Any) -> list[Any]:
    """`function`, then each function that it says it wraps, to the innermost."""
    layers = [function]
    while (inner := getattr(layers[-1], "__wrapped__", None)) is not None and inner not in layers:
        layers.append(inner)
    return layers

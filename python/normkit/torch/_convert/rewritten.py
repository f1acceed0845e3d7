"""Rewritten functions, made once for each piece of code."""

import ast
import sys
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from normkit.torch._convert import known, walk
from normkit.torch._convert.routing import RUNTIME, runtime
from normkit.torch._scope import Names
from normkit.torch._source import codes, future_flags

_CALLEE = f"{RUNTIME}_callee"

RUNTIME_CELL = CellType()
"""`runtime` puts itself here."""


class Rewriting(NamedTuple):
    code: CodeType
    takes_waiting: bool
    """Whether it can fuse its first input with something."""


# Keyed by `id`, because equal code may come from two files. An entry keeps what its key names.
_CACHE: dict[tuple[int, int, bool], tuple[Rewriting | None, CodeType, Any]] = {}


def rewriting(function: Any, owner: type | None, is_open: bool) -> Rewriting | None:
    """The rewritten code of a function, whose first argument is an `owner` if that is given."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    key = id(code), id(owner), is_open
    entry = _CACHE.get(key)
    if entry is None:
        entry = _CACHE[key] = _rewrite(function, owner, is_open), code, owner
    return entry[0]


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    """Rewritten code, with the globals, defaults and closure that `function` has now."""
    closure = (*(function.__closure__ or ()), RUNTIME_CELL)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def opened(function: Any, owner: type | None) -> tuple[FunctionType | None, bool]:
    """The open form of a function if it has one, and whether that can fuse its first input."""
    entry = _CACHE.get((id(getattr(function, "__code__", None)), id(owner), True))
    found = (
        entry[0] if entry and type(function) is FunctionType else rewriting(function, owner, True)
    )
    return (
        (None, False) if found is None else (with_code(function, found.code), found.takes_waiting)
    )


def _rewrite(function: FunctionType, owner: type | None, is_open: bool) -> Rewriting | None:
    if not known.may_rewrite(function) or walk.obstacle(function):
        return None
    try:
        tree, takes_waiting = walk.follow(Names(function, owner), is_open)
        code = _compile(_Inliner().visit(tree), function.__code__)
    except RecursionError:
        return None
    is_usable = code.co_freevars == (*function.__code__.co_freevars, RUNTIME)
    return Rewriting(code, takes_waiting) if is_usable else None


class _Inliner(ast.NodeTransformer):
    """Looks a call's route up where the call is, which spares a Python call for each layer."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "call"), [callee, first, *rest]) if (
                name == RUNTIME and not isinstance(first, ast.Starred)
            ):
                kept = ast.NamedExpr(ast.Name(_CALLEE, ast.Store()), callee)
                key = runtime("id_of", node, runtime("type_of", node, kept))
                node.func = runtime("route", node, key, node.func)
                node.args = [ast.Name(_CALLEE, ast.Load()), first, *rest]
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        """Python allows no `:=` here."""
        return node


def _compile(tree: ast.FunctionDef, original: CodeType) -> CodeType:
    """`tree` with the free variables, the file, the name and the lines of `original`."""
    outer: Any = ast.parse(f"def outer({', '.join((*original.co_freevars, RUNTIME))}): pass")
    tree.name = f"{RUNTIME}_function"
    outer.body[0].body = [tree]
    ast.fix_missing_locations(outer)
    module = compile(outer, original.co_filename, "exec", future_flags(original), True)
    code = next(code for code in codes(module) if code.co_name == tree.name)
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=original.co_qualname)
    return code.replace(co_name=original.co_name)

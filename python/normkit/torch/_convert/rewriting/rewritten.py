"""Rewritten functions, made once for each piece of code."""

import ast
import sys
import weakref
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from normkit.torch._convert import known
from normkit.torch._convert.rewriting import walk
from normkit.torch._convert.rewriting.lowering import Lowering
from normkit.torch._convert.rewriting.routing import RUNTIME
from normkit.torch._scope import Names
from normkit.torch._source import codes, future_flags

RUNTIME_CELL = CellType()
"""`runtime` puts itself here."""


class Rewriting(NamedTuple):
    code: CodeType
    takes_waiting: bool
    """Whether it can fuse its first input with something."""


# Keyed by `id`, because equal code may come from two files. An entry keeps its code, and goes with
# its class.
_CACHE: dict[tuple[int, int, bool], tuple[Rewriting | None, CodeType]] = {}


def rewriting(function: Any, owner: type | None, is_open: bool) -> Rewriting | None:
    """The rewritten code of a function, whose first argument is an `owner` if that is given."""
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    key = id(code), id(owner), is_open
    entry = _CACHE.get(key)
    if entry is None:
        entry = _CACHE[key] = _rewrite(function, owner, is_open), code
        if owner is not None:
            weakref.finalize(owner, _CACHE.pop, key, None)
    return entry[0]


def with_code(function: FunctionType, code: CodeType) -> FunctionType:
    """Rewritten code, with the globals, defaults and closure that `function` has now."""
    closure = (*(function.__closure__ or ()), RUNTIME_CELL)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _rewrite(function: FunctionType, owner: type | None, is_open: bool) -> Rewriting | None:
    if not known.may_rewrite(function) or walk.obstacle(function):
        return None
    try:
        names = Names(function, owner)
        tree, takes_waiting = walk.follow(names, is_open)
        Lowering(names).generic_visit(tree)
        code = _compile(tree, function.__code__)
    except RecursionError:
        return None
    is_usable = code.co_freevars == (*function.__code__.co_freevars, RUNTIME)
    return Rewriting(code, takes_waiting) if is_usable else None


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

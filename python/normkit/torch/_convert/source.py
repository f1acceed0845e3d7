"""From a function to its syntax tree, and back."""

import ast
from types import CellType, FunctionType
from typing import Any

from normkit.torch._convert import pending
from normkit.torch._source import codes, future_flags

RUNTIME = "_normkit"


def rebuild(function: FunctionType, tree: ast.FunctionDef) -> FunctionType:
    """`function` with the body of `tree`, and its own globals, closure, defaults and lines."""
    original = function.__code__
    cells: dict[str, Any] = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[RUNTIME] = CellType(pending)
    outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")
    tree.name = f"{RUNTIME}_method"
    outer.body[0].body = [tree]
    ast.fix_missing_locations(outer)
    module = compile(outer, original.co_filename, "exec", future_flags(original), True)
    code = next(code for code in codes(module) if code.co_name == tree.name)
    rebuilt = FunctionType(
        code.replace(co_name=original.co_name),
        function.__globals__,
        function.__name__,
        function.__defaults__,
        tuple(cells[name] for name in code.co_freevars),
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt

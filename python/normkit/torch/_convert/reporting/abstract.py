"""Stepping through a rewritten function with a model's modules and settings, but no tensors.

A test that depends on anything else takes both branches.
"""

import ast
import contextlib
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from normkit.torch._convert.metaclass import original_class
from normkit.torch._convert.rewriting.routing import RUNTIME
from normkit.torch._scope import UNKNOWN, Names, attribute, is_data
from normkit.torch._written.interpreter import OPERATORS

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, list, tuple, dict, range)
_ITERATORS = (enumerate, zip, reversed, range, len, list, tuple, sorted)
_VIEWS = ("children", "named_children", "values", "items", "keys")

_MOST_ROUNDS = 1024
"""Loops past this many rounds in one call are read once, as if their items were unknown."""

_Variables = dict[str, Any]


class Paths(frozenset[Any]):
    """What a value may be waiting as, with `None` for a path on which it is not."""


class _Super:
    def __init__(self, module: nn.Module, after: type) -> None:
        self.module, self.after = module, after


def _either(first: Any, second: Any) -> Any:
    sides = (first, second)
    if first is second or (is_data(sides) and first == second):
        return first
    if not any(isinstance(side, Paths) for side in sides):
        return UNKNOWN
    return Paths(one for side in sides for one in (side if isinstance(side, Paths) else [None]))


class Machine:
    """`runtime` stands in for the module of that name. A keyword `**` marks unknown arguments."""

    def __init__(
        self, names: Names, runtime: Any, module: Any, args: list[Any], named: _Variables
    ) -> None:
        self.names, self.runtime, self.module = names, runtime, module
        self.results: list[Any] = []
        self.jumps: list[_Variables] = []
        self.rounds = 0
        function = names.function
        self.start: _Variables = {names.self_name or "": module}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):
                self.start[name] = cell.cell_contents
        with contextlib.suppress(TypeError):
            signature = inspect.signature(function, follow_wrapped=False)
            given = {name: value for name, value in named.items() if name != "**"}
            bound = signature.bind_partial(*[module] * (module is not None), *args, **given)
            if "**" not in named:
                bound.apply_defaults()
            self.start.update(bound.arguments)

    def run(self, tree: ast.FunctionDef) -> Any:
        self.block(tree.body, self.start)
        result = self.results.pop() if self.results else UNKNOWN
        for other in self.results:
            result = _either(result, other)
        return result

    def block(self, body: list[ast.stmt], known: _Variables | None) -> _Variables | None:
        """The variables after `body`, or `None` if no path gets there."""
        for node in body:
            if known is not None:
                known = self.statement(node, known)
        return known

    def merge(self, *ends: _Variables | None) -> _Variables | None:
        reached = [end for end in ends if end is not None]
        for other in reached[1:]:
            for name in reached[0].keys() | other.keys():
                reached[0][name] = _either(reached[0].get(name, UNKNOWN), other.get(name, UNKNOWN))
        return reached[0] if reached else None

    def statement(self, node: ast.stmt, known: _Variables) -> _Variables | None:
        match node:
            case ast.If(ast.Call(ast.Attribute(ast.Name(name), "is_instance"))) if name == RUNTIME:
                return self.block(node.body, known)
            case ast.If(test, body, orelse):
                truth = self.truth(test, known)
                if truth is not None:
                    return self.block(body if truth else orelse, known)
                return self.merge(self.block(body, dict(known)), self.block(orelse, known))
            case ast.For(target, items, body):
                return self.loop(target, self.items(self.value(items, known)), body, known)
            case ast.While(_, body):
                return self.loop(ast.Tuple([]), None, body, known)
            case ast.With(_, body) | ast.Try(body):
                return self.block(body, known)
            case ast.FunctionDef(name, _, body):
                results, self.results = self.results, []
                self.block(body, known | {a.arg: UNKNOWN for a in node.args.args})
                self.results, known[name] = results, UNKNOWN
            case ast.Return(value):
                self.results.append(value and self.value(value, known))
                return None
            case ast.Break() | ast.Continue():
                self.jumps.append(known)
                return None
            case ast.Raise():
                return None
            case ast.Assign(targets, value):
                result = self.value(value, known)
                for target in targets:
                    self.assign(target, result, known)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.value(value, known), known)
            case ast.AugAssign(target, _, value):
                self.value(value, known)
                self.assign(target, UNKNOWN, known)
            case ast.Expr(value):
                self.value(value, known)
        return known

    def loop(
        self, target: ast.expr, items: Any, body: list[ast.stmt], known: Any
    ) -> _Variables | None:
        self.rounds += len(items or ())
        items = items if self.rounds <= _MOST_ROUNDS else None
        outer, skipped = self.jumps, dict(known) if items is None else None
        for item in [UNKNOWN] if items is None else items:
            if known is not None:
                self.jumps = []
                self.assign(target, item, known)
                known = self.merge(self.block(body, known), *self.jumps)
        self.jumps = outer
        return self.merge(known, skipped)

    def items(self, value: Any) -> list[Any] | None:
        is_listed = isinstance(value, _CONTAINERS) and len(value) <= _MOST_ROUNDS
        return list(value) if is_listed else None

    def assign(self, target: ast.expr, value: Any, known: _Variables) -> None:
        if isinstance(target, ast.Name):
            known[target.id] = value
        elif isinstance(target, ast.Starred):
            self.assign(target.value, UNKNOWN, known)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self.items(value) or []
            fits = len(items) == len(target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, items[index] if fits else UNKNOWN, known)

    def truth(self, node: ast.expr, known: _Variables) -> bool | None:
        if isinstance(node, ast.BoolOp):
            decisive = isinstance(node.op, ast.Or)
            parts = [self.truth(part, known) for part in node.values]
            return decisive if decisive in parts else None if None in parts else not decisive
        value = self.value(node, known)
        return bool(value) if is_data(value) or isinstance(value, nn.Module) else None

    def value(self, node: ast.AST, known: _Variables) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return known.get(name, self.names.resolve(node))
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner, known), name)
            case ast.Tuple(parts) if not any(isinstance(part, ast.Starred) for part in parts):
                return tuple(self.value(part, known) for part in parts)
            case ast.Slice(first, last, step):
                return slice(*(part and self.value(part, known) for part in (first, last, step)))
            case ast.Subscript(owner, index):
                whole, key = self.value(owner, known), self.value(index, known)
                # Slicing a `Sequential` calls its class, which may take other arguments.
                with contextlib.suppress(Exception):
                    return whole[key] if isinstance(whole, _CONTAINERS) else UNKNOWN
                return UNKNOWN
            case ast.UnaryOp(ast.Not(), operand):
                truth = self.truth(operand, known)
                return UNKNOWN if truth is None else not truth
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.binary(op, self.value(left, known), self.value(right, known))
            case ast.IfExp(test, body, orelse) if (truth := self.truth(test, known)) is not None:
                return self.value(body if truth else orelse, known)
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]):
                items = self.items(self.value(loop.iter, known))
                self.loop(loop.target, items, [ast.Expr(item)], dict(known))
                return UNKNOWN
            case ast.Call():
                return self.call(node, known)
        for part in ast.iter_child_nodes(node):
            self.value(part, known)
        return UNKNOWN

    def binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        is_known = all(
            side is not UNKNOWN and not isinstance(side, Paths) for side in (left, right)
        )
        if is_data((left, right)) or (is_known and isinstance(op, ast.Is | ast.IsNot)):
            with contextlib.suppress(ArithmeticError, KeyError, TypeError):
                return OPERATORS[type(op)](left, right)
        return UNKNOWN

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is UNKNOWN or isinstance(owner, Paths):
            return UNKNOWN
        if isinstance(owner, _Super):
            bases = type(owner.module).__mro__
            later = bases[[base is owner.after for base in bases].index(True) + 1 :]
            found = next((vars(base)[name] for base in later if name in vars(base)), UNKNOWN)
            return MethodType(found, owner.module) if type(found) is FunctionType else UNKNOWN
        if isinstance(owner, nn.Module) and name not in vars(owner):
            found = inspect.getattr_static(original_class(type(owner)), name, None)
            if type(found) is FunctionType:
                return MethodType(found, owner)
        found = attribute(owner, name)
        # A list may be filled as the model runs.
        return UNKNOWN if type(found) in (list, dict) and not found else found

    def call(self, node: ast.Call, known: _Variables) -> Any:
        args, named = [], {k.arg or "**": self.value(k.value, known) for k in node.keywords}
        for part in node.args:
            value = self.value(
                getattr(part, "value", part) if type(part) is ast.Starred else part, known
            )
            if type(part) is not ast.Starred:
                args.append(value)
            elif type(value) is tuple and value:
                args += value
            else:
                named["**"] = UNKNOWN
        match node.func:
            case ast.Attribute(ast.Name(name), function) if name == RUNTIME:
                return getattr(self.runtime, function)(*args, **named)
            case ast.Name("super") if self.module is not None:
                after = args[0] if args else known.get("__class__")
                is_base = any(after is base for base in type(self.module).__mro__)
                return _Super(self.module, after) if is_base else UNKNOWN  # type: ignore[arg-type]
            case ast.Attribute(owner, view) if view in _VIEWS and not args:
                whole = self.value(owner, known)
                is_known = isinstance(whole, nn.Module | dict) and hasattr(type(whole), view)
                return list(getattr(whole, view)()) if is_known else UNKNOWN
        return self.builtin(self.value(node.func, known), args, named)

    def builtin(self, callee: Any, args: list[Any], named: _Variables) -> Any:
        is_named = len(args) > 1 and isinstance(args[0], nn.Module) and type(args[1]) is str
        if callee is getattr and is_named:
            found = self.attribute(args[0], args[1])
            return (
                args[2]
                if found is UNKNOWN and args[2:] and not hasattr(type(args[0]), args[1])
                else found
            )
        if callee is hasattr and is_named:
            return hasattr(type(args[0]), args[1]) or attribute(args[0], args[1]) is not UNKNOWN
        is_listed = all(isinstance(one, (*_CONTAINERS, int)) for one in args) and not named
        with contextlib.suppress(TypeError):
            if callee is isinstance and isinstance(args[0], nn.Module):
                return isinstance(*args)
            if any(callee is one for one in _ITERATORS) and is_listed and args:
                result = callee(*args)
                return result if callee in (len, range, tuple) else list(result)
        return UNKNOWN

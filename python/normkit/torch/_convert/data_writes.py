"""Whether a function may change an activation through `.data`, where autograd cannot see."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType

import torch
from torch import Tensor

from normkit.torch._convert import known
from normkit.torch._scope import Names

_GETTERS = re.compile(r"get_(\w+_)?(layer|(sub)?module|param(eter)?|buffer)")
_SHARES_MEMORY = re.compile(
    r"(view|reshape|expand)(_as)?|(un)?(flatten|squeeze)|\w*split\w*|(move|swap)\w+|as_strided"
    r"|m?T|t|transpose|permute|narrow|select|chunk|unbind|unfold|diagonal|ravel|detach|contiguous"
    r"|to|type(_as)?|float|double|half|bfloat16|cpu|cuda|numpy"
)
_HAS_ITEMS = ("enumerate", "zip", "reversed", "iter", "next", "list", "tuple")
_SETTINGS = ("dtype", "device", "shape")
_ANYTHING = ast.Starred(ast.Constant(None))


def writes_data(tree: ast.FunctionDef, scope: Names) -> bool:
    variables = _Variables(tree, scope)
    changed = (target for node in ast.walk(tree) for target in _changed_by(node, scope))
    return any(map(variables.is_data, changed))


def _changed_by(node: ast.AST, scope: Names) -> Iterator[ast.expr]:
    match node:
        case ast.AugAssign(target):
            yield target
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(_, "data", ast.Store()):
            yield node
        case ast.Call(callee, args, keywords):
            named = {keyword.arg: keyword.value for keyword in keywords}
            owner, function = getattr(callee, "value", _ANYTHING), scope.resolve(callee)
            name, is_python = _name_of(callee), type(function) is FunctionType
            is_in_place = name.endswith("_")
            positional = function.__code__.co_varnames[: len(args)] if is_python else ()
            is_method = isinstance(getattr(scope.owner, name, None), FunctionType)
            if (is_python and known.may_rewrite(function)) or (is_method and scope.is_self(owner)):
                yield from (*args, *named.values())
            elif "inplace" in (*named, *positional) or (is_in_place and callable(function)):
                yield from args[:1]
            elif is_in_place:
                yield owner
            yield named.get("out", _ANYTHING)


def _name_of(node: ast.expr) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


class _Variables:
    def __init__(self, tree: ast.FunctionDef, scope: Names) -> None:
        values = defaultdict(list)
        for node in ast.walk(tree):
            for name, value in _bindings(node):
                values[name].append(value)
        self._scope, self._stored, self._aliases = scope, set(values), set[str]()
        while lost := {n for n in self._stored if not all(map(self._is_stored, values[n]))}:
            self._stored -= lost
        while more := {
            n for n in values.keys() - self._aliases if any(map(self.is_data, values[n]))
        }:
            self._aliases |= more

    def is_data(self, node: ast.expr) -> bool:
        """Whether `node` is some of the `.data` of what may be an activation."""
        match node:
            case ast.Subscript(_, ast.Constant(str())):
                return False
            case ast.Attribute(owner, "data"):
                return not self._is_stored(owner)
            case ast.Subscript(owner):
                return self.is_data(owner)
            case ast.Attribute(owner, name):
                return bool(_SHARES_MEMORY.fullmatch(name)) and self.is_data(owner)
            case ast.Call(ast.Name(name), args) if name in _HAS_ITEMS:
                return any(map(self.is_data, args))
            case ast.Call(ast.Attribute(owner, name), args) if _SHARES_MEMORY.fullmatch(name):
                is_function = self._scope.resolve(owner) is torch
                return any(map(self.is_data, args[:1] if is_function else [owner]))
        return getattr(node, "id", None) in self._aliases

    def _is_stored(self, node: ast.expr) -> bool:
        """Whether `node` is a layer, a parameter, a buffer, a setting or arithmetic on those."""
        match node:
            case ast.Constant():
                return True
            case ast.BinOp(left, _, right):
                return self._is_stored(left) and self._is_stored(right)
            case ast.Attribute(attr=name) if name.endswith(("weight", "bias", *_SETTINGS)):
                return True
            case ast.Name(name) if name.endswith(_SETTINGS):
                return True
            case ast.Attribute(owner) | ast.Subscript(owner) | ast.UnaryOp(_, owner):
                return self._is_stored(owner)
            case ast.Call(ast.Name("getattr"), [owner, *_]):
                return self._is_stored(owner)
            case ast.Call(ast.Attribute(owner, name)) if _GETTERS.fullmatch(name):
                return self._is_stored(owner)
            # A layer may have the name of a tensor's method, but it is given an activation.
            case ast.Call(ast.Attribute(owner, name), args) if hasattr(Tensor, name):
                return all(map(self._is_stored, (owner, *args)))
        return self._scope.is_self(node) or getattr(node, "id", "") in self._stored


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The variables that `node` binds, each with its value or with one that has it as a part."""
    match node:
        case ast.arg(name):
            yield name, _ANYTHING
        case ast.Assign(targets, value):
            for target in targets:
                yield from _paired(target, value)
        case ast.AugAssign(ast.Name(name), operator, value):
            yield name, ast.BinOp(ast.Name(name), operator, value)
        case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
            yield from _paired(target, value)
        case ast.For(target, items) | ast.comprehension(target, items):
            if re.search("parameters|buffers", ast.unparse(items)):
                items = ast.Constant(None)
            for item in getattr(items, "elts", [items]):
                yield from _paired(target, item)


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    targets, values = getattr(target, "elts", []), getattr(value, "elts", [])
    for index, part in enumerate(targets):
        yield from _paired(part, values[index] if len(values) == len(targets) else value)

"""What the names in a method stand for, found without running any of the model's code."""

import ast
import builtins
import inspect
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

VARIABLE = object()
"""A value that is not known until the method runs, but that reading cannot disturb."""
OPAQUE = object()
"""A value that reading may run code to get."""


def class_methods(module: nn.Module) -> Iterator[tuple[str, FunctionType]]:
    """The plain methods that `module` has from classes other than `nn.Module`."""
    seen = set()
    for owner in type(module).__mro__:
        for name, value in vars(owner).items():
            special = name.startswith("__")
            if not (name in seen or special or owner is nn.Module) and type(value) is FunctionType:
                yield name, value
            seen.add(name)


def attribute(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name, OPAQUE)
    if found is OPAQUE and isinstance(owner, nn.Module):
        for table in (owner._modules, owner._parameters, owner._buffers):
            if name in table:
                return table[name]
    computed = hasattr(type(found), "__get__") and not isinstance(found, FunctionType)
    return OPAQUE if computed and not isinstance(owner, ModuleType) else found


def is_container(value: Any) -> bool:
    """Whether indexing `value` only looks an item up."""
    lookup = getattr(type(value), "__getitem__", None)
    return any(lookup is kind.__getitem__ for kind in (*CONTAINERS, list, tuple, dict))


def constant(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return VARIABLE


class Scope:
    def __init__(self, module: nn.Module, function: FunctionType) -> None:
        code = function.__code__
        self.module, self.function = module, function
        self.self_name = code.co_varnames[0] if code.co_argcount else None
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def resolve(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name == self.self_name:
                return self.module
            case ast.Name(name) if name in self.locals:
                return VARIABLE
            case ast.Name(name):
                return self.function.__globals__.get(name, getattr(builtins, name, OPAQUE))
            case ast.Attribute(value, name):
                owner = self.resolve(value)
                return OPAQUE if owner is VARIABLE or owner is OPAQUE else attribute(owner, name)
            case ast.Subscript(value, index):
                owner, key = self.resolve(value), self.resolve(index)
                if not is_container(owner) or key is OPAQUE:
                    return OPAQUE
                try:
                    return VARIABLE if key is VARIABLE else owner[key]
                except (LookupError, TypeError):
                    return OPAQUE
        value = constant(node)
        return OPAQUE if value is VARIABLE else value

    def is_inert(self, node: ast.expr) -> bool:
        """Whether evaluating `node` can neither change nor see what a norm reads and writes."""
        match node:
            case ast.BoolOp(_, values):
                return all(map(self.is_inert, values))
            case ast.Compare(left, _, others):
                return all(map(self.is_inert, (left, *others)))
            case ast.UnaryOp(ast.Not(), operand):
                return self.is_inert(operand)
        value = self.resolve(node)
        return value is not OPAQUE and not isinstance(value, Tensor)

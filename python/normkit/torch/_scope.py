"""What the names in a function stand for, found without running any of the model's code."""

import ast
import builtins
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from normkit._native import IdCache
from normkit.torch._private import tables_of

T = TypeVar("T")

UNKNOWN = object()
"""A value that is not known until the function runs."""


DATA = (bool, int, float, str, type(None), torch.dtype, torch.device)


def is_data(value: Any) -> bool:
    """Whether `value` is a plain setting, which cannot change."""
    return all(map(is_data, value)) if isinstance(value, tuple) else type(value) in DATA


def is_computed(attribute: Any) -> bool:
    """Whether reading this attribute of a class runs code, as a property does."""
    binds = isinstance(attribute, FunctionType | staticmethod | classmethod)
    return hasattr(type(attribute), "__get__") and not binds


def attribute(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and isinstance(owner, nn.Module):
        for table in tables_of(owner):
            if name in table:
                return table[name]
    return UNKNOWN if is_computed(found) and not isinstance(owner, ModuleType) else found


@IdCache
def namespaces_of(kind: type) -> tuple[Any, tuple[Any, ...]] | None:
    """The bases of a class of modules, and a live view of each one's attributes."""
    # `parametrize` makes a class that holds its one module, which the cache would keep alive.
    is_module = issubclass(kind, nn.Module) and kind.__module__ != parametrize.__name__
    return (kind.__mro__, tuple(map(vars, kind.__mro__[:-1]))) if is_module else None


def twin_of(module: nn.Module, kind: type[T]) -> T:
    """An object of another class with the very attributes of `module`."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def own_methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The plain methods of a module's class, less those of mixins that have no `forward`."""
    seen = set()
    for owner in kind.__mro__:
        computes = getattr(owner, "forward", nn.Module.forward) is not nn.Module.forward
        for name, value in vars(owner).items():
            if name not in seen and (computes or owner is kind) and type(value) is FunctionType:
                yield name, value
            seen.add(name)


class Names:
    """The global names of a function, and the class of its first argument if that is a module."""

    def __init__(self, function: FunctionType, owner: type | None) -> None:
        code = function.__code__
        self.function, self.owner = function, owner
        self.self_name = code.co_varnames[0] if owner and code.co_argcount else None
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._imported: dict[str, Any] = {}

    def note_import(self, node: ast.AST) -> None:
        """Resolves the names that `node` imports: as `None`, if their module is not loaded yet."""
        match node:
            case ast.Import(aliases):
                for one in aliases:
                    path = one.name if one.asname else one.name.partition(".")[0]
                    self._imported[one.asname or path] = sys.modules.get(path)
            case ast.ImportFrom(str(path), aliases, 0):
                found = getattr(sys.modules.get(path), "__dict__", {})
                self._imported |= {one.asname or one.name: found.get(one.name) for one in aliases}

    def is_self(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self.self_name

    def is_property(self, node: ast.Attribute) -> bool:
        return self.is_self(node.value) and is_computed(
            inspect.getattr_static(self.owner, node.attr, None)
        )

    def resolve(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self._imported:
                return self._imported[name]
            case ast.Name(name) if name not in self.locals:
                return self.function.__globals__.get(name, getattr(builtins, name, UNKNOWN))
            case ast.Attribute(value, name) if (owner := self.resolve(value)) is not UNKNOWN:
                return attribute(owner, name)
        return UNKNOWN

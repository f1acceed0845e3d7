"""Every use that a model's code makes of its layers.

`fold` changes what a layer computes, so it needs to know all of the layer's users. A use that is
not understood here exposes the module, with everything in it.
"""

import ast
import functools
import inspect
from collections import Counter
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from normkit.torch._convert import pending
from normkit.torch._scope import CONTAINERS, VARIABLE, Scope, attribute, constant
from normkit.torch._source import parse

# Functions that call the modules that they are given, or that do not look inside them.
_CALLERS = {"checkpoint", "checkpoint_seq", "checkpoint_sequential", "_gradient_checkpointing_func"}
_INCURIOUS = {"len", "super"}
_ITERATORS = {"children": (), "values": (), "items": (1,), "named_children": (1,)}


def is_timms(module: nn.Module) -> bool:
    """Whether it is timm's BatchNorm, dropout and activation in one."""
    forward = getattr(type(module), "forward", None)
    name = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    return name == ("timm.layers.norm_act", "BatchNormAct2d.forward")


class Uses:
    def __init__(self, model: nn.Module) -> None:
        self.calls: Counter[int] = Counter()
        """How many places call each module."""
        self.exposed: set[int] = set()
        """The modules and tensors that something else may read."""
        self.methods: list[tuple[nn.Module, FunctionType]] = []
        """The methods in which calls were counted."""
        self._reached: set[tuple[int, str]] = set()
        parents = [module for module in model.modules() if module._modules and not is_timms(module)]
        for module in model.modules():
            self._read_attributes(module)
        for module in parents:
            self.reach(module, "forward")
            self.reach(module, "__call__")
        for module in parents:
            self._read_other_methods(module)

    def expose(self, module: nn.Module) -> None:
        self.exposed.update(map(id, module.modules()))

    def reach(self, module: nn.Module, name: str) -> None:
        """Reads a method or property that a call of the model may run, and those it overrides."""
        if (id(module), name) in self._reached:
            return
        self._reached.add((id(module), name))
        for function in _definitions(module, name):
            if function is nn.Sequential.forward and pending.is_sequence(module):
                self.calls.update(map(id, module._modules.values()))
                return
            tree = parse(function) if isinstance(function, FunctionType) else None
            if tree is None:
                self.expose(module)
                return
            self.methods.append((module, function))
            _Reader(self, Scope(module, function), tree).read()
            if "super" not in function.__code__.co_names:
                return

    def _read_other_methods(self, module: nn.Module) -> None:
        """Those that only the model's user calls matter if they call a layer too."""
        for owner in _own_classes(module):
            for name, function in vars(owner).items():
                if (id(module), name) in self._reached or not isinstance(function, FunctionType):
                    continue
                function = inspect.unwrap(function)
                tree, scope = parse(function), Scope(module, function)
                called = [
                    found
                    for node in (ast.walk(tree) if tree else ())
                    if isinstance(node, ast.Call)
                    and isinstance(found := scope.resolve(node.func), nn.Module)
                ]
                self.calls.update(map(id, called))
                if called:
                    self.methods.append((module, function))

    def _read_attributes(self, module: nn.Module) -> None:
        for name, value in vars(module).items():
            if name not in _BOOKKEEPING:
                self._read_value(value, 3)

    def _read_value(self, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            self.expose(value)
        elif isinstance(value, Tensor):
            self.exposed.add(id(value))
        for part in _parts(value) if depth else ():
            self._read_value(part, depth - 1)


_BOOKKEEPING = frozenset(vars(nn.Module()))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, FunctionType):
        return [*inspect.getclosurevars(value).nonlocals.values(), value.__defaults__]
    return ()


def _own_classes(module: nn.Module) -> list[type]:
    return [owner for owner in type(module).__mro__ if owner not in (nn.Module, object)]


def _definitions(module: nn.Module, name: str) -> Iterable[Any]:
    for owner in _own_classes(module):
        if name in vars(owner):
            found = vars(owner)[name]
            yield inspect.unwrap(getattr(found, "fget", found))


class _Reader:
    """Follows each mention of `self` outwards, to what is done with the module that it names."""

    def __init__(self, uses: Uses, scope: Scope, tree: ast.FunctionDef) -> None:
        self.uses, self.scope, self.tree = uses, scope, tree
        self.parents = {
            part: node for node in ast.walk(tree) for part in ast.iter_child_nodes(node)
        }
        self.bound: set[tuple[str, int]] = set()

    def read(self) -> None:
        self.bind(self.scope.self_name or "", self.scope.module)
        for node in ast.walk(self.tree):
            match node:
                case ast.Attribute(ast.Call(ast.Name("super")), name):
                    self.uses.reach(self.scope.module, name)

    def bind(self, name: str, module: nn.Module) -> None:
        if (name, id(module)) not in self.bound:
            self.bound.add((name, id(module)))
            for node in ast.walk(self.tree):
                if isinstance(node, ast.Name) and node.id == name and type(node.ctx) is ast.Load:
                    self.use(node, module)

    def use(self, node: ast.AST, module: Any) -> None:
        if not isinstance(module, nn.Module):
            return
        match parent := self.parents[node]:
            case ast.Call(callee) if callee is node:
                self.uses.calls[id(module)] += 1
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _CALLERS:
                self.call_each(module)
            case ast.List() if isinstance(self.parents[parent], ast.Call):
                self.use(parent, module)
            case ast.Call(ast.Name(name)) if name in _INCURIOUS:
                pass
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]) if (
                owner is node
            ):
                self.use_attribute(parent, module, name)
            case ast.Call(ast.Name("isinstance" | "hasattr")):
                self.uses.exposed.add(id(module))
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.If() | ast.UnaryOp(ast.Not()):
                pass
            case ast.Attribute(attr=name):
                self.use_attribute(parent, module, name)
            case ast.Assign([ast.Name(name)]):
                self.bind(name, module)
            case ast.Subscript(slice=index) if isinstance(module, CONTAINERS):
                self.use_item(parent, module, index)
            case _:
                self.iterate(node, module)

    def call_each(self, module: nn.Module) -> None:
        """Such a function calls a sequence's layers in order, as its own `forward` does."""
        self.uses.calls[id(module)] += 1
        if isinstance(module, nn.ModuleList):
            self.uses.calls.update(map(id, module))

    def use_item(self, node: ast.AST, module: Any, index: ast.expr) -> None:
        key = constant(index)
        if isinstance(index, ast.Slice):
            # A slice is a new container, which may part a layer from its norm.
            self.uses.calls.update(map(id, module.children()))
            if isinstance(self.parents[node], ast.Subscript | ast.Assign):
                self.uses.expose(module)
            self.use(node, module)
        elif key is VARIABLE:
            for child in module.children():
                self.use(node, child)
        elif key in (
            module if isinstance(module, nn.ModuleDict) else range(-len(module), len(module))
        ):
            self.use(node, module[key])

    def use_attribute(self, node: ast.AST, module: nn.Module, name: str) -> None:
        value, parent = attribute(module, name), self.parents[node]
        if isinstance(value, nn.Module):
            self.use(node, value)
        elif name in _ITERATORS and isinstance(parent, ast.Call):
            self.iterate(parent, module, _ITERATORS[name])
        elif not module._modules and not isinstance(value, int | float | str | tuple):
            self.uses.expose(module)
        elif any(name in vars(owner) for owner in _own_classes(module)):
            if not isinstance(value, int | float | str | tuple | None):
                self.uses.reach(module, name)
        elif name == "forward" or (
            name != "training" and (name in _BOOKKEEPING or hasattr(nn.Module, name))
        ):
            self.uses.expose(module)
        elif name in module._parameters or name in module._buffers:
            self.uses.exposed.add(id(module))

    def iterate(self, node: ast.AST, module: nn.Module, path: tuple[int, ...] = ()) -> None:
        """Binds a loop's variable to each child. `path` is the child's place in an item."""
        match parent := self.parents[node]:
            case _ if isinstance(node, ast.List):
                pass
            case ast.Call(ast.Name("enumerate")):
                return self.iterate(parent, module, (1, *path))
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if (
                name in _CALLERS and not path
            ):
                return self.uses.calls.update(map(id, module.children()))
            case ast.Call(ast.Name("reversed")):
                return self.iterate(parent, module, path)
            case ast.Call(ast.Name("zip"), arguments) if node in arguments:
                return self.iterate(parent, module, (arguments.index(node), *path))
            case ast.For(target) | ast.comprehension(target):
                while path and isinstance(target, ast.Tuple) and path[0] < len(target.elts):
                    target, path = target.elts[path[0]], path[1:]
                if isinstance(target, ast.Name) and not path:
                    for child in module.children():
                        self.bind(target.id, child)
                    return None
        return self.uses.expose(module)

"""What rewritten code calls: a norm waits here for whatever may fuse with it.

Each function takes any value in place of a waiting one, and then does just what the original code
did. It leaves a call to PyTorch whenever anything else could tell the difference.
"""

import sys
import weakref
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import nn

from normkit._native import share
from normkit.torch._convert import known
from normkit.torch._convert.rewriting.rewritten import RUNTIME_CELL
from normkit.torch._convert.running import entering
from normkit.torch._convert.running.arithmetic import add, add_in_place, method, modulate, multiply
from normkit.torch._convert.running.independence import is_independent
from normkit.torch._convert.running.layer_routes import Route, is_in_place, route_of
from normkit.torch._convert.running.trust import agreed, call_plainly, doubt
from normkit.torch._convert.running.waiting import Norm, Output, Sum, Viewed, Waiting, force

__all__ = [
    "Waiting",
    "add",
    "add_in_place",
    "doubt",
    "force",
    "method",
    "modulate",
    "multiply",
    "share",
]

# The model's own names may hide Python's.
INDEX, is_instance, type_of, id_of = np.s_, isinstance, type, id

# By the `id` of the callee's class, since a converted class equals its original.
_ROUTES: dict[int, Route] = {}
route = _ROUTES.get


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`callee(*args, **kwargs)`. The first argument and the result may be waiting."""
    if not args:
        doubt()
        return callee(**kwargs)
    return (route(id(type(callee))) or _find_route(type(callee)))(callee, *args, **kwargs)


def _find_route(kind: type) -> Route:
    found: Route
    if kind in known.LAYERS:
        found = route_of(kind, known.LAYERS[kind])
    elif issubclass(kind, nn.Module):
        found = entering.module_route(kind, call)
    elif kind in (FunctionType, BuiltinFunctionType):
        found = entering.function_route
    else:
        found = entering.method_route if kind is MethodType else entering.object_route
    _ROUTES[id(kind)] = found
    weakref.finalize(kind, _ROUTES.pop, id(kind), None)
    return found


def change(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`value`, after the statement `callee(value, ...)`."""
    if isinstance(value, Norm) and is_in_place(callee, kwargs):
        return call(callee, value, *args, **kwargs)
    value = force(value)
    force(call(callee, value, *args, **kwargs))
    return value


def change_by_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`value`, after the statement `value.name(...)`."""
    if isinstance(value, Norm) and name.endswith("_") and known.METHODS[name].places.hold():
        return method(value, name, *args, **kwargs)
    value = force(value)
    call_plainly(known.by_method(name), value, *args, **kwargs)
    return value


def stateless(value: Any) -> Any:
    """`value`, which goes on waiting only if it has no running statistics to update."""
    inner = value
    while type(inner) is Viewed:
        inner = inner.inner
    return value.run() if isinstance(inner, Norm) and inner.updates() else value


def before(value: Any, callee: Any) -> Any:
    """`value`, which goes on waiting only if a call to `callee` cannot tell."""
    if type(value) is Output:
        return value
    if isinstance(value, Norm) and type(value.x) is not Sum and value.value is None:
        owns_input = value.owns_input and not value.steps
        if agreed(is_independent(callee, value.statistics(), owns_input)):
            return value
    return force(value)


RUNTIME_CELL.cell_contents = sys.modules[__name__]

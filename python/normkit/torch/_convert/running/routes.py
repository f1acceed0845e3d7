"""What the native `call` needs to know of a class or a function, found once."""

import inspect
import weakref
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from normkit._native import IdCache, Route
from normkit.torch._activation import reader_of
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.metaclass import original_class
from normkit.torch._convert.rewriting.rewritten import rewriting, with_code
from normkit.torch._convert.running import norms
from normkit.torch._private import linear_code
from normkit.torch._source import decorated


@IdCache
def route_of(kind: type) -> Route:
    if kind is FunctionType or kind is BuiltinFunctionType:
        return Route.FUNCTIONS
    if not issubclass(kind, nn.Module):
        return Route.METHODS if kind is MethodType else Route.OBJECTS
    if (found := known.LAYERS.get(kind)) is not None:
        is_activation = found.role == "activation"
        helper = reader_of(kind) if is_activation else norms.LAYERS.get(kind) or linear_code(kind)
        return Route.of_layers("prelu" if kind is nn.PReLU else found.role, found.places, helper)
    # Only a converted class lives for good anyway, and so may be held here.
    original = original_class(kind)
    return Route.of_modules(
        norms.is_norm_class(kind),
        kind in folded.CLASSES,
        classes.is_converted_class(kind),
        None if original is kind else original,
    )


class Traits(NamedTuple):
    may_rewrite: bool
    names_norm: bool
    is_converted: bool


@IdCache
def traits_of(code: CodeType, function: FunctionType) -> Traits:
    names_norm = not known.NORM_FUNCTIONS.isdisjoint(code.co_names)
    is_converted = classes.original_of(function) is not function
    return Traits(known.may_rewrite(function), names_norm, is_converted)


class Opened(NamedTuple):
    """A function's rewritten form, while it has this code and these defaults."""

    code: CodeType
    defaults: Any
    rewritten: Any
    takes_waiting: bool
    finder: Any


OPENED: dict[tuple[int, int], Opened] = {}
"""By the `id` of the function and of its module's class. An entry goes with either."""


def open_function(function: FunctionType, module: nn.Module | None) -> Opened:
    owner, code = None if module is None else type(module), function.__code__
    forward = owner and original_class(owner).forward
    finder = norms.finder(module) if module is not None and function is forward else None
    found = rewriting(function, owner, True)
    rewritten = found and with_code(function, found.code)
    opened = Opened(
        code, function.__defaults__, rewritten, bool(found and found.takes_waiting), finder
    )
    # The rewritten form shares the closure, which may lead back to the function and keep it alive.
    if code.co_freevars in ((), ("__class__",)) or function in decorated(forward):
        key = id(function), id(owner)
        OPENED[key] = opened
        for part in filter(None, (function, owner)):
            weakref.finalize(part, OPENED.pop, key, None)
    return opened


def call_of(kind: type) -> Any:
    return inspect.getattr_static(kind, "__call__")

"""What rewritten code does with a call to the model's own modules and functions.

Where nothing can tell, it runs their rewritten code in the open: a waiting value may go in, and
one may come out.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from normkit.torch import _memory
from normkit.torch._checkpoint import same_route
from normkit.torch._convert import classes, folded, known, norms
from normkit.torch._convert.layer_routes import Route, call_function
from normkit.torch._convert.rewritten import opened
from normkit.torch._convert.waiting import Output, Waiting, force
from normkit.torch._private import is_observed, is_plain, top_hooks

_DECLINED = object()


def module_route(kind: type, call: Callable[..., Any]) -> Route:
    """`call` is `runtime.call`, for the children that follow a norm within its own module."""
    is_norm, is_folded = norms.is_norm_class(kind), kind in folded.CLASSES
    is_always_wanted = is_norm or classes.is_converted_class(kind)

    def route(module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_wanted = is_always_wanted or classes.KEPT in module.__dict__
        if not is_wanted and (type(value) is Output or not isinstance(value, Waiting)):
            return module(force(value), *args, **kwargs)
        kind = type(module)
        is_bare = kind.__call__ is nn.Module.__call__ and is_plain(module, ())
        # A layer folds under observers too.
        is_folding = is_folded or type(value) is folded.Linear
        enters = is_bare and (is_folding or not is_observed())
        if not (enters if top_hooks() is None else same_route(enters)):
            return norms.call_once(module, module, force(value), *args, **kwargs)
        found = None
        if is_folded and not (args or kwargs):
            found = folded.through(module, value), module.following
        elif is_norm and not (args or kwargs or (is_folding and is_observed())):
            found = norms.of_module(module, value)
        if found is None:
            forward = classes.original_class(kind).forward
            result = _enter(forward, module, (value, *args), kwargs, is_wanted)
            return module(force(value), *args, **kwargs) if result is _DECLINED else result
        value, following = found
        for name in following:
            value = call(getattr(module, name), value)
        return value

    return route


def _enter(function: Any, module: Any, args: Any, kwargs: dict[str, Any], is_wanted: bool) -> Any:
    """Runs a function in the open if it `is_wanted`, or if it has a use for a waiting input."""
    rewritten, takes_waiting = opened(function, None if module is None else type(module))
    if rewritten is None or not (is_wanted or takes_waiting):
        return _DECLINED
    if args and not takes_waiting and isinstance(args[0], Waiting):
        args = (args[0].run(), *args[1:])
    if module is None:
        return rewritten(*args, **kwargs)
    if _memory.FLAG in module.__dict__:
        return _memory.call(rewritten, module, *args, **kwargs)
    return rewritten(module, *args, **kwargs)


def function_route(function: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = known.FUNCTIONS.get(id(function))
    if found is not None:
        return call_function(found, function, value, args, kwargs)
    if type(function) is FunctionType and known.may_rewrite(function):
        # A decorator's wrapper calls the method within so.
        if isinstance(value, nn.Module):
            return _call_method(classes.original_of(function), value, args, kwargs)
        is_wanted = not known.NORM_FUNCTIONS.isdisjoint(function.__code__.co_names)
        is_wanted = is_wanted or any(isinstance(given, nn.Module) for given in args)
        if (is_wanted or isinstance(value, Waiting)) and same_route(not is_observed()):
            result = _enter(function, None, (value, *args), kwargs, is_wanted)
            if result is not _DECLINED:
                return result
    return function(force(value), *args, **kwargs)


def method_route(bound: MethodType, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(bound.__self__, nn.Module):
        return bound(force(value), *args, **kwargs)
    return _call_method(classes.original_of(bound.__func__), bound.__self__, (value, *args), kwargs)


def _call_method(function: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if same_route(not is_observed()):
        is_forward = len(args) == 1 and not kwargs
        norm = norms.of_inherited(function, module, args[0]) if is_forward else None
        result = norm or _enter(function, module, args, kwargs, True)
        if result is not _DECLINED:
            return result
    return function(module, *map(force, args), **kwargs)


def object_route(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An object that is handed a module may call its norms, as an attention processor does."""
    if isinstance(value, nn.Module) and callable(callee) and same_route(not is_observed()):
        function = inspect.getattr_static(type(callee), "__call__")
        result = _enter(function, None, (callee, value, *args), kwargs, True)
        if result is not _DECLINED:
            return result
    return callee(force(value), *args, **kwargs)

"""What rewritten code does with a call to the model's own modules and functions.

Where nothing can tell, it runs their rewritten code in the open: a waiting value may go in, and
one may come out.
"""

import inspect
from collections.abc import Callable
from threading import get_ident
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from normkit.torch import _memory
from normkit.torch._checkpoint import same_route
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.rewriting.rewritten import rewriting, with_code
from normkit.torch._convert.running import norms
from normkit.torch._convert.running.layer_routes import Route, call_function
from normkit.torch._convert.running.trust import TRUSTED, call_plainly, is_unobserved
from normkit.torch._convert.running.waiting import Output, Waiting, force
from normkit.torch._private import is_plain, tables_of, top_hooks

_DECLINED = object()


class _Opened(NamedTuple):
    function: Any
    code: Any
    rewritten: Any
    takes_waiting: bool


def _open(function: Any, module: Any) -> _Opened:
    found = rewriting(function, None if module is None else type(module), True)
    rewritten = found and with_code(function, found.code)
    code = getattr(function, "__code__", None)
    return _Opened(function, code, rewritten, found is not None and found.takes_waiting)


def module_route(kind: type, call: Callable[..., Any]) -> Route:
    """`call` is `runtime.call`, for the children that follow a norm within its own module."""
    is_norm, is_folded = norms.is_norm_class(kind), kind in folded.CLASSES
    is_always_wanted = is_norm or classes.is_converted_class(kind)
    original = classes.original_class(kind)
    # Only a converted class lives for good anyway, and so may be held here.
    original = None if original is kind else original
    latest = _Opened(None, None, None, False)

    def route(module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        is_wanted = is_always_wanted or classes.KEPT in module.__dict__
        if not is_wanted and (type(value) is Output or not isinstance(value, Waiting)):
            return call_plainly(module, value, *args, **kwargs)
        kind = original or type(module)
        # A layer folds under observers too.
        is_folding = is_folded or type(value) is folded.Linear
        enters = (
            kind.__call__ is nn.Module.__call__
            and (is_folding or -get_ident() in TRUSTED or is_unobserved())
            and is_plain(module)
        )
        if not (enters if top_hooks() is None else same_route(enters)):
            return norms.call_once(module, module, value, *args, **kwargs)
        if is_norm and not (args or kwargs):
            found = None
            if is_folded:
                found = folded.through(module, value), module.following
            elif not is_folding or is_unobserved():
                found = norms.of_module(module, value)
            if found is not None:
                value, following = found
                children = tables_of(module)[2] if following else {}
                for name in following:
                    child = children[name] if name in children else getattr(module, name)
                    value = call(child, value)
                return value
        forward, opened = kind.forward, latest
        if forward is not opened.function or getattr(forward, "__code__", None) is not opened.code:
            opened = _open(forward, module)
            latest = opened if is_always_wanted else latest
        if opened.takes_waiting and _memory.FLAG not in module.__dict__:
            return opened.rewritten(module, value, *args, **kwargs)
        result = _enter(opened, module, (value, *args), kwargs, is_wanted)
        return call_plainly(module, value, *args, **kwargs) if result is _DECLINED else result

    return route


def _enter(opened: _Opened, module: Any, args: Any, kwargs: dict[str, Any], is_wanted: bool) -> Any:
    """Runs a function in the open if it `is_wanted`, or if it has a use for a waiting input."""
    _, _, rewritten, takes_waiting = opened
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
        if (is_wanted or isinstance(value, Waiting)) and same_route(is_unobserved()):
            result = _enter(_open(function, None), None, (value, *args), kwargs, is_wanted)
            if result is not _DECLINED:
                return result
    return call_plainly(function, value, *args, **kwargs)


# By the form that a converted class gives a method, which it makes anew for other code.
_METHODS: dict[Any, tuple[type, _Opened]] = {}


def method_route(bound: MethodType, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    module, form = bound.__self__, bound.__func__
    kind, opened = _METHODS.get(form, (None, None)) if type(form) is FunctionType else (None, None)
    if opened and kind is type(module) and top_hooks() is None and is_unobserved():
        return _enter(opened, module, (value, *args), kwargs, True)
    if not isinstance(module, nn.Module):
        return call_plainly(bound, value, *args, **kwargs)
    function = classes.original_of(form)
    if function is not form and norms.base_of(function, type(module)) is None:
        opened = _open(function, module)
        if opened.rewritten is not None:
            _METHODS[form] = type(module), opened
    return _call_method(function, module, (value, *args), kwargs)


def _call_method(function: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if same_route(is_unobserved()):
        is_forward = len(args) == 1 and not kwargs
        norm = norms.of_inherited(function, module, args[0]) if is_forward else None
        result = norm or _enter(_open(function, module), module, args, kwargs, True)
        if result is not _DECLINED:
            return result
    return call_plainly(function, module, *map(force, args), **kwargs)


def object_route(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An object that is handed a module may call its norms, as an attention processor does."""
    if isinstance(value, nn.Module) and callable(callee) and same_route(is_unobserved()):
        function = inspect.getattr_static(type(callee), "__call__")
        result = _enter(_open(function, None), None, (callee, value, *args), kwargs, True)
        if result is not _DECLINED:
            return result
    return call_plainly(callee, value, *args, **kwargs)

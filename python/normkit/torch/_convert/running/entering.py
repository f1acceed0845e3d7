"""What rewritten code does with a call to the model's own modules and functions.

Where nothing can tell, it runs their rewritten code in the open: a waiting value may go in, and
one may come out.
"""

import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from normkit.torch import _memory
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.rewriting.rewritten import rewriting, with_code
from normkit.torch._convert.running import norms
from normkit.torch._convert.running.layer_routes import Route, call_function
from normkit.torch._convert.running.trust import agreed, call_plainly, is_plain, is_unobserved
from normkit.torch._convert.running.waiting import Output, Waiting, force
from normkit.torch._private import tables_of

_DECLINED = object()
_is_module = nn.Module.__instancecheck__


class _Opened(NamedTuple):
    code: Any
    defaults: Any
    rewritten: Any
    takes_waiting: bool


_CLOSED = _Opened(None, None, None, False)
# By the `id` of the function and of its module's class. An entry goes with its function.
_OPENED: dict[tuple[int, int], _Opened] = {}


def _open(function: Any, owner: type | None, is_lasting: bool = False) -> _Opened:
    """`is_lasting` says that a class holds the function, which is then not made for each call."""
    if type(function) is not FunctionType:
        return _CLOSED
    key, code, defaults = (id(function), id(owner)), function.__code__, function.__defaults__
    opened = _OPENED.get(key)
    if opened is not None and opened.code is code and opened.defaults is defaults:
        return opened
    found = rewriting(function, owner, True)
    rewritten = found and with_code(function, found.code)
    opened = _Opened(code, defaults, rewritten, bool(found and found.takes_waiting))
    # The rewritten form shares the closure, which may lead back to the function and keep it alive.
    if is_lasting or code.co_freevars in ((), ("__class__",)):
        _OPENED[key] = opened
        weakref.finalize(function, _OPENED.pop, key, None)
    return opened


def module_route(kind: type, call: Callable[..., Any]) -> Route:
    """`call` is `runtime.call`, for the children that follow a norm within its own module."""
    is_norm, is_folded = norms.is_norm_class(kind), kind in folded.CLASSES
    is_always_wanted = is_norm or classes.is_converted_class(kind)
    original = classes.original_class(kind)
    # Only a converted class lives for good anyway, and so may be held here.
    original = None if original is kind else original
    known_forward, find = None, None

    def route(module: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal known_forward, find
        is_wanted = is_always_wanted or classes.KEPT in module.__dict__
        if not is_wanted and (type(value) is Output or not isinstance(value, Waiting)):
            return call_plainly(module, value, *args, **kwargs)
        kind = original or type(module)
        # A layer folds under observers too.
        is_folding = is_folded or type(value) is folded.Linear
        enters = kind.__call__ is nn.Module.__call__ and is_plain(module)
        if not agreed(enters and (is_folding or is_unobserved())):
            return norms.call_once(module, module, value, *args, **kwargs)
        forward = kind.forward
        if is_norm and not (args or kwargs):
            found = None
            if is_folded:
                found = folded.through(module, value), module.following
            elif not is_folding or is_unobserved():
                if forward is not known_forward:
                    known_forward, find = forward, norms.finder(module)
                found = find and find(module, value)
            if found is not None:
                value, following = found
                children = tables_of(module)[2] if following else {}
                for name in following:
                    child = children[name] if name in children else getattr(module, name)
                    value = call(child, value)
                return value
        opened = _open(forward, type(module), is_lasting=True)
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
    if args and not takes_waiting:
        args = (force(args[0]), *args[1:])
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
        is_wanted = is_wanted or any(map(_is_module, args))
        if (is_wanted or isinstance(value, Waiting)) and agreed(is_unobserved()):
            result = _enter(_open(function, None), None, (value, *args), kwargs, is_wanted)
            if result is not _DECLINED:
                return result
    return call_plainly(function, value, *args, **kwargs)


def method_route(bound: MethodType, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(bound.__self__, nn.Module):
        return call_plainly(bound, value, *args, **kwargs)
    return _call_method(classes.original_of(bound.__func__), bound.__self__, (value, *args), kwargs)


def _call_method(function: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if agreed(is_unobserved()):
        is_forward = isinstance(module, known.NORM_LAYERS) and len(args) == 1 and not kwargs
        norm = norms.of_inherited(function, module, args[0]) if is_forward else None
        result = norm or _enter(_open(function, type(module)), module, args, kwargs, True)
        if result is not _DECLINED:
            return result
    return call_plainly(function, module, *map(force, args), **kwargs)


def object_route(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An object that is handed a module may call its norms, as an attention processor does."""
    if isinstance(value, nn.Module) and callable(callee) and agreed(is_unobserved()):
        function = inspect.getattr_static(type(callee), "__call__")
        result = _enter(_open(function, None), None, (callee, value, *args), kwargs, True)
        if result is not _DECLINED:
            return result
    return call_plainly(callee, value, *args, **kwargs)

"""The class that `convert` gives to a module that calls norms: one subclass for each original.

It passes for the original wherever Python lets it, and only its instances see rewritten methods.
"""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from normkit import _native
from normkit.torch import _memory
from normkit.torch._convert import known
from normkit.torch._convert.metaclass import ORIGINAL, metaclass_for, original_class
from normkit.torch._convert.rewriting.rewritten import rewriting, with_code
from normkit.torch._convert.rewriting.routing import RUNTIME
from normkit.torch._scope import own_methods
from normkit.torch._source import decorated, parse

M = TypeVar("M", bound=nn.Module)

KEPT = "normkit_converted"
"""The key in the `__dict__` of a converted module that must keep its own class."""

_SUBCLASSES: dict[int, type] = {}
_COPYING = ("__new__", "__reduce__", "__reduce_ex__")
_DESCRIPTIONS = ("__module__", "__doc__", "__annotations__", "__firstlineno__")


class _Method:
    """Gives an instance the rewritten form of whatever method the original class has now."""

    def __init__(self, original: type, name: str) -> None:
        self.original, self.name = original, name
        self.function: Any = None
        self.code: Any = None
        self.defaults: Any = None
        self.form: Any = None

    def __get__(self, module: Any, owner: Any = None) -> Any:
        subclass = _SUBCLASSES[id(self.original)]
        found = getattr(super(subclass, owner if module is None else module), self.name)
        if module is None or is_dynamo_compiling() or type(found) is not MethodType:
            return found
        function = found.__func__
        code, defaults = (
            getattr(function, "__code__", None),
            getattr(function, "__defaults__", None),
        )
        if function is not self.function or code is not self.code or defaults is not self.defaults:
            self.form = _closed_form(function, subclass)
            self.function, self.code, self.defaults = function, code, defaults
        return MethodType(self.form, found.__self__)


def _closed_form(function: Any, owner: type) -> Any:
    found = rewriting(function, owner, False)
    if found is None:
        return function
    rewritten = with_code(function, found.code)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Whatever has kept a bound method may compile it later, or call it after `revert`.
        if is_dynamo_compiling() or not is_converted_class(type(self)):
            return function(self, *args, **kwargs)
        _native.doubt()
        try:
            if _memory.FLAG in self.__dict__:
                return _memory.call(rewritten, self, *args, **kwargs)
            return rewritten(self, *args, **kwargs)
        finally:
            _native.doubt()

    # Dynamo limits the variants of one code object.
    method.__code__ = method.__code__.replace()
    form = functools.update_wrapper(_with_parameters_of(function, method), function)
    # The mark names its function, since `functools.wraps` copies it to others.
    vars(form)[ORIGINAL] = id(form)
    return form


def _with_parameters_of(function: FunctionType, callee: Callable[..., Any]) -> FunctionType:
    """A call of `callee` that looks like `function`, also to tools that read its code object."""
    tree: Any = parse(function)
    parameters = tree.args
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for node in ast.walk(parameters):
        vars(node).pop("annotation", None)
    passed = [one.arg for one in (*parameters.posonlyargs, *parameters.args)]
    passed += [f"*{one.arg}" for one in filter(None, [parameters.vararg])]
    passed += [f"{one.arg}={one.arg}" for one in parameters.kwonlyargs]
    passed += [f"**{one.arg}" for one in filter(None, [parameters.kwarg])]
    source = f"lambda {RUNTIME}: lambda {ast.unparse(parameters)}: {RUNTIME}({', '.join(passed)})"
    # TorchScript reads names in the globals.
    made: FunctionType = eval(compile(source, __file__, "eval"), function.__globals__)(callee)
    made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return made


def handed_on(function: Any, module: nn.Module) -> Any:
    """What a decorator's wrapper passes on in place of the method within it."""
    subclass = _SUBCLASSES.get(id(getattr(type(module), ORIGINAL, None)))
    if subclass is None or type(function) is not FunctionType or function not in _wrapped(subclass):
        return function
    form = _kept_form(function, function.__code__, subclass)
    return form if form.__defaults__ is function.__defaults__ else function


@_native.IdCache
def _wrapped(kind: type) -> set[FunctionType]:
    methods = (one for base in kind.__mro__ for one in vars(base).values())
    layers = (decorated(one)[1:] for one in methods if type(one) is FunctionType)
    return {inner for wrapped in layers for inner in wrapped if type(inner) is FunctionType}


@functools.cache
def _kept_form(function: FunctionType, _: CodeType, owner: type) -> Any:
    return _closed_form(function, owner)


def original_of(function: Any) -> Any:
    """The function that a converted class has given out a rewritten form of."""
    is_ours = getattr(function, ORIGINAL, None) == id(function)
    return function.__wrapped__ if is_ours else function


def is_converted_class(kind: type) -> bool:
    return hasattr(kind, ORIGINAL)


def is_converted(module: nn.Module) -> bool:
    return is_converted_class(type(module)) or KEPT in module.__dict__


@contextlib.contextmanager
def _unheard(base: type) -> Iterator[None]:
    """Keeps a class and its bases from hearing of a subclass, which they might register."""
    name = "__init_subclass__"
    own = vars(base).get(name)
    type.__setattr__(base, name, classmethod(lambda _: None))
    try:
        yield
    finally:
        type.__delattr__(base, name) if own is None else type.__setattr__(base, name, own)


def subclass_of(original: type) -> Any:
    if id(original) not in _SUBCLASSES:
        namespace = {name: vars(original)[name] for name in _DESCRIPTIONS if name in vars(original)}
        namespace.update({name: _Method(original, name) for name in _rewritable(original)})
        namespace.update({ORIGINAL: original, "__reduce_ex__": _reduce})
        namespace.update(__qualname__=original.__qualname__, _load_from_state_dict=_load)
        metaclass = metaclass_for(type(original))
        with _unheard(original):
            subclass = type.__new__(metaclass, original.__name__, (original,), namespace)
        _SUBCLASSES[id(original)] = subclass
    return _SUBCLASSES[id(original)]


def _rewritable(kind: type) -> list[str]:
    def is_worth(name: str, function: FunctionType) -> bool:
        is_torchs = str(function.__globals__.get("__name__")).startswith("torch.nn.")
        is_called = not (is_torchs or name.startswith("__") or hasattr(nn.Module, name))
        return (name == "forward" or is_called) and known.may_rewrite(function)

    return [name for name, function in own_methods(kind) if is_worth(name, function)]


def class_obstacle(kind: type) -> str | None:
    """Why modules of this class must keep it."""
    is_torchs = kind.__module__.startswith("torch.")
    if is_torchs and not kind.__module__.startswith("torch.nn.modules."):
        return "PyTorch looks its class up"
    if any(getattr(kind, name) is not getattr(object, name) for name in _COPYING):
        return "its class makes or pickles itself in its own way"
    return None if _rewritable(kind) else "it has no method to rewrite"


def new_converted(kind: type[M]) -> M:
    """An empty converted module of this class. The pickle of a converted model calls this."""
    module: M = object.__new__(kind if class_obstacle(kind) else subclass_of(kind))
    return module


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = object.__reduce_ex__(module, max(protocol, 2))
    original = original_class(type(module))
    return reduced if original is type(module) else (new_converted, (original,), *reduced[2:])


BEFORE_LOADING: list[Callable[[nn.Module, dict[str, Any], str], None]] = []
"""Each may change the state dict that a converted module and its children are about to load."""


def _load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *args: Any, **kw: Any) -> Any:
    for upgrade in BEFORE_LOADING:
        upgrade(module, state_dict, prefix)
    subclass = subclass_of(getattr(type(module), ORIGINAL))
    return super(subclass, module)._load_from_state_dict(state_dict, prefix, *args, **kw)


def drop_idle_forward(module: nn.Module) -> None:
    """A tool that has removed its hook often leaves the module's own method on the instance."""
    left: Any = vars(module).get("forward")
    is_own = type(left) is MethodType and left.__self__ is module
    if is_own and original_of(left.__func__) is original_class(type(module)).forward:
        del vars(module)["forward"]


def hides_rewriting(module: nn.Module) -> bool:
    """Whether a `forward` on the instance is or wraps a method as it was before `convert`."""
    inner = decorated(vars(module).get("forward"))
    methods = [one.__func__ for one in inner if type(one) is MethodType and one.__self__ is module]
    return bool(methods) and original_of(methods[0]) is methods[0]


def restore_class(module: nn.Module) -> None:
    vars(module).pop(KEPT, None)
    object.__setattr__(module, "__class__", original_class(type(module)))
    # A tool such as `parametrize` may have derived a class of its own from ours.
    for derived in type(module).__mro__:
        if any(original_class(base) is not base for base in derived.__bases__):
            derived.__bases__ = tuple(map(original_class, derived.__bases__))

"""Giving one module object rewritten methods, while its class stays as it is."""

import functools
import itertools
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from normkit.torch._activation import is_fusable
from normkit.torch._convert import pending, source
from normkit.torch._convert.chains import Chain, Role, follow
from normkit.torch._scope import VARIABLE, class_methods

_LIBRARY = ("normkit.", "torch.nn.modules.container")


def role(callee: Any) -> Role:
    """What `callee` is to a fusion."""
    if callee is VARIABLE:
        return Role.UNKNOWN
    if callee is None or not _does_something(callee):
        return Role.PASS
    if isinstance(callee, nn.Module):
        if is_fusable(callee):
            return Role.END
        return Role.START if last_norm(callee) is not None else Role.OTHER
    tables: Any = (pending.FUNCTIONS, pending.ADDS, pending.ACTIVATION_FUNCTIONS)
    for table, found in zip(tables, (Role.START, Role.ADD, Role.END), strict=True):
        if any(callee is function for function in table):
            return found
    return Role.OTHER


def last_norm(module: Any) -> nn.Module | None:
    """The norm whose output is that of `module`."""
    layers = list(module) if pending.is_sequence(module) else [module]
    last = next(filter(_does_something, reversed(layers)), None)
    if pending.is_sequence(last):
        return last_norm(last)
    return last if isinstance(last, pending.NORMS) else None


def _does_something(layer: Any) -> bool:
    return type(layer) not in (nn.Identity, *pending.DROPOUTS)


def _sequence_chains(layers: Any) -> list[Chain]:
    kept = list(filter(_does_something, layers))
    return [
        Chain(first, second)
        for first, second in itertools.pairwise(kept)
        if role(first) is Role.START and role(second) is Role.END
    ]


def _is_useful(chain: Chain) -> bool:
    if chain.start is VARIABLE:
        return chain.end is not None and chain.end is not VARIABLE
    return chain.end is not None or chain.adds or not isinstance(chain.start, nn.Module)


def _rewrite(module: nn.Module, function: FunctionType) -> tuple[Any, list[Chain]] | None:
    if function is nn.Sequential.forward:
        chains = _sequence_chains(module)
        return (pending.sequence, chains) if chains else None
    # A decorator's wrapper would go on calling the original.
    if hasattr(function, "__wrapped__") or (function.__module__ or "").startswith(_LIBRARY):
        return None
    names = function.__code__.co_names
    calls_norm = any(norm.__name__ in names for norm in pending.FUNCTIONS)
    if not (calls_norm or any(isinstance(part, pending.NORMS) for part in module.modules())):
        return None
    tree, chains = follow(module, function, role) or (None, [])
    chains = list(filter(_is_useful, chains))
    return (source.rebuild(function, tree), chains) if tree and chains else None


def rewrite_methods(module: nn.Module) -> None:
    """Rewrites the methods of `module` in which something can fuse."""
    restore_methods(module)
    # A class that copies itself in its own way would take methods bound to the original.
    for name in ("__copy__", "__reduce__", "__reduce_ex__"):
        if getattr(type(module), name, None) is not getattr(object, name, None):
            return
    rewritten = {
        name: _guarded(name, function, found[0])
        for name, function in class_methods(module)
        if name not in vars(module) and (found := _rewrite(module, function))
    }
    if rewritten and not any(name in vars(module) for name in _COPYING):
        _bind(module, rewritten)


def restore_methods(module: nn.Module) -> None:
    for name in _ours(module):
        del vars(module)[name]


def fusions(module: nn.Module) -> list[Chain]:
    """What the rewritten methods of `module` fuse, as it is now."""
    found = (_rewrite(module, f) for name, f in class_methods(module) if name in _ours(module))
    return [chain for rewritten in found if rewritten for chain in rewritten[1]]


def _is_ours(value: Any) -> bool:
    return isinstance(value, MethodType) and (
        pending.is_rewritten(value) or value.__func__ in _COPYING.values()
    )


def _ours(module: nn.Module) -> dict[str, Any]:
    return {name: value.__func__ for name, value in vars(module).items() if _is_ours(value)}


def _guarded(name: str, original: FunctionType, rewritten: Any) -> Any:
    @functools.wraps(original)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The class may have been patched or swapped since.
        current = getattr(type(self), name)
        return (rewritten if current is original else current)(self, *args, **kwargs)

    # `torch.compile` limits the variants that it keeps of one code object.
    method.__code__ = method.__code__.replace()  # type: ignore[attr-defined]
    vars(method)["normkit_mark"] = method
    return method


def _bind(module: nn.Module, functions: dict[str, Any]) -> None:
    for name, function in {**functions, **_COPYING}.items():
        vars(module)[name] = MethodType(function, module)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Copies and pickles rewrite their own methods, and take none that are bound to `module`."""
    reduced: Any = object.__reduce_ex__(module, max(protocol, 2))
    create, arguments, state, *rest = reduced
    if isinstance(state, dict):
        state = {name: value for name, value in state.items() if not _is_ours(value)}
    return (_create, (create, arguments), state, *rest)


def _create(create: Any, arguments: tuple[Any, ...]) -> nn.Module:
    module: nn.Module = create(*arguments)
    vars(module)["__setstate__"] = MethodType(_set_state, module)
    return module


def _set_state(module: nn.Module, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    if _is_built(module):
        rewrite_methods(module)


def _is_built(module: nn.Module | None) -> bool:
    """False while a copy that began at one of its children is under way."""
    children = {} if module is None else vars(module).get("_modules")
    return children is not None and all(map(_is_built, children.values()))


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    _bind(replica, _ours(module))
    return replica


_COPYING = {"__reduce_ex__": _reduce, "_replicate_for_data_parallel": _replicate}

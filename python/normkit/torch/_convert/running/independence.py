"""Whether a shortcut may run before a norm that the model called first."""

import functools
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from normkit._native import is_plain
from normkit.torch._convert import folded, known
from normkit.torch._private import tables_of
from normkit.torch._scope import is_data
from normkit.torch._source import codes
from normkit.torch._sync import SyncBatchNorm


def is_independent(module: Any, statistics: Any, owns_input: bool) -> bool:
    """Whether calling `module` can neither see nor disturb a norm with these running statistics.

    Unless the norm owns its input, the module must also leave its own input alone.
    """
    if not isinstance(module, nn.Module) or not is_plain(module):
        return False
    kind, (_, buffers, children) = type(module), tables_of(module)
    is_shared = statistics is not None and buffers.get("running_mean") is statistics
    # Two collectives must keep their order, whatever hooks one rank has.
    if is_shared or isinstance(module, nn.SyncBatchNorm | SyncBatchNorm):
        return False
    found = known.LAYERS.get(kind)
    if found is not None:
        return found.places.hold() and (owns_input or not vars(module).get("inplace"))
    is_known = kind.forward is nn.Sequential.forward or kind in folded.CLASSES
    if kind.__call__ is not nn.Module.__call__ or not (
        is_known or (owns_input and _is_local(module))
    ):
        return False
    for child in children.values():
        if child is not None and not is_independent(child, statistics, owns_input):
            return False
    return True


def _is_local(module: nn.Module) -> bool:
    """Whether `forward` names no object that could lead out of the module, to another layer."""
    kind = type(module)
    forward = kind.forward
    if type(forward) is not FunctionType or set(forward.__code__.co_freevars) - {"__class__"}:
        return False
    settings, outside = vars(module), forward.__globals__
    for name in _names_in(forward.__code__):
        if name in settings:
            if not is_data(settings[name]):
                return False
        elif hasattr(kind, name) or (name in outside and not _is_code(outside[name])):
            return False
    return True


@functools.lru_cache
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in codes(code) for name in inner.co_names)


def _is_code(value: Any) -> bool:
    return isinstance(value, ModuleType | FunctionType | BuiltinFunctionType) or is_data(value)

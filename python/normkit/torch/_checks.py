"""The engine's checks for calls that do not reach it, and the few that it cannot make for them."""

import math
from typing import Any

import torch
from torch import Tensor

from normkit._call import SUMMARY, bad_type, bad_value
from normkit._native import INPUTS, spec_of
from normkit.torch._description import Call
from normkit.torch._private import assert_all, is_transformed, size_hint


def check_magnitude(name: str, value: float | None) -> None:
    if value is None or not 0 <= value < math.inf:
        raise bad_value(name, "a finite number of at least 0", value)


def check_tensors(call: Call) -> dict[str, Tensor]:
    """The operands by name, which must be tensors on one device."""
    named = {**dict(zip(INPUTS, call, strict=False)), **call.named_operands()}
    operands = {name: value for name, value in named.items() if value is not None or name == "x"}
    for name, tensor in operands.items():
        if not isinstance(tensor, Tensor):
            raise bad_type(name, "a tensor", type(tensor).__name__)
        if tensor.device != call.x.device:
            raise bad_value(name, f"the device of x, {call.x.device}", tensor.device)
    return operands


def check(call: Call) -> None:
    _check_sizes(tuple(call.settings), check_tensors(call))
    if call.running_mean is not None and call.settings.training:
        _check_updatable(call.running_mean, call.running_var)
    for name, values in zip(SUMMARY, call.summary or (), strict=False):
        valid = values.isfinite() if name == "batch_sum" else values.isfinite() & (values > 0)
        _check_values(valid, f"{name}: expected finite values, above 0 but for batch_sum")
    if call.offsets is not None:
        offsets, rows = call.offsets, call.x.size(0)
        ordered = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] == rows)
        _check_values(
            ordered, "offsets: expected entries from 0 to the row count that never decrease"
        )


def _check_updatable(mean: Tensor, variance: Tensor) -> None:
    """The engine's check sees only their shapes."""
    if mean is variance:
        raise bad_value("running_var", "memory of its own", "that of running_mean")
    for name, state in (("running_mean", mean), ("running_var", variance)):
        if state.dim() == 1 and state.numel() > 1 and state.stride(0) == 0:
            raise bad_value(name, "elements that do not overlap", "the strides [0]")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _check_sizes(settings: tuple[Any, ...], operands: dict[str, Tensor]) -> None:
    """A tracer runs this on its example sizes, and keeps nothing of it."""
    spec = spec_of(*map(_example, settings))
    if any(tensor.is_nested for tensor in operands.values()):
        return
    described = {name: (_example(tuple(t.shape)), t.dtype) for name, t in operands.items()}
    if all(None not in shape for shape, _ in described.values()):
        spec.check(**described)


def _example(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_example, value))
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return size_hint(value)
    # `torch.jit.trace` makes each size a tensor.
    return value.item() if isinstance(value, Tensor) else value


def _check_values(valid: Tensor, message: str) -> None:
    """A check that survives tracing. It would end an accelerator's process."""
    if valid.device.type != "cpu":
        return
    if not is_transformed():
        assert_all(valid.all(), message)
    elif not torch.compiler.is_dynamo_compiling():
        # `vmap` has no rule for it.
        assert_all(torch.func.debug_unwrap(valid).all(), message)

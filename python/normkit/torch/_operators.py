"""The engine as registered operators, which is how `torch.compile` reaches it.

They change no argument: the forward one returns the new state, and the graph copies it back. It
also returns a *ticket*, a tensor with any given statistics. The engine's record rides on the
ticket's storage, and a backward pass that is handed a copy makes the record again.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normkit import _native
from normkit._native import HAS_CUDA, may_repeat, spec_of, torch_backward, torch_forward
from normkit.torch._autograd import differentiate
from normkit.torch._checkpoint import is_repeat, recall_noise, recall_summary
from normkit.torch._checks import check
from normkit.torch._decomposition import add_branch
from normkit.torch._description import INPUTS, STATE, Call, Settings
from normkit.torch._private import has_duals, is_transformed

DEVICES = ("cpu", "cuda") if HAS_CUDA and torch.version.cuda else ("cpu",)
"""The devices that have kernels."""

# The compiler makes the total itself, so the operators take no branch or gate.
_GRADIENTS = ("x", "weight", "bias", "residual", "slopes", "scale", "shift")
_TENSORS = (*_GRADIENTS, "mask", "offsets")
_SETTINGS = (
    *("str kind", "float? eps", "str? activation", "float alpha", "float beta", "SymInt[] size"),
    *("bool training", "float? momentum", "int? axis", "float weight_offset", "bool eps_is_floor"),
    "bool per_step",
)
_CALL = ", ".join(["Tensor x", *(f"Tensor? {name}" for name in _TENSORS[1:]), *_SETTINGS])
CALL_LENGTH = len(_TENSORS) + len(_SETTINGS)
# A replayed CUDA graph would skip the Python that keeps the record.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    # Traced by PyTorch 2.11, the question itself is true in any compilation.
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_traced_in_checkpoint() -> bool:
    return may_repeat()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _serves(ordinal: int) -> bool:
    return _native.serves_cuda(ordinal)


def _is_needed_on_gpu(call: Call) -> bool:
    """The compiler fuses the decomposition there, and an operator would split its CUDA graphs.

    But only an operator can tell that a checkpoint around the compiled code is repeating it.
    """
    tracks = call.settings.training and call.running_mean is not None
    may_differ = call.summary is not None or (tracks and _is_traced_in_checkpoint())
    return may_differ and call.x.is_cuda and _serves(call.x.device.index)


def has_operator(call: Call) -> bool:
    """Whether a call under Dynamo should use the engine. Export needs PyTorch's own operators."""
    state = _state(call)
    return (call.x.device.type == "cpu" or _is_needed_on_gpu(call)) and not (
        _is_exporting()
        or is_transformed()
        or has_duals()
        or call.increment is not None
        or not all(tensor is None or _is_plain(tensor) for tensor in (*call[:INPUTS], *state))
        or any(tensor is not None and tensor.requires_grad for tensor in state)
        or not all(part is None or _is_walkable(call, part) for part in (call.scale, call.shift))
    )


def _is_plain(tensor: Any) -> bool:
    is_tensor = type(tensor) in (Tensor, nn.Parameter)
    return is_tensor and tensor.device.type in DEVICES and not tensor.is_nested


def _is_walkable(call: Call, part: Tensor) -> bool:
    """Whether a scale or a shift is one set of parameters in all, a sample or a row."""
    x = call.x
    if part.dim() != x.dim() or part.dtype != x.dtype:
        return False
    is_group = call.settings.kind == "group"
    axes = (1 - x.dim(),) if is_group else call.normalized_axes()
    whole = [axis for axis in range(-x.dim(), 0) if part.size(axis) == x.size(axis)]
    single = [axis for axis in range(1 - x.dim(), 0) if axis not in axes and part.size(axis) == 1]
    if len(whole) == x.dim() and not is_group:
        return True
    is_by_sample = call.offsets is None and (call.settings.axis is None or axes == (1 - x.dim(),))
    return (
        is_by_sample
        and all(axis in whole for axis in axes)
        and len(single) + len(axes) == x.dim() - 1
    )


def _state(call: Call) -> tuple[Any, ...]:
    return call.summary or (call.running_mean, call.running_var, call.num_batches_tracked)


_SITES = itertools.count(1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _new_site() -> int:
    return next(_SITES)


def run_compiled(call: Call) -> Any:
    check(call)
    state, adds = _state(call), call.branch is not None
    kind, eps, activation, size, *rest = call.settings
    size = () if size is None else size if kind in ("layer", "rms") else (size,)
    settings = (kind, eps, *(activation or (None, 0.0, 0.0)), size, *rest)
    x = add_branch(call) if adds else call.x
    tensors = (x, *(getattr(call, name) for name in _TENSORS[1:]))
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    site = _new_site() if kind == "data" else 0
    y, _, *updated = _norm(*tensors, *settings, *state, save, site)
    for old, new in zip(state, updated, strict=True):
        if old is not None and call.settings.training:
            old.copy_(new)
    return (y, x) if adds else y


def _call(arguments: Sequence[Any]) -> Call:
    """The call, without its state, that an operator's first arguments describe."""
    kind, eps, family, alpha, beta, size, *rest = arguments[len(_TENSORS) : CALL_LENGTH]
    activation = None if family is None else (family, alpha, beta)
    size = tuple(size) if kind in ("layer", "rms") else next(iter(size), None)
    settings = Settings(kind, eps, activation, size, *rest)
    return Call(**dict(zip(_TENSORS, arguments, strict=False)), settings=settings)


def _with_state(call: Call, state: Sequence[Any]) -> Call:
    if call.settings.kind == "data":
        return call._replace(summary=tuple(state))
    return call._replace(**dict(zip(STATE, state, strict=False)))


def _run(call: Call, save: bool) -> tuple[Tensor, Any]:
    spec, operands = spec_of(*call.settings), call.named_operands()
    result = torch_forward(spec, False, *call[:INPUTS], **operands, save=save)
    if result is None:
        raise RuntimeError(f"normkit::norm cannot read its tensors on {call.x.device}")
    return result if save else (result, None)


def _like_x(call: Call, device: Any) -> Tensor:
    """An output in the layout that the compiler is promised."""
    is_rows = call.settings.kind in ("layer", "rms") and call.settings.axis is None
    layout = torch.contiguous_format if is_rows else torch.preserve_format
    return torch.empty_like(call.x, memory_format=layout, device=device)


def _as_promised(call: Call, tensor: Tensor) -> Tensor:
    if tensor.stride() == _like_x(call, "meta").stride():
        return tensor
    return _like_x(call, tensor.device).copy_(tensor)


def _given(call: Call, state: Sequence[Any]) -> Sequence[Tensor]:
    """The statistics that the call does not measure."""
    given = state if call.settings.kind == "data" else () if call.settings.training else state[:2]
    return [part for part in given if part is not None]


def _ticket(call: Call, given: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.flatten() for part in given]) if given else call.x.new_zeros(1)


def _copies(call: Call, state: Sequence[Any]) -> list[Tensor]:
    changes = (part if call.settings.training else None for part in state)
    return [call.x.new_empty(0) if part is None else part.clone() for part in changes]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (*state, save, site) = _call(arguments), arguments[CALL_LENGTH:]
    given, updated, training = _given(call, state), _copies(call, state), call.settings.training
    if call.settings.kind == "data":
        first = recall_summary(call.x, tuple(given), training, site)
        given, repeats = first or given, first is not None
    else:
        repeats = training and state[0] is not None and is_repeat(state[0])
    if training and not repeats:
        call = _with_state(
            call, [o if o is None else n for o, n in zip(state, updated, strict=True)]
        )
    else:
        call = _repeat(call, given)
    y, record = _run(call, save)
    ticket = _ticket(call, given)
    vars(ticket.untyped_storage())["normkit_record"] = record
    return _as_promised(call, y), ticket, *updated


def _repeat(call: Call, given: Sequence[Tensor]) -> Call:
    """The call with nothing to update."""
    return _with_state(call, given).having(training=False) if given else call


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, state = _call(arguments), arguments[CALL_LENGTH : CALL_LENGTH + 3]
    return _like_x(call, call.x.device), _ticket(call, _given(call, state)), *_copies(call, state)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (ticket, dy, wanted) = _call(arguments), arguments[CALL_LENGTH:]
    record = vars(ticket.untyped_storage()).get("normkit_record")
    if record is None:
        _, record = _run(_repeat(call, _unpack(ticket)), True)
    gradients = torch_backward(record, call[:INPUTS], dy, tuple(wanted), None, True)
    if gradients is None:
        raise RuntimeError(f"normkit::norm_backward cannot read its tensors on {dy.device}")

    def returned(index: int, gradient: Tensor | None) -> Tensor:
        if gradient is None:
            return torch.empty(0, dtype=dy.dtype, device=dy.device)
        own = gradient.clone() if gradient is dy else gradient
        return _as_promised(call, own) if index in (0, 3) else own.contiguous()

    return tuple(itertools.starmap(returned, enumerate(gradients)))


def _unpack(ticket: Tensor) -> Sequence[Tensor]:
    return ticket.unbind() if ticket.dim() == 2 else ()


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, (_, dy, wanted) = _call(arguments), arguments[CALL_LENGTH:]

    def gradient(index: int) -> Tensor:
        like: Tensor = call[index]
        return _like_x(call, dy.device) if index in (0, 3) else like.new_empty(like.shape)

    return tuple(gradient(i) if flag else dy.new_empty(0) for i, flag in enumerate(wanted))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[len(_TENSORS) : CALL_LENGTH]
    ctx.save_for_backward(*inputs[: len(_TENSORS)], output[1])


def _differentiate(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    *tensors, ticket = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[: len(_GRADIENTS)])
    if torch.is_grad_enabled():
        call = _repeat(_call([*tensors, *ctx.settings]), _unpack(ticket))
        gradients = differentiate(call, dy, tuple(wanted), True)
    else:
        gradients = _norm_backward(*tensors, *ctx.settings, ticket, dy, wanted)
    padding = (None,) * (len(ctx.needs_input_grad) - len(wanted))
    return *(g if flag else None for g, flag in zip(gradients, wanted, strict=True)), *padding


_norm = torch.library.custom_op(
    "normkit::norm",
    _forward,
    mutates_args=(),
    schema=f"({_CALL}, Tensor? first, Tensor? second, Tensor? third, bool save, int site)"
    f" -> ({', '.join(['Tensor'] * 5)})",
    tags=_TAGS,
)
_norm_backward = torch.library.custom_op(
    "normkit::norm_backward",
    _backward,
    mutates_args=(),
    schema=f"({_CALL}, Tensor ticket, Tensor dy, bool[] wanted)"
    f" -> ({', '.join(['Tensor'] * len(_GRADIENTS))})",
    tags=_TAGS,
)
_norm.register_fake(_forward_shapes)
_norm_backward.register_fake(_backward_shapes)
_norm.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("normkit::noise", mutates_args=(), tags=_TAGS)
def compiled_noise(x: Tensor, layer: Tensor | None, fresh: Tensor) -> Tensor:
    return recall_noise(x, layer, fresh).clone()


compiled_noise.register_fake(lambda x, layer, fresh: torch.empty_like(fresh))

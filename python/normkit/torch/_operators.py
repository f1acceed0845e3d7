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

from normkit._call import Call
from normkit._native import HAS_CUDA, torch_backward, torch_forward
from normkit.torch._checkpoint import is_repeat, recall_noise, recall_summary
from normkit.torch._checks import check, normalized_shape
from normkit.torch._decomposition import decompose
from normkit.torch._private import backward_id, has_duals, is_transformed

DEVICES = ("cpu", "cuda") if HAS_CUDA and torch.version.cuda else ("cpu",)
"""The devices that have kernels."""

_TENSORS = "Tensor x, " + "".join(
    f"Tensor? {name}, " for name in ("weight", "bias", "residual", "slopes", "mask", "offsets")
)
_SETTINGS = (
    "str kind, float? eps, str? activation, float alpha, float beta, SymInt[] size, bool training,"
    " float? momentum, bool per_step"
)
_FIVE = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
# A replayed CUDA graph would skip the Python that keeps the record.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    # Traced by PyTorch 2.11, the question itself is true in any compilation.
    return torch.compiler.is_exporting()


def has_operator(call: Call) -> bool:
    """Whether a call under Dynamo can use the engine. Export needs PyTorch's own operators."""
    state = _state(call)
    return not (
        _is_exporting()
        or is_transformed()
        or has_duals()
        or call.increment is not None
        or not all(tensor is None or _is_plain(tensor) for tensor in (*call[:7], *state))
        or any(tensor is not None and tensor.requires_grad for tensor in state)
    )


def _state(call: Call) -> tuple[Any, ...]:
    return call.summary or (call.running_mean, call.running_var, call.counter)


_SITES = itertools.count(1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _new_site() -> int:
    return next(_SITES)


def run_compiled(call: Call) -> Tensor:
    state = _state(call)
    check(call)
    size = () if call.size is None else normalized_shape(call)
    activation = call.activation or (None, 0.0, 0.0)
    settings = (call.kind, call.eps, *activation, size, call.training, call.momentum, call.per_step)
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[:5])
    site = _new_site() if call.kind == "data" else 0
    y: Tensor
    y, _, *updated = _norm(*call[:7], *settings, *state, save, site)
    for old, new in zip(state, updated, strict=True):
        if old is not None and call.training:
            old.copy_(new)
    return y


def _is_plain(tensor: Any) -> bool:
    is_tensor = type(tensor) in (Tensor, nn.Parameter)
    return is_tensor and tensor.device.type in DEVICES and not tensor.is_nested


def _call(arguments: Sequence[Any]) -> Call:
    """The call, without its state, that an operator's first arguments describe."""
    kind, eps, family, alpha, beta, size, training, momentum, per_step = arguments[7:16]
    activation = None if family is None else (family, alpha, beta)
    size = size if kind in ("layer", "rms") else next(iter(size), None)
    call = Call(*arguments[:7], kind, eps, activation, size, training, momentum)  # type: ignore[call-arg]
    return call._replace(per_step=per_step)


def _with_state(call: Call, state: Sequence[Any]) -> Call:
    if call.kind == "data":
        return call._replace(summary=tuple(state))
    return call._replace(
        **dict(zip(("running_mean", "running_var", "counter"), state, strict=False))
    )


def _run(call: Call, save: bool) -> tuple[Tensor, Any]:
    with torch.set_grad_enabled(save):
        result = torch_forward(call._replace(x=call.x.detach().requires_grad_()) if save else call)
    if result is None:
        raise RuntimeError(f"normkit::norm cannot read its tensors on {call.x.device}")
    return result if save else (result, None)


def _like_x(call: Call, device: Any) -> Tensor:
    """An output in the layout that the compiler is promised."""
    layout = torch.contiguous_format if call.kind in ("layer", "rms") else torch.preserve_format
    return torch.empty_like(call.x, memory_format=layout, device=device)


def _as_promised(call: Call, tensor: Tensor) -> Tensor:
    if tensor.stride() == _like_x(call, "meta").stride():
        return tensor
    return _like_x(call, tensor.device).copy_(tensor)


def _given(call: Call, state: Sequence[Any]) -> Sequence[Tensor]:
    """The statistics that the call does not measure."""
    given = state if call.kind == "data" else () if call.training else state[:2]
    return [part for part in given if part is not None]


def _ticket(call: Call, given: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.flatten() for part in given]) if given else call.x.new_zeros(1)


def _copies(call: Call, state: Sequence[Any]) -> list[Tensor]:
    changes = (part if call.training else None for part in state)
    return [call.x.new_empty(0) if part is None else part.clone() for part in changes]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (*state, save, site) = _call(arguments), arguments[16:]
    given, updated = _given(call, state), _copies(call, state)
    if call.kind == "data":
        first = recall_summary(call.x, tuple(given), call.training, site)
        given, repeats = first or given, first is not None
    else:
        repeats = (
            call.training and state[0] is not None and (is_repeat(state[0]) or backward_id() != -1)
        )
    if call.training and not repeats:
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
    return _with_state(call, given)._replace(training=False) if given else call


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, state = _call(arguments), arguments[16:19]
    return _like_x(call, call.x.device), _ticket(call, _given(call, state)), *_copies(call, state)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (ticket, dy, wanted) = _call(arguments), arguments[16:]
    record = vars(ticket.untyped_storage()).get("normkit_record")
    if record is None:
        _, record = _run(_repeat(call, _unpack(ticket)), True)
    gradients = torch_backward(record, call[:7], dy, tuple(wanted), True)
    if gradients is None:
        raise RuntimeError(f"normkit::norm_backward cannot read its tensors on {dy.device}")
    dx, dweight, dbias, dresidual, dslopes = gradients
    dresidual = dy.clone() if dresidual is dy else dresidual
    dx, dresidual = (None if g is None else _as_promised(call, g) for g in (dx, dresidual))
    found = (dx, dweight, dbias, dresidual, dslopes)
    return tuple(dy.new_empty(0) if gradient is None else gradient for gradient in found)


def _unpack(ticket: Tensor) -> Sequence[Tensor]:
    return ticket.unbind() if ticket.dim() == 2 else ()


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call, (_, dy, wanted) = _call(arguments), arguments[16:]

    def gradient(index: int) -> Tensor:
        like: Any = call[index]
        return _like_x(call, dy.device) if index in (0, 3) else like.new_empty(like.shape)

    return tuple(gradient(i) if flag else dy.new_empty(0) for i, flag in enumerate(wanted))


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[7:16]
    ctx.save_for_backward(*inputs[:7], output[1])


def _differentiate(ctx: Any, dy: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    *tensors, ticket = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:5])
    if torch.is_grad_enabled():
        tensors[:5] = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors[:5]]
        y = decompose(_repeat(_call([*tensors, *ctx.settings]), _unpack(ticket)))
        sources = [tensor for tensor, flag in zip(tensors, wanted, strict=False) if flag]
        found = iter(torch.autograd.grad(y, sources, dy, create_graph=True))
        gradients = [next(found) if flag else None for flag in wanted]
    else:
        gradients = _norm_backward(*tensors, *ctx.settings, ticket, dy, wanted)
    padding = (None,) * (len(ctx.needs_input_grad) - 5)
    return *(g if flag else None for g, flag in zip(gradients, wanted, strict=True)), *padding


_norm = torch.library.custom_op(
    "normkit::norm",
    _forward,
    mutates_args=(),
    schema=f"({_TENSORS}{_SETTINGS}, Tensor? first, Tensor? second, Tensor? third, bool save,"
    f" int site) -> {_FIVE}",
    tags=_TAGS,
)
_norm_backward = torch.library.custom_op(
    "normkit::norm_backward",
    _backward,
    mutates_args=(),
    schema=f"({_TENSORS}{_SETTINGS}, Tensor ticket, Tensor dy, bool[] wanted) -> {_FIVE}",
    tags=_TAGS,
)
_norm.register_fake(_forward_shapes)
_norm_backward.register_fake(_backward_shapes)
_norm.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("normkit::noise", mutates_args=(), tags=_TAGS)
def compiled_noise(x: Tensor, layer: Tensor | None, fresh: Tensor) -> Tensor:
    return recall_noise(x, layer, fresh).clone()


compiled_noise.register_fake(lambda x, layer, fresh: torch.empty_like(fresh))

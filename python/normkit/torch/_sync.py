"""BatchNorm over the batches of all the ranks in a process group."""

import copy
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch.fx import Proxy

from normkit._call import bad_value
from normkit.torch._activation import Activation, resolve
from normkit.torch._description import DIFFERENTIABLE, STATE, Call, describe
from normkit.torch._dispatch import run_call
from normkit.torch._exchange import Exchange, is_distributed
from normkit.torch._fx import is_traced_child, record
from normkit.torch._layers import _FusedBatchNorm
from normkit.torch._memory.recording import note_layer


class SyncBatchNorm(_FusedBatchNorm):
    """`torch.nn.SyncBatchNorm`, with `activation`; `forward` takes `residual` and `mask`.

    It runs on CPUs too, and ranks may have unequal or empty batches. In evaluation, and with no
    other rank, it is plain BatchNorm. It is no subclass of PyTorch's, which
    `DistributedDataParallel` refuses on CPUs.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*settings, activation=activation, **options)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise bad_value("x", "at least 2 axes", f"the shape {list(input.shape)}")

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        activation: Activation = None,
    ) -> Tensor:
        if is_traced_child(self, input):
            return record(
                "SyncBatchNorm", self, input, residual=residual, mask=mask, activation=activation
            )
        traced = isinstance(input, Proxy)
        if not (self.training and (traced or has_peers(self.process_group))):
            return super().forward(input, residual=residual, mask=mask, activation=activation)
        fused, slopes = resolve(activation or self.activation)
        state = {name: getattr(self, name) for name in STATE if self.track_running_stats}
        momentum = self.momentum
        if momentum is None and state.get("num_batches_tracked") is None:
            momentum = 0.0
        settings = ("batch", self.eps, fused, None, True, momentum)
        inputs = (input, self.weight, self.bias, residual, slopes)
        y = _run_shared(describe(settings, inputs, {**state, "mask": mask}), self.process_group)
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        # A process group cannot be copied, so the copy shares it.
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


def has_peers(group: Any) -> bool:
    if not is_distributed():
        return False
    ranks = distributed.get_world_size(group)
    if ranks < 0:
        raise bad_value("process_group", "a group that this rank is in", "one without it")
    return ranks > 1


def _run_shared(call: Call, group: Any) -> Tensor:
    y: Tensor
    if isinstance(call.x, Proxy):
        y = cast(
            Tensor, call.x.tracer.create_proxy("call_function", _run_recorded, (call, group), {})
        )
    elif torch.compiler.is_dynamo_compiling():
        # A compiler would drop the sum on a rank that has no use for it.
        y = _uncompiled(call, group)
    else:
        y = synchronize(call, group)
    return y


def _run_recorded(call: Call, group: Any) -> Any:
    """A graph of `torch.fx` may run with or without the group that it was traced in."""
    return (
        _run_shared(call, group)
        if isinstance(call.x, Proxy) or has_peers(group)
        else run_call(call)
    )


def synchronize(call: Call, group: Any) -> Any:
    """Runs a training call on the statistics of all the ranks in `group`."""
    x, records = call.x, torch.is_grad_enabled()
    needs_gradient = records and any(
        getattr(t, "requires_grad", False) for t in call[:DIFFERENTIABLE]
    )
    exchange = Exchange(group, needs_gradient)
    call = call._replace(exchange=exchange)
    if needs_gradient or not (records and _can_stand_by(x)):
        return run_call(call)
    # This rank needs no gradient, but if another does, that depends on this one's sums.
    y = run_call(call._replace(x=x.detach().requires_grad_()))
    return y if exchange.any_needs_gradient() else y.detach()


_uncompiled = torch.compiler.disable(synchronize)


def _can_stand_by(x: Any) -> bool:
    """On a GPU, learning what the others need would make the host wait."""
    return isinstance(x, Tensor) and x.is_cpu and x.is_floating_point() and not x.is_inference()

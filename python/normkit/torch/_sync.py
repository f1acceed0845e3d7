"""BatchNorm over the batches of all the ranks in a process group."""

import copy
from typing import Any, cast

import torch
from torch import Tensor, distributed
from torch.fx import Proxy

from normkit._call import Call, bad_value
from normkit.torch._activation import Activation, resolve
from normkit.torch._checks import check_rank
from normkit.torch._dispatch import run
from normkit.torch._exchange import Exchange
from normkit.torch._layers import _FusedBatchNorm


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
        check_rank(input, 2)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        activation: Activation = None,
    ) -> Tensor:
        traced = isinstance(input, Proxy)
        if not (self.training and (traced or _has_peers(self.process_group))):
            return super().forward(input, residual=residual, mask=mask, activation=activation)
        fused, slopes = resolve(activation or self.activation)
        tensors = (input, self.weight, self.bias, residual, slopes, mask, None)
        state = (self.running_mean, self.running_var, self.num_batches_tracked)
        tracked = state if self.track_running_stats else (None, None, None)
        call = Call(*tensors, "batch", self.eps, fused, None, True, self.momentum, *tracked)
        return _run_shared(call, self.process_group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        # A process group cannot be copied, so the copy shares it.
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))  # type: ignore[no-untyped-call]
        return twin


def _has_peers(group: Any) -> bool:
    if not (distributed.is_available() and distributed.is_initialized()):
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
        y = torch._disable_dynamo(synchronize)(call, group)  # type: ignore[attr-defined]
    else:
        y = synchronize(call, group)
    return y


def _run_recorded(call: Call, group: Any) -> Tensor:
    """A graph of `torch.fx` may run with or without the group that it was traced in."""
    return _run_shared(call, group) if isinstance(call.x, Proxy) or _has_peers(group) else run(call)


def synchronize(call: Call, group: Any) -> Tensor:
    """Runs a training call on the statistics of all the ranks in `group`."""
    x, records = call.x, torch.is_grad_enabled()
    needs_gradient = records and any(getattr(t, "requires_grad", False) for t in call[:5])
    exchange = Exchange(group, needs_gradient)
    call = call._replace(exchange=exchange)
    if needs_gradient or not (records and _can_stand_by(x)):
        return run(call)
    # This rank needs no gradient, but if another does, that depends on this one's sums.
    y = run(call._replace(x=x.detach().requires_grad_()))
    return y if exchange.any_needs_gradient() else y.detach()


def _can_stand_by(x: Any) -> bool:
    """On a GPU, learning what the others need would make the host wait."""
    return isinstance(x, Tensor) and x.is_cpu and x.is_floating_point() and not x.is_inference()

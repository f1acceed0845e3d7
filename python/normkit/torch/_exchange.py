"""What the ranks of a synchronised BatchNorm send each other.

The engine and PyTorch's operators send the same messages, so each rank may take either route.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch.autograd import Function

# A table of the GPU engine's: the bytes that start with it, its values, and if they are float64.
Table = tuple[Tensor, int, bool]


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def resident(table: Table) -> Tensor:
    """A flat view of the table."""
    memory, values, is_double = table
    dtype = torch.float64 if is_double else torch.float32
    return memory[: values * dtype.itemsize].view(dtype)


class Exchange:
    """The collectives of one call: a gather forward, and a sum backward."""

    def __init__(self, group: Any, needs_gradient: bool) -> None:
        self.group, self.ranks = group, distributed.get_world_size(group)
        self._needs_gradient = needs_gradient
        # What ends a message of the GPU engine's, as in `gather`.
        self.engine_flags = (float(needs_gradient), 1.0)
        self._messages: Tensor | None = None

    def gather(self, moments: Tensor, by_engine: bool = False) -> Tensor:
        """Every rank's moments. A backward pass that retraces the call gets them again unsent."""
        if self._messages is None:
            flags = (moments.new_full((1,), flag) for flag in (self._needs_gradient, by_engine))
            message = torch.cat([moments.flatten(), *flags])
            messages = message.new_empty(self.ranks * message.numel())
            _all_gather(messages, message, self.group)
            self._messages = messages.view(self.ranks, -1)
        return self._messages[:, :-2]

    def any_needs_gradient(self) -> bool:
        """Reads a value on the host."""
        return self._messages is not None and bool(self._messages[:, -2].any())

    def require_one_route(self) -> None:
        """The routes' second derivatives make different collectives. A GPU cannot wait to check."""
        messages = self._messages
        if messages is not None and messages.is_cpu and messages[:, -1].unique().numel() > 1:
            raise RuntimeError(
                "create_graph: expected SyncBatchNorm to have run alike on all ranks, found a"
                " dispatch mode or a tensor subclass on only some"
            )

    def gather_array(self, moments: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.gather(torch.from_numpy(moments), by_engine=True).numpy()

    def sum_array(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        distributed.all_reduce(torch.from_numpy(values), group=self.group)
        return values[None]

    def gather_resident(self, part: Table, gathered: Table) -> None:
        """The GPU engine writes and reads whole messages, so nothing runs but the collective."""
        messages = resident(gathered)
        if self._messages is None:
            _all_gather(messages, resident(part), self.group)
            self._messages = messages.view(self.ranks, -1)
        else:
            messages.copy_(self._messages.flatten())

    def sum_resident(self, table: Table) -> None:
        distributed.all_reduce(resident(table), group=self.group)

    def merge(self, count: Tensor, high: Tensor, low: Tensor, variance: Tensor) -> list[Tensor]:
        """The same four over all ranks, in float64. The mean is `high + low`."""
        shape = high.shape
        count, high, low, variance = (part.double() for part in (count, high, low, variance))
        mean = high + low
        ours = torch.stack([count.expand(shape), mean, high - mean + low, count * variance], -1)
        counts, means, lows, squares = self.gather(ours).reshape(self.ranks, *ours.shape).unbind(-1)
        count = counts.sum(0)
        shares = counts / count.clamp(min=1)
        high = (shares * means).sum(0)
        gaps = torch.where(counts > 0, means - high + lows, 0.0)
        low = (shares * gaps).sum(0)
        squares = squares + counts * (gaps - low).square()
        return [count, high, low, squares.sum(0) / count.clamp(min=1)]


def _all_gather(gathered: Tensor, part: Tensor, group: Any) -> None:
    # Later releases warn of the first name that this had.
    gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
    gather(gathered, part, group)


class _AllSum(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllSum.apply(gradient, ctx.group), None


class WhitenAcross(Function):
    """`centred * scale`, with the gradient that flows through all ranks' statistics.

    The scale is an output too, so that the backward pass can itself be differentiated. The call's
    other inputs come last: a rank that wants only their gradients must still send its sums.
    """

    @staticmethod
    def forward(
        ctx: Any, centred: Tensor, scale: Tensor, count: Tensor, exchange: Exchange, *others: Any
    ) -> tuple[Tensor, Tensor]:
        whitened, scale = centred * scale, scale.clone()
        ctx.exchange, ctx.constants = exchange, 3 + len(others)
        ctx.save_for_backward(whitened, scale, count)
        return whitened, scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, dscale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            ctx.exchange.require_one_route()
        whitened, scale, count = ctx.saved_tensors
        axes = [0, *range(2, whitened.dim())]
        plain = gradient.sum(axes, keepdim=True)
        weighted = (gradient * whitened).sum(axes, keepdim=True) + dscale * scale
        sums = _AllSum.apply(torch.stack([plain, weighted]).double(), ctx.exchange.group)
        dx = None
        if ctx.needs_input_grad[0]:
            plain, weighted = (sums / count.clamp(min=1)).to(whitened.dtype)
            dx = (gradient - plain).addcmul(whitened, weighted, value=-1) * scale
        return dx, *[None] * ctx.constants

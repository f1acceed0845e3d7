"""Paddle's DataNorm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normkit._call import DEFAULT_DECAY, SUMMARY, slot_size
from normkit._native import spec_of
from normkit.torch import functional
from normkit.torch._activation import Activation
from normkit.torch._affine import Affine
from normkit.torch._fused import FusedNorm
from normkit.torch._fx import is_traced_child, record
from normkit.torch._memory.recording import note_layer
from normkit.torch._private import activation_of, affine_of, buffers_of


class _Summarized(Affine):
    """A float64 summary that stays so, since the decay is lost in any narrower type."""

    batch_size: Tensor
    batch_sum: Tensor
    batch_square_sum: Tensor

    def __init__(self, columns: int, affine: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__(columns, affine, device, dtype)
        for name in SUMMARY:
            self.register_buffer(name, torch.empty(columns, device=device, dtype=torch.float64))
        self.reset_parameters()

    @property
    def means(self) -> Tensor:
        """What the next call subtracts from each column."""
        return self.batch_sum / self.batch_size

    @property
    def scales(self) -> Tensor:
        """What it then multiplies by."""
        return torch.sqrt(self.batch_size / self.batch_square_sum)

    def reset_running_stats(self) -> None:
        nn.init.constant_(self.batch_size, 1e4)
        nn.init.zeros_(self.batch_sum)
        nn.init.constant_(self.batch_square_sum, 1e4)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        summary = [getattr(self, name) for name in SUMMARY]

        def keeping_type(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            if changed.dtype != tensor.dtype and any(tensor is part for part in summary):
                return tensor.to(changed.device)
            return changed

        return super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # With `assign=True`, the checkpoint's tensors become the buffers.
        for key in (prefix + name for name in SUMMARY):
            if isinstance(state_dict.get(key), Tensor):
                state_dict[key] = state_dict[key].double()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class DataNorm(FusedNorm, _Summarized):
    """Normalises each column by a summary of earlier batches: `y = (x - mean) * scale`.

    A call in training mode then sets `summary = decay * summary + increment`.

    - `slot_dim`: columns form blocks of this size. In each row, a block whose first value is below
      1e-7 in magnitude is dead: it enters no sum, and its output and gradient are 0.
    - `per_step`: a batch counts as one, instead of as its rows.
    - `sync_stats`: increments are summed over the default process group first, if there is one.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-4,
        slot_dim: int | None = None,
        decay: float = DEFAULT_DECAY,
        affine: bool = False,
        per_step: bool = False,
        sync_stats: bool = False,
        *,
        activation: Activation = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, affine, device, dtype, activation=activation)
        self.slot_dim = slot_size(slot_dim)
        summary = dict.fromkeys(SUMMARY, ((num_features,), torch.float64))
        spec = spec_of("data", eps, None, self.slot_dim, True, decay)
        spec.check(x=((1, num_features), torch.float32), **summary)
        self.num_features, self.eps, self.decay = num_features, eps, decay
        self.per_step, self.sync_stats = per_step, sync_stats

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        if is_traced_child(self, input):
            return record("DataNorm", self, input, residual=residual)
        y = functional.data_norm(
            input,
            *buffers_of(self, *SUMMARY),
            *affine_of(self),
            self.training,
            self.decay,
            self.eps,
            slot_dim=self.slot_dim,
            per_step=self.per_step,
            sync_stats=self.sync_stats,
            activation=activation_of(self),
            residual=residual,
        )
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, slot_dim={self.slot_dim}, decay={self.decay},"
            f" affine={self.affine}, per_step={self.per_step}, sync_stats={self.sync_stats}"
            + super().extra_repr()
        )

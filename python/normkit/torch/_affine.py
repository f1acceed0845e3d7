"""The optional weight and bias of the layers that have no namesake in `torch.nn`."""

from typing import Any

import torch
from torch import nn

from normkit._call import bad_value


class Affine(nn.Module):
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    normkit_save_memory = False

    def __init__(self, channels: int, affine: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        if channels < 0:
            raise bad_value("the number of channels", "at least 0", channels)
        self.affine = affine
        for name in ("weight", "bias"):
            values = torch.empty(channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if affine else None)

    def reset_running_stats(self) -> None:
        """Forgets all batches."""

    def reset_parameters(self) -> None:
        """Makes the layer as new."""
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

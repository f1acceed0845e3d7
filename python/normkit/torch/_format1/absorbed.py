"""Whether format 1 had folded a 1-D BatchNorm into a layer that has a bias of its own.

The keys are the same either way. It did if the two were only ever called one straight after the
other, and the folding could be undone. Where either is in doubt, the state dict is refused.
"""

from typing import Any

from torch import Tensor, nn

from normkit.torch._convert import folded
from normkit.torch._format1.uses import Uses

_FURTHEST_OFFSET = 16
"""In guessed deviations of a channel. Folding could not be undone past 128 of its true ones."""


def was_absorbed(
    uses: Uses,
    layer: Any,
    norm: nn.Module,
    path: str,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor,
) -> bool:
    is_1d = issubclass(vars(norm)[folded.FORMER_CLASS], nn.BatchNorm1d | nn.SyncBatchNorm)
    if not (is_1d and layer.bias is not None and layer.weight.dtype.itemsize >= 4 and scale.all()):
        return False
    pairs = uses.pairs[layer, norm] + uses.doubtful[layer, norm]
    if uses.owners[id(layer.weight)] > 1 or not 0 < pairs == uses.calls[layer] == uses.calls[norm]:
        return False
    is_sure = not uses.doubtful[layer, norm] and uses.exposed.isdisjoint((layer, norm))
    if not (is_sure and _could_be_undone(layer, weight, scale, offset)):
        raise RuntimeError(
            f"this state dict of normkit 0.1.0 does not show whether {path}scale is in the weights"
            " of the layer before: load the weights from before `fold`, or a pickle of the model"
        )
    return True


def _could_be_undone(layer: Any, weight: Tensor, scale: Tensor, offset: Tensor) -> bool:
    """The variances are lost, but a channel whose weights are small has a small one."""
    sizes = weight.transpose(0, int(getattr(layer, "transposed", False))).flatten(1).norm(dim=1)
    shares = (sizes / sizes.median()).clamp(max=1) if sizes.shape == scale.shape else 1
    deviations = (1 / scale).abs().median() * shares
    return bool(((offset / scale).abs() < _FURTHEST_OFFSET * deviations).all())

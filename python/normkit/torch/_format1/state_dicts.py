"""Loading a folded state dict of format 1 into a folded model."""

from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._convert import classes, folded
from normkit.torch._convert.reporting.forecast import Forecast
from normkit.torch._format1.absorbed import was_absorbed
from normkit.torch._format1.uses import Uses


def _upgrade_folded(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Format 1 kept a scale and an offset, or only the changed weights of the layer before."""
    if folded.MARK not in vars(model):
        return
    paths = {id(module): prefix + name + "." * bool(name) for name, module in model.named_modules()}
    # It left hand-written BatchNorms alone.
    found = [m for m in model.modules() if isinstance(m, folded.CLASSES) and m.ranks == folded.ANY]
    own = {
        paths[id(norm)] + name for norm in found for name in norm.state_dict() if "." not in name
    }
    if (
        not found
        or not own.isdisjoint(state)
        or (model.state_dict(prefix=prefix).keys() - own) - state.keys()
    ):
        return
    forecast, uses = Forecast(model), Uses(model)
    for norm in found:
        path = paths[id(norm)]
        inner = path + "norm." * bool(norm.following)
        scale, offset = (state.pop(inner + name, None) for name in ("scale", "offset"))
        layer = next(
            iter([*uses.layers_before(norm), *forecast.layers_before.get(id(norm), ())]), None
        )
        before = paths.get(id(layer), "")
        added = (
            state.pop(before + "bias", None) if layer is not None and layer.bias is None else None
        )
        if scale is None:
            if layer is None:
                continue
            scale = torch.ones_like(norm.running_var)
            offset = torch.zeros_like(scale) if added is None else added
        elif layer is not None and (
            added is not None
            or was_absorbed(uses, layer, norm, path, state[before + "weight"], scale, offset)
        ):
            weight = state[before + "weight"]
            state[before + "weight"] = folded.scaled_weight(layer, weight, 1 / scale)
            if added is None:
                state[before + "bias"] = ((state[before + "bias"] - offset) / scale).to(
                    weight.dtype
                )
        state.update(
            {path + name: value for name, value in _as_batch_norm(norm, scale, offset).items()}
        )


def _as_batch_norm(norm: Any, scale: Tensor, offset: Tensor) -> dict[str, Tensor]:
    tensors = {
        name: torch.zeros_like(value)
        for name, value in norm.state_dict().items()
        if "." not in name
    }
    if "weight" in tensors and "bias" in tensors:
        return tensors | {
            "weight": scale,
            "bias": offset,
            "running_var": torch.ones_like(scale) - norm.eps,
        }
    unit = {"weight": scale.sign()} if "weight" in tensors else {}
    return tensors | unit | {"running_mean": -offset / scale, "running_var": scale**-2 - norm.eps}


classes.BEFORE_LOADING.append(_upgrade_folded)

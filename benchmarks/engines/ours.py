"""normkit's Python interfaces."""

from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np
import torch

import normkit.numpy
import normkit.torch

from ..cases import DATA_DECAY, DATA_EPS, EPS, LEAK
from ..formulas import namesake
from ..inputs import Inputs, stored
from .arrays import Arrays, array_runner, arrays_like_x, to_array
from .base import Runner
from .pytorch import torch_runner


def _extended(library: ModuleType, data: Inputs) -> partial:
    """The fused form of what `formulas` writes by hand."""
    case = data.case
    options = {name: getattr(data, name) for name in ["weight", "bias", "scale", "shift", "gate"]}
    options |= {"activation": case.activation, "eps": case.eps}
    if case.over_channels:
        options["axis"] = 1
    given = {name: value for name, value in options.items() if value is not None}
    if case.added:
        function = getattr(library, f"add_{case.norm}_norm")
        return partial(function, data.x, data.branch, (case.channels,), **given)
    return partial(getattr(library, f"{case.norm}_norm"), data.x, (case.channels,), **given)


def from_torch(data: Inputs) -> Runner:
    case = data.case
    if case.is_extended:
        return torch_runner(_extended(normkit.torch.functional, data), data)
    if case.norm == "data":
        layer = normkit.torch.DataNorm(case.channels, DATA_EPS, case.slot_dim or None, DATA_DECAY)
        layer.batch_size, layer.batch_sum, layer.batch_square_sum = data.summary
    elif case.norm == "sparse":
        layer = normkit.torch.SparseBatchNorm(case.channels, EPS, leakiness=LEAK)
        layer.running_mean, layer.running_var = data.mean, data.variance
        layer.weight, layer.bias = (
            torch.nn.Parameter(vector, case.training) for vector in (data.weight, data.bias)
        )
        data = replace(data, weight=layer.weight, bias=layer.bias)
    else:
        extras = {"activation": case.activation, "residual": data.residual, "mask": data.mask}
        extras["offsets"] = torch.tensor(data.offsets) if case.packed else None
        given = {name: value for name, value in extras.items() if value is not None}
        return torch_runner(
            partial(namesake(normkit.torch.functional, data, data.x), **given), data
        )
    return torch_runner(partial(layer.train(case.training), data.x), data)


def from_numpy(data: Inputs) -> Runner | None:
    if data.case.is_extended:
        return None
    case, arrays = data.case, arrays_like_x(data)
    x = arrays["x"]
    vectors = {
        name: to_array(tensor)
        for name in ["weight", "bias", "mean", "variance"]
        if (tensor := getattr(data, name)) is not None
    }
    options = {"activation": case.activation, "residual": arrays.get("residual")}
    if case.layout == "last":
        options["channel_axis"] = -1
    if case.masked:
        options["mask"] = stored(case, data.mask).numpy()
    if case.packed:
        options["offsets"] = np.array(data.offsets)

    if case.norm == "data":
        options |= {"training": case.training, "slot_dim": case.slot_dim or None}
        forward = partial(normkit.numpy.data_norm, x, *data.summary.numpy(), **options)
    elif case.norm == "folded":
        pair = normkit.numpy.fold(*map(vectors.get, ["mean", "variance", "weight", "bias"]), EPS)
        forward = partial(normkit.numpy.folded_batch_norm, x, *pair, **options)
    else:
        forward = partial(namesake(normkit.numpy, replace(data, **vectors), x), **options)
    if not case.training:
        return array_runner(case, lambda: {"y": forward()})
    saved = normkit.numpy.Saved()

    def step() -> Arrays:
        return {"y": forward(saved=saved), **normkit.numpy.backward(saved, arrays["dy"])._asdict()}

    return array_runner(case, step)

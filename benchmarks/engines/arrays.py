"""To and from the engines that work on NumPy arrays, whose axes are in the order of memory."""

from collections.abc import Callable

import numpy as np
import torch
from ml_dtypes import bfloat16

from ..cases import Case
from ..inputs import Inputs, logical, stored, stored_shape
from .base import Results, Runner, python_runner

Arrays = dict[str, np.ndarray]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(bfloat16)
    return tensor.detach().numpy()


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def arrays_like_x(data: Inputs) -> Arrays:
    """Those of `x`, `dy` and `residual` that the case has."""
    return {
        name: to_array(stored(data.case, tensor))
        for name in ["x", "dy", "residual"]
        if (tensor := getattr(data, name)) is not None
    }


def array_runner(case: Case, call: Callable[[], Arrays]) -> Runner:
    def tensor(name: str, array: np.ndarray) -> torch.Tensor:
        if name in ("dweight", "dbias"):
            return _to_tensor(array).flatten()
        return logical(case, _to_tensor(array).reshape(stored_shape(case)))

    def results(found: Arrays) -> Results:
        return {name: tensor(name, array) for name, array in found.items() if array is not None}

    return python_runner(call, results)

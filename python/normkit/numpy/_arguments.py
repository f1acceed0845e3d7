"""What callers pass, as what the engine takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from normkit._call import PRELU, Fused, bad_type, bad_value, named_activation

Array = NDArray[Any]
Activation = str | tuple[Any, ...] | None

_SETTING_COUNTS = {"leaky_relu": 1, "clamped_relu": 1, "elu": 1, "hardsigmoid": 2, "prelu": 1}


def resolve(activation: Activation) -> tuple[Fused | None, Any]:
    """The activation, and PReLU's slopes."""
    if activation is None:
        return None, None
    if isinstance(activation, str):
        return named_activation(activation), None
    parts: Any = activation if isinstance(activation, tuple | list) and activation else [None]
    name, *settings = parts
    if not isinstance(name, str) or _SETTING_COUNTS.get(name) != len(settings):
        expected = f"a name, or a tuple of one of {', '.join(_SETTING_COUNTS)} and its settings"
        raise bad_value("activation", expected, repr(activation))
    if name == "prelu":
        return PRELU, settings[0]
    return (name, float(settings[0]), float(settings[-1])), None


def as_array(name: str, values: Any) -> Any:
    """Sequences become arrays; of float64, unless they are the mask or the offsets."""
    if values is None or type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray):
        raise bad_type(name, "a plain array, with any mask passed as `mask`", "a masked array")
    if hasattr(values, "dtype") or name in ("mask", "offsets"):
        return np.asarray(values)
    return np.asarray(values, np.float64)


def dense_copy(name: str, values: Any) -> Any:
    """A dense copy, in this machine's byte order."""
    array = as_array(name, values)
    return None if array is None else array.astype(array.dtype.newbyteorder("="), order="C")

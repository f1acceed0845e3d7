"""The names and the errors that the NumPy and PyTorch interfaces share."""

from typing import Literal

Kind = Literal["batch", "sparse", "folded", "data", "group", "instance", "layer", "rms"]

# An activation: its family, and up to two settings.
Fused = tuple[str, float, float]

DEFAULT_DECAY = 0.9999999
SUMMARY = ("batch_size", "batch_sum", "batch_square_sum")
PRELU: Fused = ("prelu", 0.0, 0.0)

ACTIVATIONS: dict[str, Fused | None] = {
    "none": None,
    "identity": None,
    "relu": ("relu", 0.0, 0.0),
    "leaky_relu": ("leaky_relu", 0.01, 0.0),
    "relu6": ("clamped_relu", 6.0, 0.0),
    "elu": ("elu", 1.0, 0.0),
    "sigmoid": ("sigmoid", 0.0, 0.0),
    "tanh": ("tanh", 0.0, 0.0),
    "hardsigmoid": ("hardsigmoid", 1 / 6, 0.5),
    "hardswish": ("hardswish", 0.0, 0.0),
    "silu": ("silu", 0.0, 0.0),
    "swish": ("silu", 0.0, 0.0),
    "gelu": ("gelu", 0.0, 0.0),
    "gelu_tanh": ("gelu_tanh", 0.0, 0.0),
}


def bad_value(argument: str, expected: object, found: object) -> ValueError:
    return ValueError(f"{argument}: expected {expected}, found {found}")


def bad_type(argument: str, expected: object, found: object) -> TypeError:
    return TypeError(f"{argument}: expected {expected}, found {found}")


def named_activation(name: str) -> Fused | None:
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    letters = name.strip().lower().replace("_", "").replace("-", "")
    for known, fused in ACTIVATIONS.items():
        if known.replace("_", "") == letters:
            return fused
    raise bad_value("activation", f"one of {', '.join(ACTIVATIONS)}", repr(name))


def leaky_activation(leakiness: float) -> Fused | None:
    """SparseConvNet's activation, from ReLU at 0 to none at 1."""
    if not 0 <= leakiness <= 1:
        raise bad_value("leakiness", "0 to 1", leakiness)
    if leakiness == 1:
        return None
    return ("leaky_relu", leakiness, 0.0) if leakiness else ACTIVATIONS["relu"]


def slot_size(slot_dim: int | None) -> int | None:
    """Paddle writes "no slots" as -1."""
    return None if slot_dim == -1 else slot_dim

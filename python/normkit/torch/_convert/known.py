"""The layers and functions of PyTorch whose meaning is known, until somebody patches them."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normkit._call import ACTIVATIONS
from normkit._native import Places
from normkit.torch._activation import Resolved
from normkit.torch._private import INNER_CALL
from normkit.torch._scope import UNKNOWN

Role = Literal["norm", "activation", "identity", "dropout", "linear", "pool", "add", "cat"]

# Where an attribute is, and PyTorch's own value for it.
_Place = tuple[Any, str, Any]


class Known(NamedTuple):
    role: Role
    places: Places
    """Everything that a call goes through."""
    name: str = ""
    parameters: tuple[str, ...] = ()
    """Those of an activation function, after its input."""


def _place(owner: Any, name: str) -> _Place:
    found = getattr(owner, name)
    if isinstance(found, FunctionType):
        is_own = found.__globals__.get("__name__", "").startswith("torch.")
    else:
        is_own = type(found) in (type(len), type(Tensor.add))
    return owner, name, found if is_own else None


def _places(places: list[_Place]) -> Places:
    return Places(places, UNKNOWN)


def _functions(name: str) -> list[_Place]:
    spellings = [(F, name), (torch, name), (torch, f"{name}_")]
    return [_place(owner, spelt) for owner, spelt in spellings if hasattr(owner, spelt)]


def _layer(kind: type, role: Role, function: str = "") -> Known:
    names = ("__call__", INNER_CALL, "forward", "_conv_forward")
    methods = [name for name in names if hasattr(kind, name)]
    places = [*(_place(kind, name) for name in methods), *_functions(function)]
    return Known(role, _places(places), function)


_RANKS = ("1d", "2d", "3d")
_LAYER_NAMES: dict[Role, dict[str, str]] = {
    "norm": {
        **{f"BatchNorm{rank}": "batch_norm" for rank in _RANKS},
        **{f"InstanceNorm{rank}": "instance_norm" for rank in _RANKS},
        **{"SyncBatchNorm": "batch_norm", "GroupNorm": "group_norm"},
        **{"LayerNorm": "layer_norm", "RMSNorm": "rms_norm"},
    },
    "activation": {
        **{"LeakyReLU": "leaky_relu", "ReLU6": "hardtanh"},
        **{name: name.lower() for name in ("ReLU", "Hardtanh", "PReLU", "ELU", "Sigmoid", "Tanh")},
        **{name: name.lower() for name in ("Hardsigmoid", "Hardswish", "SiLU", "GELU")},
    },
    "identity": {"Identity": ""},
    "dropout": {f"Dropout{rank}": f"dropout{rank}" for rank in ("", *_RANKS)},
    "linear": {
        "Linear": "linear",
        **{f"Conv{rank}": f"conv{rank}" for rank in _RANKS},
        **{f"ConvTranspose{rank}": f"conv_transpose{rank}" for rank in _RANKS},
    },
    "pool": {
        f"{how}Pool{rank}": f"{how.lower()}_pool{rank}" for how in ("Avg", "Max") for rank in _RANKS
    },
}

LAYERS: dict[type, Known] = {
    getattr(nn, name): _layer(getattr(nn, name), role, function)
    for role, names in _LAYER_NAMES.items()
    for name, function in names.items()
}

NORM_FUNCTIONS = frozenset(_LAYER_NAMES["norm"].values())
NORM_LAYERS = tuple(kind for kind, known in LAYERS.items() if known.role == "norm")

_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(("relu", "relu6", "silu", "hardswish", "hardsigmoid"), ("inplace",)),
    "leaky_relu": ("negative_slope", "inplace"),
    "leaky_relu_": ("negative_slope",),
    "elu": ("alpha", "inplace"),
    "gelu": ("approximate",),
    **dict.fromkeys(("relu_", "sigmoid", "tanh"), ()),
}


def _own_functions() -> dict[int, Known]:
    found = {}
    for owner in (F, torch):
        for name in (*NORM_FUNCTIONS, "dropout") if owner is F else ("add",):
            role: Role = "add" if name == "add" else "dropout" if name == "dropout" else "norm"
            found[id(_place(owner, name)[2])] = Known(role, _places(_functions(name)[1:]), name)
        for name, parameters in _ACTIVATION_PARAMETERS.items():
            if hasattr(owner, name):
                given = parameters if owner is F or name == "leaky_relu_" else ()
                known = Known("activation", _places(_functions(name)[1:]), name, given)
                found[id(_place(owner, name)[2])] = known
    found[id(_place(torch, "cat")[2])] = Known("cat", _places([]), "cat")
    found.pop(id(None), None)
    return found


FUNCTIONS = _own_functions()
"""By `id`, since what a model calls need not be hashable."""
FUNCTION_NAMES = frozenset(known.name for known in FUNCTIONS.values())

OPERATORS = _places([_place(Tensor, name) for name in ("__add__", "__iadd__", "__mul__")])
CASTS = ("float", "to", "type", "type_as")
VIEWS = ("flatten", "permute", "transpose")
METHODS: dict[str, Known] = {
    name: Known(role, _places([_place(Tensor, name)]), name)  # type: ignore[arg-type]
    for role, names in {
        "activation": ("relu", "relu_", "sigmoid", "tanh"),
        "add": ("add", "add_"),
        "identity": (*CASTS, *VIEWS, "contiguous"),
    }.items()
    for name in names
}


def read_activation(known: Known, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resolved | None:
    """The activation that a function computes with these arguments after its input."""
    parameters = known.parameters
    if len(args) > len(parameters) or any(key not in parameters[len(args) :] for key in kwargs):
        return None
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    approximation = given.get("approximate", "none")
    if approximation not in ("none", "tanh"):
        return None
    fused = ACTIVATIONS["gelu_tanh" if approximation == "tanh" else known.name.rstrip("_")]
    assert fused is not None
    setting = given.get("negative_slope", given.get("alpha", fused[1]))
    return Resolved((fused[0], setting, fused[2])) if isinstance(setting, int | float) else None


def by_method(name: str) -> Callable[..., Any]:
    def call(value: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(value, name)(*args, **kwargs)

    call.__name__ = name
    return call


# PyTorch's own code that calls a model's layers and does little else.
_FOLLOWED = (
    *("torch.nn.modules.container", "torch.nn.modules.transformer"),
    *("torch.amp.autocast_mode", "torch.utils._contextlib"),
)
_LIBRARIES = ("torch", "normkit", "logging", "warnings", "copy", "typing", "functools", "einops")


def may_rewrite(function: FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return module in _FOLLOWED or module.partition(".")[0] not in _LIBRARIES

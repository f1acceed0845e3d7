"""The norms of a converted model, in the forms that the native `Reader` runs.

Each call computes what PyTorch's own code would, fused with what follows it, or else changes
nothing and returns `None`.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from normkit._native import Reader
from normkit.torch import _as_written  # noqa: F401, since the native module needs it
from normkit.torch._activation import Resolved
from normkit.torch._description import describe
from normkit.torch._dispatch import Attach, run_call

_PLAIN = (Tensor, nn.Parameter)
_MOST_AXES = 64
ANY_RANK = (2, _MOST_AXES)

LAYERS: dict[type, Reader] = {
    layer: Reader.of_layers(kind, ranks, layer is nn.SyncBatchNorm)
    for layer, kind, ranks in (
        (nn.BatchNorm1d, "batch", (2, 3)),
        (nn.BatchNorm2d, "batch", (4, 4)),
        (nn.BatchNorm3d, "batch", (5, 5)),
        (nn.SyncBatchNorm, "batch", ANY_RANK),
        (nn.InstanceNorm1d, "instance", (3, 3)),
        (nn.InstanceNorm2d, "instance", (4, 4)),
        (nn.InstanceNorm3d, "instance", (5, 5)),
        (nn.GroupNorm, "group", ANY_RANK),
        (nn.LayerNorm, "layer", (1, _MOST_AXES)),
        (nn.RMSNorm, "rms", (1, _MOST_AXES)),
    )
}


def _batch_norm(
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return "batch", weight, bias, eps, None, training, momentum, running_mean, running_var


def _instance_norm(
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> tuple[Any, ...]:
    return "instance", weight, bias, eps, None, use_input_stats, momentum, running_mean, running_var


def _group_norm(
    num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return "group", weight, bias, eps, num_groups


def _layer_norm(
    normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return "layer", weight, bias, eps, tuple(normalized_shape)


def _rms_norm(normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Any, ...]:
    return "rms", weight, None, eps, tuple(normalized_shape)


run_function = Reader.of_functions(
    {
        F.batch_norm: _batch_norm,
        F.instance_norm: _instance_norm,
        F.group_norm: _group_norm,
        F.layer_norm: _layer_norm,
        F.rms_norm: _rms_norm,
    }
)
run_described = Reader.of_tuples()


def run_frozen(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    eps: float,
    activation: Resolved | None = None,
    residual: Any = None,
    *,
    overwrite: bool = False,
) -> Any:
    """A hand-written BatchNorm with fixed statistics. The output has the type of x."""
    norm = ("batch", weight, bias, eps, None, False, 0.0, mean, variance, False)
    return run_described(norm, x, activation, residual, overwrite=overwrite)


def run_generally(
    settings: tuple[Any, ...], inputs: tuple[Any, ...], state: dict[str, Any], attach: Attach
) -> Any:
    """A call that the engine may take once it has been prepared, or that a checkpoint must log."""
    if not all(part is None or type(part) in _PLAIN for part in (*inputs, *state.values())):
        return None
    try:
        return run_call(describe(settings, inputs, state), attach)
    except (TypeError, ValueError):
        return None

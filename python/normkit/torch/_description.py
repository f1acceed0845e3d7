"""A call as plain data, for the routes that PyTorch must be able to trace."""

from typing import Any, NamedTuple

from torch import Tensor

from normkit._call import SUMMARY, Fused, Kind, bad_type
from normkit._native import Spec

DIFFERENTIABLE, INPUTS = 9, 11
"""How many of a call's first fields have gradients, and how many the engine takes by position."""

STATE = ("running_mean", "running_var", "num_batches_tracked")


class Settings(NamedTuple):
    """A `Spec`'s arguments. A plain tuple of the first of them is ten times quicker to make."""

    kind: Kind
    eps: Any
    activation: Fused | None
    size: Any = None
    """The number of groups, the normalised shape or the slot size."""
    training: bool = True
    momentum: Any = None
    """DataNorm's decay too. `None` averages over the batches that the counter counts."""
    axis: int | None = None
    weight_offset: float = 0.0
    eps_is_floor: bool = False
    per_step: bool = False


_SIZES = {"group": "num_groups", "data": "slot_dim"}


def new_spec(*settings: Any) -> Spec:
    """The engine's form of `Settings`. The native `spec_of` caches it."""
    keywords = dict(zip(Settings._fields, settings, strict=False))
    for name, value in keywords.items():
        if isinstance(value, Tensor):
            raise bad_type(name, "a number", "a tensor")
    kind = keywords.pop("kind")
    keywords[_SIZES.get(kind, "normalized_shape")] = keywords.pop("size", None)
    return Spec(kind, **keywords)


class Call(NamedTuple):
    x: Any
    weight: Any = None
    bias: Any = None
    residual: Any = None
    slopes: Any = None
    scale: Any = None
    shift: Any = None
    branch: Any = None
    gate: Any = None
    mask: Any = None
    offsets: Any = None
    settings: Any = None
    running_mean: Any = None
    running_var: Any = None
    num_batches_tracked: Any = None
    summary: Any = None
    increment: Any = None
    """A `[3, channels]` tensor that takes DataNorm's increment, in place of the summary."""
    out: Any = None
    exchange: Any = None
    """The way to the other ranks, where BatchNorm takes its statistics over theirs too."""

    def having(self, **settings: Any) -> "Call":
        return self._replace(settings=self.settings._replace(**settings))

    def untracked(self) -> "Call":
        return self._replace(running_mean=None, running_var=None, num_batches_tracked=None)

    def named_operands(self) -> dict[str, Any]:
        """The tensors that the engine takes by name."""
        return {
            "running_mean": self.running_mean,
            "running_var": self.running_var,
            "num_batches_tracked": self.num_batches_tracked,
            **dict(zip(SUMMARY, self.summary or (), strict=False)),
            "increment": self.increment,
            "out": self.out,
        }

    def normalized_axes(self) -> tuple[int, ...]:
        """Those of a layer or RMS norm, counted from the end."""
        axis = self.settings.axis
        if axis is None:
            return tuple(range(-len(self.settings.size), 0))
        return (axis if axis < 0 else axis - self.x.dim(),)


def describe(settings: tuple[Any, ...], inputs: tuple[Any, ...], state: dict[str, Any]) -> Call:
    """The call, with its settings in the one form that the engine's cache and a compiler take."""
    given = Settings(*settings)
    size = given.size
    if given.kind in ("layer", "rms"):
        size = tuple(size) if isinstance(size, (tuple, list)) else (size,)
    numbers: dict[str, Any] = {
        name: float(value)
        for name, value in (("eps", given.eps), ("momentum", given.momentum))
        if isinstance(value, Tensor)
    }
    return Call(*inputs, settings=given._replace(size=size, **numbers), **state)  # type: ignore[misc]

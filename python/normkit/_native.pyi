from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, final

from torch import Tensor

from normkit._call import Fused, Kind

VERSION: str
HAS_CUDA: bool
INPUTS: tuple[str, ...]
"""The order of operands given by position, and of gradients (the first nine have one):
x, weight, bias, residual, slopes, scale, shift, branch, gate, mask, offsets.

Any operand may be given by name, and `None` means absent. The others, by name only, are
running_mean, running_var, num_batches_tracked, batch_size, batch_sum, batch_square_sum,
increment and out."""

@final
class Spec:
    """What a call computes. It is checked when made, immutable, hashable and can be pickled.

    Each argument reads back as an attribute. One that the kind has no use for is an error.
    """

    kind: Kind
    eps: float | None
    activation: Fused | None
    training: bool
    momentum: float | None
    num_groups: int | None
    normalized_shape: tuple[int, ...] | None
    axis: int | None
    channel_axis: int
    slot_dim: int | None
    weight_offset: float
    eps_is_floor: bool

    def __new__(
        cls,
        kind: Kind,  # batch, sparse, folded, data, group, instance, layer, rms
        *,
        eps: float | None = None,  # None is the kind's default; for rms it goes by the type
        activation: Fused | None = None,
        training: bool = True,  # False: normalise by the running statistics, update nothing
        momentum: float | None = None,  # None averages by the counter. DataNorm: its decay
        num_groups: int | None = None,
        normalized_shape: int | Sequence[int] | None = None,  # reads back as a tuple
        axis: int | None = None,  # layer and rms: normalized_shape is then that axis's size
        channel_axis: int = 1,
        slot_dim: int | None = None,
        per_step: bool = False,
        weight_offset: float = 0.0,
        eps_is_floor: bool = False,  # rms
        noise: tuple[float, int] | None = None,
    ) -> Spec: ...
    def check(self, **operands: tuple[Sequence[int], Any] | None) -> None:
        """Raises what a forward pass would, for operands given as (sizes, dtype).

        Sizes are plain ints (pass hints for symbolic ones). A dtype is anything whose `str` ends in
        float16, bfloat16, float32, float64, bool, int32 or int64. Devices and values are not seen.
        """

@final
class Record:
    """It holds no tensor: later passes take the mask and the offsets again."""

    @property
    def spec(self) -> Spec: ...
    @property
    def needs_residual(self) -> bool: ...
    @property
    def had_residual(self) -> bool: ...
    @property
    def exchange(self) -> Any: ...
    def kept_bias(self) -> list[float] | None:
        """Its own copy. The bias that later passes get only shapes dbias."""

    def resident_bias(self) -> tuple[int, int] | None: ...
    def resident_statistics(self) -> tuple[Any, int] | None: ...
    def statistics(self) -> tuple[list[float], list[float]]: ...

def torch_forward(spec: Spec, grad_enabled: bool, /, *inputs: Any, **operands: Any) -> Any:
    """Returns y; or (y, record) if autograd needs a record; or None to decline.

    With a branch it returns (y, record or None, total). It declines subclasses, other devices,
    state that requires grad, a residual or branch of another type than x, and a scale, shift or
    gate that the engine cannot walk: expand that to x's shape and type, and call again. No pass
    asks PyTorch about modes, tracers or recomputation.

    Four keywords are no operands. `exchange` is the way to the other ranks. `save` overrides
    whether a record is made. `overwrite=True` says that nobody reads x again, so that y (or the
    total) may be x itself; it is ignored where a record is made or x's memory does not suit.
    `autocast=True` makes y float32 beside a half x on a GPU if autocast would; dy is then so too.
    """

def serves_cuda(ordinal: int) -> bool:
    """Whether the kernels can run on this device. If not, the first question or call warns."""

def torch_backward(
    record: Record,
    inputs: tuple[Any, ...],  # in INPUTS' order; may stop short. After an add, x is the total.
    dy: Any,  # The residual is needed if record.needs_residual, the branch for the gate's gradient.
    wanted: tuple[bool, ...],  # in that order; may stop short; the result has its length
    dtotal: Any = None,
    constant: bool = False,  # no other rank takes part
) -> tuple[Any, ...] | None: ...
def torch_repeat(record: Record, inputs: tuple[Any, ...]) -> Any:
    """y again, with the same bits, whoever observes; None if it cannot read the tensors.

    It needs the residual, if there was one. After an add, x is the total.
    """

def numpy_forward(
    spec: Spec, inputs: tuple[Any, ...], operands: dict[str, Any], /
) -> tuple[Any, Record | None, Any]: ...
def numpy_backward(
    record: Record,
    inputs: tuple[Any, ...],
    wanted: tuple[bool, ...],
    /,
    *,
    dy: Any,
    dtotal: Any,
    dx: Any,
) -> tuple[Any, ...]: ...
def absorb(summary: Sequence[Any], increment: Sequence[Any], decay: float) -> None: ...
def fold(layer: Sequence[Any], eps: float, pair: Sequence[Any]) -> None: ...
def fold_into_weights(
    pair: Sequence[Any], layer: Sequence[Any], layout: str, groups: int
) -> None: ...
def set_num_threads(threads: int) -> None: ...

# PyTorch's short routes. `python/src/torch` documents them.

def spec_of(*settings: Any) -> Spec: ...
def run_directly(
    settings: tuple[Any, ...], inputs: tuple[Any, ...], state: dict[str, Any]
) -> Any: ...
def is_intercepted() -> bool: ...
def is_watched() -> bool: ...
def may_repeat() -> bool: ...
def prepare(x: Any, kind: str) -> Any: ...
def misleads(x: Any) -> bool: ...
def is_plain(module: Any) -> bool: ...
def own_attributes(module: Any, names: tuple[str | None, ...], missing: Any) -> list[Any]: ...
def child(owner: Any, name: str) -> Any: ...

@final
class Reader:
    @staticmethod
    def of_layers(kind: str, ranks: tuple[int, int], is_synchronised: bool) -> Reader: ...
    @staticmethod
    def of_functions(functions: dict[Any, Any]) -> Reader: ...
    @staticmethod
    def of_tuples() -> Reader: ...
    @staticmethod
    def of_names(norm: tuple[Any, ...]) -> Reader: ...
    def __call__(
        self, norm: Any, x: Any, activation: Any = None, residual: Any = None, **more: Any
    ) -> Any:
        """`more` may hold `overwrite`, `scale`, `shift`, `branch` and `gate`."""

_T = TypeVar("_T")

@final
class IdCache(Generic[_T]):
    def __new__(cls, function: Callable[..., _T]) -> IdCache[_T]: ...
    def __call__(self, *arguments: Any) -> _T: ...

# What rewritten code calls. `python/src/routing` documents it.

@final
class Places:
    def __new__(cls, places: Sequence[tuple[Any, str, Any]], missing: Any) -> Places: ...
    def hold(self) -> bool: ...
    def are_trusted(self) -> bool: ...

@final
class Route:
    FUNCTIONS: Route
    METHODS: Route
    OBJECTS: Route
    @staticmethod
    def of_layers(role: str, places: Places, helper: Any) -> Route: ...
    @staticmethod
    def of_modules(is_norm: bool, is_folded: bool, is_converted: bool, original: Any) -> Route: ...

class Waiting:
    value: Any
    def run(self, activation: Any = None, step: Any = None) -> Any: ...
    def like(self) -> Tensor | None: ...

class Output(Waiting):
    def __new__(cls, value: Any) -> Output: ...

class Product(Waiting): ...
class Sum(Waiting): ...

class Viewed(Waiting):
    inner: Any
    name: str
    args: tuple[Any, ...]
    def view(self, tensor: Any) -> Any: ...

class Norm(Waiting):
    layer: Any
    has_absorbed: bool
    def __init__(self, layer: Any, value: Any) -> None: ...
    def absorb_scale(self, step: Any, scale: Tensor) -> None: ...

def doubt() -> None: ...
def is_unobserved() -> bool: ...
def agreed(fused: bool) -> bool: ...
def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any: ...
def call_plainly(callee: Any, /, *args: Any, **kwargs: Any) -> Any: ...
def method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any: ...
def force(value: Any) -> Any: ...
def share(value: Any) -> Any: ...
def stateless(value: Any) -> Any: ...
def before(value: Any, callee: Any) -> Any: ...
def add(left: Any, right: Any) -> Any: ...
def add_in_place(left: Any, right: Any) -> Any: ...
def add_to_norm(value: Any, other: Any, step: Any, is_left: bool) -> bool: ...
def multiply(left: Any, right: Any) -> Any: ...
def is_beside(tensor: Any, x: Tensor) -> bool: ...
def broadcasts(tensor: Any, x: Tensor) -> bool: ...
def is_idle_dropout(p: Any = 0.5, training: Any = True, inplace: Any = False) -> bool: ...
def as_layer(waiting: type, places: Places, following: Any, module: Any, value: Any) -> Any: ...

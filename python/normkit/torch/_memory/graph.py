"""Reading the autograd graph for saved tensors that can be made again, and dropping them.

A tensor is known by the node that made it. Only one that has never been changed in place takes
part, so that the node stands for its values. Each saved tensor gets hooks of its own, which leaves
alone those that a checkpoint or the user's hooks have taken.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit.torch._memory.recipes import Dropped, Kept, Recipe, Source, is_dense
from normkit.torch._private import base_of, keeps_graph, saved_by, saved_tensors, version_of

_SWEPT, _FACTS = "normkit_swept", "normkit_facts"


class Facts:
    """What is known of a node's first output. The node holds this, which holds no values."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        # This shares the tensor's version, and none of its storage.
        self.witness = tensor.detach()
        self.witness.data = tensor.new_empty(0)
        self.source: Callable[[], Source | None] = lambda: None
        self.saved: Callable[[], Tensor | None] = lambda: None
        self.was_tried = False
        self.owned: Recipe | None = None

    def current(self) -> Source | None:
        return self.source() if version_of(self.witness) == 0 else None

    def saved_elsewhere(self) -> Kept | None:
        tensor = self.saved()
        return None if tensor is None or version_of(tensor) != 0 else Kept(tensor)

    def adopt(self, node: Any, recipe: Recipe, own: bool) -> None:
        """A recipe that the node owns lasts as long as the node's saved tensors do."""
        self.source, self.owned = weakref.ref(recipe), recipe if own else None
        node.register_prehook(self._on_backward)

    def _on_backward(self, _: Any) -> None:
        if isinstance(recipe := self.source(), Recipe):
            recipe.forget()
        if not keeps_graph():
            self.owned = None


def facts_of(tensor: Any) -> Facts | None:
    """The facts of a tensor that can take part."""
    node: Any = tensor.grad_fn if type(tensor) is Tensor else None
    if node is None or tensor.output_nr != 0 or version_of(tensor) != 0:
        return None
    facts: Facts | None = node.metadata.get(_FACTS)
    if facts is None and _is_ordinary(tensor) and base_of(tensor) is tensor and is_dense(tensor):
        facts = node.metadata[_FACTS] = Facts(tensor)
    return facts


def _is_ordinary(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not tensor.is_nested
    return is_strided and tensor.is_floating_point() and not (tensor.is_meta or tensor.is_neg())


def source_of(tensor: Tensor) -> Source | None:
    """A way to a tensor, or to a view of one, that keeps nothing more in memory."""
    base = base_of(tensor)
    facts = facts_of(base) if type(tensor) is Tensor and tensor.dtype == base.dtype else None
    if facts is None:
        return None
    recipe = facts.current()
    if recipe is None and not facts.was_tried:
        facts.was_tried, derive = True, _DERIVED.get(type(base.grad_fn).__name__)
        recipe = None if derive is None else derive(base.grad_fn, base)
        if recipe is None or recipe.is_too_long():
            return None
        facts.adopt(base.grad_fn, recipe, own=False)
    if not isinstance(recipe, Recipe) or tensor.is_neg() or not recipe.describes(base):
        return None
    return recipe if tensor is base else Dropped(recipe, tensor, is_saved=False)


def sweep(tensors: Iterable[Tensor]) -> None:
    """Drops what it can from the nodes that these tensors come from and no sweep has seen."""
    waiting: list[tuple[Any, bool]] = [(tensor.grad_fn, False) for tensor in tensors]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            _drop_saved(node)
        elif node is not None and (edges := node.next_functions) and _SWEPT not in node.metadata:
            node.metadata[_SWEPT] = True
            # A recipe needs those of the node's inputs.
            waiting += [(node, True), *((earlier, False) for earlier, _ in edges)]


def _drop_saved(node: Any) -> None:
    for saved in saved_tensors(node):
        tensor = saved.data if saved.unpack_hook is None else None
        # A tensor that is made again would lack any attributes that the model gave this one.
        if type(tensor) is not Tensor or vars(tensor):
            continue
        source = source_of(tensor)
        if source is not None:
            recipe = source.recipe if isinstance(source, Dropped) else source
            assert isinstance(recipe, Recipe)
            # The node keeps its pack hook, so that must not hold the tensor.
            saved.register_hooks(_giving(Dropped(recipe, tensor, is_saved=True)), Dropped.get)
        elif (facts := facts_of(base_of(tensor))) is not None:
            facts.saved = weakref.ref(base_of(tensor))


def _giving(dropped: Dropped) -> Callable[[Tensor], Dropped]:
    return lambda _: dropped


def held(tensor: Tensor, beside: Tensor) -> Kept | None:
    """A tensor that a node has saved and not dropped, as a source for a recipe of `beside`."""
    # A sharded model frees its parameters between their layer's passes, so only a copy will do.
    is_parameter = isinstance(base_of(tensor), torch.nn.Parameter)
    is_small = tensor.nbytes * 16 <= beside.nbytes or tensor.numel() <= 1 << 14
    if is_small and (is_parameter or tensor.shape != beside.shape):
        return Kept(tensor.detach().clone())
    return None if is_parameter else Kept(tensor)


def dropped_from(saved: Any) -> Dropped | None:
    """What stands for a saved tensor that has hooks, if they are ours."""
    return saved.data if isinstance(saved.data, Dropped) else None


def _saved_source(node: Any, name: str, beside: Tensor) -> Source | None:
    saved = saved_by(node, name, raw=True)
    if saved is None or saved.unpack_hook is not None:
        return None if saved is None else dropped_from(saved)
    try:
        tensor = saved_by(node, name)
    except RuntimeError:
        # It was changed or freed, which the node's backward pass will report.
        return None
    return held(tensor, beside) if type(tensor) in (Tensor, torch.nn.Parameter) else None


def _from_saved(
    function: Callable[..., Tensor], *names: str, settings: tuple[str, ...] = ()
) -> Any:
    """For an operator whose node saves all its arguments."""

    def derive(node: Any, output: Tensor) -> Recipe | None:
        sources = [_saved_source(node, name, output) for name in names]
        keywords = {name: saved_by(node, name) for name in settings}
        if None in sources or (settings and keywords[settings[0]] is None):
            return None
        return Recipe(output, lambda _, *tensors: function(*tensors, **keywords), sources)

    return derive


def _input_facts(node: Any) -> list[Facts | None]:
    edges = node.next_functions
    return [None if n is None or index else n.metadata.get(_FACTS) for n, index in edges]


def _copy(node: Any, output: Tensor) -> Recipe | None:
    """A cast, as autocast makes, or a change of layout."""
    [facts] = _input_facts(node)
    source = None if facts is None else facts.current()
    if not isinstance(source, Recipe) or source.device != output.device:
        return None
    return Recipe(output, lambda recipe, tensor: recipe.empty().copy_(tensor), [source])


def _join(node: Any, output: Tensor) -> Recipe | None:
    """A concatenation. Parts with no source are copied out of it, for later ones to share."""
    parts, axis = _input_facts(node), saved_by(node, "dim")
    parts = [
        p if p and (p.dtype, len(p.shape)) == (output.dtype, output.dim()) else None for p in parts
    ]
    if axis is None or not any(parts):
        return None
    # A negative axis is saved as an unsigned number.
    axis = (axis - (axis >> 63 << 64)) % output.dim()
    # The node does not tell its parts' sizes, so all from the first unknown to the last are one.
    unknown = [index for index, facts in enumerate(parts) if facts is None]
    if unknown:
        parts[unknown[0] : unknown[-1] + 1] = [None]
    rest = output.size(axis) - sum(facts.shape[axis] for facts in parts if facts)
    sizes = [facts.shape[axis] if facts else rest for facts in parts]
    sources: list[Source] = []
    for facts, piece in zip(parts, output.detach().split(sizes, axis), strict=True):
        source = None if facts is None else facts.current() or facts.saved_elsewhere()
        if source is None:
            source = Kept(piece.clone())
            if facts is not None:
                facts.source = weakref.ref(source)
        sources.append(source)
    return Recipe(
        output, lambda recipe, *parts: torch.cat(parts, axis, out=recipe.empty()), sources
    )


def _enlarge(node: Any, output: Tensor) -> Recipe | None:
    """Upsampling to the nearest by whole factors, whose input is a sample of its output."""
    before = saved_by(node, "self_sym_sizes")
    if before is None or any(n % m for n, m in zip(output.shape[2:], before[2:], strict=True)):
        return None
    factors = [n // m for n, m in zip(output.shape[2:], before[2:], strict=True)]
    given = [saved_by(node, f"scales_{axis}") for axis in "dhw"[-len(factors) :]]
    # PyTorch finds the nearest in floating point, which is exact for powers of two.
    if any(f & (f - 1) or g not in (None, f) for f, g in zip(factors, given, strict=True)):
        return None
    steps: Any = (..., *(slice(None, None, factor) for factor in factors))
    small = output.detach()[steps].clone()

    def make(recipe: Recipe, tensor: Tensor) -> Tensor:
        return F.interpolate(tensor, tuple(recipe.shape[2:]))

    return Recipe(output, make, [Kept(small)])


_POOLING = (
    "kernel_size",
    "stride",
    "padding",
    "ceil_mode",
    "count_include_pad",
    "divisor_override",
)

_DERIVED: dict[str, Callable[[Any, Tensor], Recipe | None]] = {
    "AvgPool2DBackward0": _from_saved(F.avg_pool2d, "self", settings=_POOLING),
    "CatBackward0": _join,
    "CloneBackward0": _copy,
    "ToCopyBackward0": _copy,
    "MulBackward0": _from_saved(torch.mul, "self", "other"),
    "GeluBackward0": _from_saved(F.gelu, "self", settings=("approximate",)),
    "SiluBackward0": _from_saved(F.silu, "self"),
    "HardswishBackward0": _from_saved(F.hardswish, "self"),
    "UpsampleNearest2DBackward0": _enlarge,
    "UpsampleNearest3DBackward0": _enlarge,
}

"""Where the backward pass gets a tensor from: the tensor itself, or a way to make it.

Nothing here refers to the graph, which owns all of it.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit.torch._private import after_backward, version_of

LONGEST_CHAIN = 8
"""Making a tensor may first make others, up to this many times its bytes in all."""


class Kept:
    """A tensor that stays in memory."""

    cost = 0

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), version_of(tensor)

    def get(self) -> Tensor:
        tensor, version = self.tensor, version_of(self.tensor)
        if version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                f" inplace operation: [{tensor.type()} {list(tensor.shape)}] is at version"
                f" {version}; expected version {self.version} instead."
            )
        return tensor


class Recipe:
    """A tensor that `make` gives again from its sources, with the same bits."""

    def __init__(
        self, original: Tensor, make: Callable[..., Tensor], sources: Sequence["Source | None"]
    ) -> None:
        self.make, self.sources = make, sources
        self.shape, self.strides, self.dtype = original.shape, original.stride(), original.dtype
        self.device, self.nbytes = original.device, original.nbytes
        self.cost: int = self.nbytes + sum(s.cost for s in sources if s is not None)
        self.original, self.sample = weakref.ref(original), _sample(original)
        self.is_saved = False
        self.value: Tensor | None = None
        self.stream: torch.cuda.Stream | None = None
        """The one that made `value`. Nothing orders another after it."""

    def is_too_long(self) -> bool:
        return self.cost > LONGEST_CHAIN * self.nbytes

    def get(self) -> Tensor:
        value = self.value
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        if value is not None and stream == self.stream:
            return value
        original = self.original()
        if original is not None and version_of(original) == 0 and self.describes(original):
            return original.detach()
        value = self._remake(stream)
        # Others that saved it run before the node that made it, and that node calls `forget`.
        if self.is_saved and after_backward(_forgetting(self)):
            self.value, self.stream = value, stream
        return value

    def forget(self) -> None:
        self.value = None

    def describes(self, tensor: Tensor) -> bool:
        """False if it shows a change through `.data`, which no version counts."""
        layout = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if layout != (self.shape, self.strides, self.dtype, self.device):
            return False
        return self.sample is None or self.sample == _sample(tensor)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def _remake(self, stream: torch.cuda.Stream | None) -> Tensor:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            inputs = [None if source is None else source.get() for source in self.sources]
            for tensor in inputs:
                if stream is not None and tensor is not None and tensor.device == self.device:
                    # The model cannot know that this stream reads it, and may free it to another.
                    tensor.record_stream(stream)
            value = self.make(self, *inputs)
            if value.stride() != self.strides:
                value = self.empty().copy_(value)
        if not self.describes(value):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an"
                " inplace operation that autograd cannot see, as one on `.data` is: save_memory"
                f" could not make a tensor of shape {list(self.shape)} again"
            )
        return value


class Dropped:
    """What autograd holds in the place of a view of a recipe's tensor."""

    def __init__(self, recipe: Recipe, view: Tensor, is_saved: bool) -> None:
        self.recipe, self.layout = recipe, (view.shape, view.stride(), view.storage_offset())
        self.cost = recipe.cost
        recipe.is_saved |= is_saved

    def get(self) -> Tensor:
        return self.recipe.get().as_strided(*self.layout)


Source = Kept | Recipe | Dropped


def _forgetting(recipe: Recipe) -> Callable[[], None]:
    reference = weakref.ref(recipe)

    def forget() -> None:
        if (alive := reference()) is not None:
            alive.forget()

    return forget


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are exactly its storage."""
    size = tensor.untyped_storage().nbytes()
    return not tensor.storage_offset() and tensor.nbytes == size > 0 and 0 not in tensor.stride()


def _sample(tensor: Tensor) -> Any:
    """The bytes of some values from all over a dense tensor. A GPU would have to wait for them."""
    if not tensor.is_cpu:
        return None
    step = tensor.numel() // 64 | 1
    values = tensor.detach().as_strided((-(-tensor.numel() // step),), (step,))
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()

"""What a module computes for an input, proved once and checked cheaply at each call."""

import dis
import math
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from normkit._native import IdCache, Places, own_attributes
from normkit.torch._scope import DATA, UNKNOWN, is_data
from normkit.torch._source import codes
from normkit.torch._written.formula import Formula, read
from normkit.torch._written.interpreter import Interpreter
from normkit.torch._written.polynomial import Mismatch

_AVERAGES = frozenset({"mean", "sum", "var", "var_mean", "running_var", "variance"})
_ROOTS = frozenset({"rsqrt", "sqrt", 0.5, -0.5})
_BOTH = frozenset({"normalize", "vector_norm", "std"})
_MOST_RESULTS = 256
_MOST_VALUES = 1 << 56
"""Even a tensor without memory must have a size in bytes."""


@IdCache
def names(kind: type) -> frozenset[Any]:
    """The names and exponents in `forward`, and in the methods and functions that it names."""
    found: set[Any] = set()
    queue = [kind.forward]  # type: ignore[attr-defined]
    for function in queue:
        is_torchs = str(getattr(function, "__module__", "")).startswith(("torch.", "normkit."))
        for code in (
            codes(function.__code__) if type(function) is FunctionType and not is_torchs else ()
        ):
            found.update(name.removesuffix("_") for name in code.co_names)
            if _has_power(code):
                found.update(constant for constant in code.co_consts if type(constant) is float)
            for name in code.co_names:
                callee = getattr(kind, name, function.__globals__.get(name))
                if type(callee) is FunctionType and callee not in queue and len(queue) < 8:
                    queue.append(callee)
    return frozenset(found)


def _has_power(code: CodeType) -> bool:
    operators = (step.argrepr + step.opname for step in dis.get_instructions(code))
    return any("**" in text or "pow" in text.lower() for text in operators)


@IdCache
def may_be_norm(kind: type) -> bool:
    """A quick test that only spares other classes the proof."""
    found = names(kind)
    has_root = not _ROOTS.isdisjoint(found)
    takes_norm = "norm" in found and not found.isdisjoint({"clamp", "clamp_min", "eps"})
    return (
        takes_norm
        or not _BOTH.isdisjoint(found)
        or (has_root and (not _AVERAGES.isdisjoint(found) or "rsqrt" in found))
    )


class _Proofs:
    """The results for one class, by everything that any of them has read."""

    def __init__(self) -> None:
        self.attributes: tuple[str, ...] = ()
        self.axes: list[int] = []
        self.read: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        """Each constant and global, with its owner and its name."""
        self.places = Places([], UNKNOWN)
        self.results: dict[tuple[Any, ...], Formula | str] = {}

    def key(self, module: nn.Module, x: Tensor) -> tuple[Any, ...]:
        shape = x.shape
        key: list[Any] = [x.dtype, x.device, len(shape), torch.is_autocast_enabled()]
        for axis in self.axes:
            key.append(shape[axis] if axis < len(shape) else None)
        for value in own_attributes(module, self.attributes, UNKNOWN):
            kind = type(value)
            if isinstance(value, Tensor):
                key.append((kind, value.dtype, value.shape))
            else:
                value = tuple(value) if kind is list else value
                key.append((kind, value) if kind in DATA or is_data(value) else kind)
        return tuple(key)

    def prove(self, module: nn.Module, x: Tensor) -> Formula | str:
        interpreter = Interpreter(module, x)
        result: Formula | str
        try:
            result = read(interpreter.run(), interpreter.algebra)
            if result.axes[-1] - result.axes[0] >= len(result.axes) or (
                len(result.axes) > 1 and result.axes[-1] != x.dim() - 1
            ):
                result = "it normalises over axes that are neither the last ones nor a single one"
            else:
                result = result.with_reader(module, x)
        except Mismatch as mismatch:
            result = str(mismatch)
        attributes = tuple(sorted(interpreter.attributes.union(self.attributes)))
        axes = sorted(interpreter.algebra.sized_axes.union(self.axes))
        if (attributes, axes) != (self.attributes, self.axes) or len(self.results) > _MOST_RESULTS:
            self.attributes, self.axes, self.results = attributes, axes, {}
        places = (*interpreter.constants, *interpreter.globals)
        self.read = self.read | {(id(one[0]), one[1]): one for one in places}
        self.places = Places(list(self.read.values()), UNKNOWN)
        self.results[self.key(module, x)] = result
        return result


@IdCache
def _proofs(_: type) -> list[_Proofs]:
    return [_Proofs()]


def match(module: nn.Module, x: Tensor) -> Formula | str:
    """The norm that `module` computes for inputs like x, or why it is none."""
    slot = _proofs(type(module))
    if not slot[0].places.hold():
        slot[0] = _Proofs()
    if x.is_nested or not x.is_floating_point():
        return "its input is no plain tensor of floats"
    return slot[0].results.get(slot[0].key(module, x)) or slot[0].prove(module, x)


def by_rank(module: nn.Module) -> Iterator[tuple[int, Formula | str]]:
    """The same for the kinds of input that the module's tensors suggest, the likeliest first."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
    shape = [size for size in tensors[0].shape if size != 1] if tensors else []
    dtype = tensors[0].dtype if tensors else torch.float32
    for rank in (4, 3, 5, 2):
        sizes = ([shape[0] if shape else 2] * rank + shape)[-rank:]
        if math.prod(sizes) > _MOST_VALUES:
            sizes = [size if axis in (1, rank - 1) else 2 for axis, size in enumerate(sizes)]
        yield rank, match(module, torch.empty(sizes, dtype=dtype, device="meta"))


def guess(module: nn.Module) -> Formula | str:
    """The first of those that is a norm."""
    norms = (found for _, found in by_rank(module) if isinstance(found, Formula))
    return next(norms, None) or next(by_rank(module))[1]

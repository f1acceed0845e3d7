"""The norms that the engine has, read off a polynomial, and how to run each."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._native import Reader, misleads, own_attributes
from normkit.torch._entry import run_described, run_frozen
from normkit.torch._written.interpreter import Output
from normkit.torch._written.operations import Algebra
from normkit.torch._written.polynomial import INPUT, Atom, Mismatch, Polynomial

_ONE, _X = Polynomial.of(1), Polynomial.of(INPUT)
_LARGEST_OFFSET = 1e30
"""It is added to the weight in float32."""
_NOT_A_NORM = "its formula is no layer norm, RMS norm or frozen BatchNorm"


class Formula(NamedTuple):
    """`gain * (weight + weight_offset) * xh + bias`, with tensors named as the module has them."""

    dtype: torch.dtype
    axes: tuple[int, ...]
    eps: float
    weight: str | None
    bias: str | None
    keeps_input: bool
    following: tuple[str, ...]
    remove_mean: bool = True
    eps_is_floor: bool = False
    gain: float = 1.0
    weight_offset: float = 0.0
    mean: str | None = None
    variance: str | None = None
    reader: Reader | None = None
    """Runs it on a contiguous input, if its tensors need no cast and no arithmetic."""

    def describe(self) -> str:
        return "frozen BatchNorm" if self.mean else "layer norm" if self.remove_mean else "RMS norm"

    def as_written(self, module: Any, x: Tensor) -> Any:
        """The module's own code, up to its children."""
        twin = object.__new__(type(module))
        skipped = dict.fromkeys(self.following, lambda y: y)
        twin.__dict__.update(module.__dict__, **skipped)
        return twin.forward(x)

    def with_reader(self, module: nn.Module, x: Tensor) -> "Formula":
        """For modules whose tensors have the types and shapes of these, and inputs like x."""
        size, names = self._size(x), (self.weight, self.bias)
        vectors = [one for one in own_attributes(module, names, None) if one is not None]
        fits = all(vector.dtype is x.dtype and vector.shape == size for vector in vectors)
        if self.mean or self.dtype != x.dtype or self.gain != 1 or not (fits and vectors):
            return self
        return self._replace(reader=Reader.of_names(self._described(x, *names, self.weight_offset)))

    def engine_for(self, x: Tensor) -> Any:
        """`run`, or what does the same sooner."""
        engine = self.reader if self.reader and x.is_contiguous() else self.run
        if torch.is_autocast_enabled() and x.is_cuda and x.dtype.itemsize == 2:
            return partial(_without_autocast, engine)
        return engine

    def _size(self, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape[self.axes[0] : self.axes[-1] + 1])

    def _described(self, x: Tensor, weight: Any, bias: Any, offset: float) -> tuple[Any, ...]:
        axis = None if self.axes[-1] == x.dim() - 1 else self.axes[0]
        kind = "layer" if self.remove_mean else "rms"
        rows = (axis, offset, self.eps_is_floor)
        return kind, weight, bias, self.eps, self._size(x), *rows, self.keeps_input

    def run(self, module: nn.Module, x: Any, activation: Any, residual: Any, **more: Any) -> Any:
        """As a `Reader` is called."""
        if self.dtype != x.dtype:
            if residual is not None or more.keys() - {"overwrite"}:
                return None
            wide = torch.promote_types(self.dtype, x.dtype)
            if activation is not None and (wide != self.dtype or activation.slopes is not None):
                return None
            more = {"overwrite": True} if wide != x.dtype else more
            y = self._replace(dtype=wide).run(module, x.to(wide), activation, None, **more)
            return None if y is None else y.to(self.dtype)
        if self.mean is not None:
            return self._run_frozen(module, x, activation, residual, more)
        if not x.is_contiguous():
            return self._run_in_memory_order(module, x, activation, residual, more)
        size = self._size(x)
        weight, bias = _vectors(module, (self.weight, self.bias), size, x)
        offset = self.weight_offset
        if self.gain != 1:
            wide = torch.promote_types(x.dtype, torch.float32)
            weight = x.new_ones(size, dtype=wide) if weight is None else weight.to(wide)
            weight, offset = (weight + offset) * self.gain, 0.0
            bias = None if bias is None else bias.to(wide)
        norm = self._described(x, weight, bias, offset)
        return run_described(norm, x, activation, residual, **more)

    def _run_in_memory_order(
        self, module: nn.Module, x: Tensor, activation: Any, residual: Any, more: dict[str, Any]
    ) -> Any:
        """Arithmetic keeps the order that the axes have in memory, so the output must too."""
        has_slopes = activation is not None and activation.slopes is not None
        if len(self.axes) > 1 or 0 in x.stride() or has_slopes or more.keys() - {"overwrite"}:
            return None
        if misleads(x):
            return None
        order = sorted(range(x.dim()), key=lambda axis: (-x.stride()[axis], -x.shape[axis]))
        residual = None if residual is None else residual.permute(order)
        ordered = self._replace(axes=(order.index(self.axes[0]),))
        y = ordered.run(module, x.permute(order).contiguous(), activation, residual, **more)
        if y is None:
            return None
        y = y.permute([order.index(axis) for axis in range(x.dim())])
        # Autograd restricts a view that was made without it.
        return y if y.requires_grad else y.detach()

    def _run_frozen(
        self, module: nn.Module, x: Tensor, activation: Any, residual: Any, more: dict[str, Any]
    ) -> Any:
        last = torch.channels_last if x.dim() == 4 else torch.contiguous_format
        if more.keys() - {"overwrite"} or not (
            x.is_contiguous() or x.is_contiguous(memory_format=last)
        ):
            return None
        names, size = (self.mean, self.variance, self.weight, self.bias), (x.size(1),)
        mean, variance, weight, bias = _vectors(module, names, size, x)
        return run_frozen(x, mean, variance, weight, bias, self.eps, activation, residual, **more)


def _without_autocast(
    engine: Any, module: nn.Module, x: Tensor, activation: Any, residual: Any, **more: Any
) -> Any:
    """Autocast widens PyTorch's own norms, but a proof has already found the output's type."""
    if activation is not None and activation.slopes is not None:
        return None
    with torch.autocast("cuda", enabled=False):
        return engine(module, x, activation, residual, **more)


def _vectors(module: nn.Module, names: Any, size: tuple[int, ...], x: Tensor) -> list[Any]:
    vectors, dtype = [], x.dtype
    for name, tensor in zip(names, own_attributes(module, names, None), strict=True):
        if name is not None and tensor.dtype is not dtype:
            tensor = tensor.to(torch.promote_types(dtype, torch.float32))
        vectors.append(name and (tensor if tensor.shape == size else tensor.reshape(size)))
    return vectors


def read(output: Output, algebra: Algebra) -> Formula:
    """Guesses the parts of a norm, and then proves that they make up the whole result."""
    term, value = output.term, output.term.value
    divisors = [atom for atom in value.atoms() if atom.kind in ("root", "floor")]
    if len(divisors) != 1 or term.axes != algebra.input.axes:
        raise Mismatch(_NOT_A_NORM)
    [divisor] = divisors
    scaled = _X * Polynomial.of(divisor, -1)
    tensors = {atom.of: Polynomial.of(atom) for atom in value.atoms() if atom.kind == "tensor"}
    weight = next((name for name, one in tensors.items() if value.factor(scaled * one)), None)
    bias = next((name for name, one in tensors.items() if value.factor(one)), None)
    gain = value.factor(scaled * tensors.get(weight, _ONE))
    offset = value.factor(scaled) / gain if weight else 0.0
    eps = divisor.of.factor(_ONE)
    gain = 1.0 if math.isclose(gain, 1, rel_tol=1e-15) else gain
    found = Formula(term.dtype, (), eps, weight, bias, algebra.keeps_input, output.following)
    found, centre, variance = _statistics(found, divisor, tensors.keys() - {weight, bias})

    factor = (tensors.get(weight, _ONE) + Polynomial.of(offset)) * Polynomial.of(gain)
    whole = (_X - centre) * Polynomial.of(divisor, -1) * factor + tensors.get(bias, Polynomial({}))
    is_whole = value.is_close(whole) and divisor.of.is_close(variance + Polynomial.of(eps))
    names = set(filter(None, (weight, bias, found.mean, found.variance)))
    is_whole = is_whole and algebra.operands <= names and abs(offset) < _LARGEST_OFFSET
    is_placed = all(algebra.places.get(name) == found.axes for name in names)
    is_plain = gain == 1 and not offset
    if not (is_whole and is_placed and eps >= 0 and (is_plain or not found.mean)):
        raise Mismatch(_NOT_A_NORM)
    if algebra.uses_double and torch.float64 not in (term.dtype, algebra.input.dtype):
        raise Mismatch("it computes in float64")
    if divisor.kind == "floor":
        if eps or found.remove_mean:
            raise Mismatch("it clamps a value")
        found = found._replace(eps=divisor.detail, eps_is_floor=True)
    return found._replace(gain=gain, weight_offset=offset)


def _statistics(
    found: Formula, divisor: Atom, others: set[str]
) -> tuple[Formula, Polynomial, Polynomial]:
    """The mean and the variance that the root suggests."""
    atoms = divisor.of.atoms()
    first = next(iter(atoms))
    if first.kind == "tensor" and len(others) == 1:
        [mean] = others
        found = found._replace(axes=(1,), mean=mean, variance=first.of)
        return found, Polynomial.of(Atom("tensor", mean)), Polynomial.of(first)
    if first.kind != "mean":
        raise Mismatch(_NOT_A_NORM)
    axes, remove_mean = tuple(sorted(first.detail)), len(atoms) > 1
    centre = _X.mean(first.detail) if remove_mean else Polynomial({})
    found = found._replace(axes=axes, remove_mean=remove_mean)
    return found, centre, (_X * _X).mean(first.detail) - centre * centre

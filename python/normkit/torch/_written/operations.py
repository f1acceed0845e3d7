"""PyTorch's operations on symbolic tensors."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit.torch._private import autocasts
from normkit.torch._written.polynomial import INPUT, Atom, Mismatch, Polynomial


class Free(NamedTuple):
    """An axis of one of the module's tensors that has not met the input yet."""

    size: int


# An axis of the input, a free one, or `None` for one of size 1.
Axis = int | Free | None


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    value: Polynomial
    axes: tuple[Axis, ...]
    dtype: torch.dtype
    memory: Any = dataclasses.field(default_factory=object)
    """The same object for views of one tensor, and the atom itself for what the code was given."""


class Algebra:
    """The operations, by PyTorch's names and with its arguments, for one input."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self.input = Term(Polynomial.of(INPUT), tuple(range(x.dim())), x.dtype, INPUT)
        self.sized_axes: set[int] = set()
        """The axes whose sizes the result depends on."""
        self.places: dict[str, tuple[int, ...]] = {}
        """The axes that each of the module's tensors runs along, in its own order."""
        self._ranks: dict[str, int] = {}
        self.keeps_input = False
        """Whether autograd saves the input itself, so that the model cannot change it."""
        self.operands: set[str] = set()
        """The module's tensors that took part in arithmetic, and so get a gradient."""
        self.uses_double = False
        self._types = {torch.float32, torch.float64, x.dtype}

    def tensor(self, name: str, tensor: Tensor) -> Term:
        self._types.add(tensor.dtype)
        self.uses_double |= tensor.dtype == torch.float64
        axes = tuple(None if size == 1 else Free(size) for size in tensor.shape)
        atom, self._ranks[name] = Atom("tensor", name), len(axes) - axes.count(None)
        return Term(Polynomial.of(atom), axes, tensor.dtype, atom)

    def length(self, axis: Axis) -> int:
        if isinstance(axis, int):
            self.sized_axes.add(axis)
            return self._x.size(axis)
        return 1 if axis is None else axis.size

    def operation(self, name: str) -> Callable[..., Any]:
        found = getattr(self, f"op_{_SYNONYMS.get(name, name)}", None)
        if found is None:
            raise Mismatch(f"it calls `{name}`")
        return found  # type: ignore[no-any-return]

    def _saved(self, *terms: Any) -> None:
        self.keeps_input |= any(getattr(term, "memory", None) is INPUT for term in terms)

    def _type(self, name: str, term: Term) -> torch.dtype:
        device = self._x.device.type
        widens = device != "meta" and torch.is_autocast_enabled(device) and autocasts(name, device)
        return torch.promote_types(term.dtype, torch.float32) if widens else term.dtype

    def _combine(self, left: Any, right: Any, how: Callable[..., Polynomial]) -> Term:
        terms = [side for side in (left, right) if isinstance(side, Term)]
        if any(not isinstance(side, Term | int | float) for side in (left, right)) or not terms:
            raise Mismatch("it computes with something other than tensors and numbers")
        rank = max(len(term.axes) for term in terms)
        padded = [(None,) * (rank - len(term.axes)) + term.axes for term in terms]
        axes = tuple(self._meet(set(column) - {None}) for column in zip(*padded, strict=True))
        if any(isinstance(axis, int) for axis in axes) and Free in map(type, axes):
            raise Mismatch("it mixes a parameter into a statistic")
        for term, own in zip(terms, padded, strict=True):
            place = tuple(a for a, was in zip(axes, own, strict=True) if type(was) is Free)
            if place and all(isinstance(axis, int) for axis in place):
                self._place(term.value, place)  # type: ignore[arg-type]
        values = [
            side.value if isinstance(side, Term) else Polynomial.of(side) for side in (left, right)
        ]
        self.operands |= {
            atom.of for one in values for atom in one.atoms() if atom.kind == "tensor"
        }
        typed = [term for term in terms if term.axes] or terms
        return Term(how(*values), axes, torch.promote_types(typed[0].dtype, typed[-1].dtype))

    def _meet(self, axes: set[Axis]) -> Axis:
        bound = [axis for axis in axes if isinstance(axis, int)]
        if len(bound) > 1 or (len(axes) > 1 and len(set(map(self.length, axes))) > 1):
            raise Mismatch("it broadcasts across different axes")
        return bound[0] if bound else next(iter(axes), None)

    def _place(self, value: Polynomial, axes: tuple[int, ...]) -> None:
        for atom in value.atoms():
            if atom.kind == "root":
                self._place(atom.of, axes)
            elif atom.kind == "tensor" and (
                self.places.setdefault(atom.of, axes) != axes or self._ranks[atom.of] != len(axes)
            ):
                raise Mismatch(f"it uses `{atom.of}` along different axes")

    def op_add(self, input: Any, other: Any) -> Term:
        return self._combine(input, other, Polynomial.__add__)

    def op_sub(self, input: Any, other: Any) -> Term:
        return self._combine(input, other, Polynomial.__sub__)

    def op_neg(self, input: Term) -> Term:
        return self.op_mul(input, -1)

    def op_mul(self, input: Any, other: Any) -> Term:
        product = self._combine(input, other, Polynomial.__mul__)
        # A factor is saved for the other one's gradient, which a buffer does not have.
        if all(isinstance(side, Term) and int in map(type, side.axes) for side in (input, other)):
            self._saved(input, other)
        return product

    def op_div(self, input: Any, other: Any) -> Term:
        return self._combine(input, other, lambda left, right: left * right.inverse())

    def op_addcmul(self, input: Term, tensor1: Term, tensor2: Term) -> Term:
        return self.op_add(input, self.op_mul(tensor1, tensor2))

    def op_pow(self, input: Term, exponent: float, name: str = "pow.Tensor_Scalar") -> Term:
        self._saved(input)
        return Term(input.value.power(exponent), input.axes, self._type(name, input))

    def op_square(self, input: Term) -> Term:
        return self.op_pow(input, 2)

    def op_sqrt(self, input: Term) -> Term:
        return self.op_pow(input, 0.5, "sqrt")

    def op_rsqrt(self, input: Term) -> Term:
        return self.op_pow(input, -0.5, "rsqrt")

    def op_reciprocal(self, input: Term) -> Term:
        return self.op_pow(input, -1, "reciprocal")

    def op_clamp(self, input: Term, min: float) -> Term:
        return Term(input.value.at_least(min), input.axes, input.dtype)

    def _positions(self, term: Term, dim: Any) -> set[int]:
        dims = dim if isinstance(dim, Sequence) else [dim]
        if bool in map(type, dims):
            raise Mismatch("it averages over all axes")
        positions = {range(len(term.axes))[one] for one in dims}
        if not positions or any(not isinstance(term.axes[at], int) for at in positions):
            raise Mismatch("it averages along something other than its input's axes")
        return positions

    def _count(self, term: Term, dim: Any) -> int:
        return math.prod(self.length(term.axes[at]) for at in self._positions(term, dim))

    def op_mean(self, input: Term, dim: Any, keepdim: bool = False, dtype: Any = None) -> Term:
        self._count(input, dim)
        positions = self._positions(input, dim)
        value = input.value.mean(frozenset(input.axes[at] for at in positions))  # type: ignore[misc]
        kept = [(at, axis) for at, axis in enumerate(input.axes) if keepdim or at not in positions]
        mean = Term(
            value, tuple(None if at in positions else axis for at, axis in kept), input.dtype
        )
        return mean if dtype is None else self.op_to(mean, dtype)

    def op_sum(self, input: Term, dim: Any, keepdim: bool = False, dtype: Any = None) -> Term:
        total = self.op_mul(self.op_mean(input, dim, keepdim, dtype), self._count(input, dim))
        return self.op_to(total, self._type("sum.dim_IntList", total))

    def op_var(
        self,
        input: Term,
        dim: Any,
        unbiased: Any = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> Term:
        self._saved(input)
        centred, count = self.op_sub(input, self.op_mean(input, dim, True)), self._count(input, dim)
        variance = self.op_mean(self.op_mul(centred, centred), dim, keepdim)
        return self.op_mul(
            variance, count / (count - (unbiased if correction is None else correction))
        )

    def op_var_mean(self, input: Term, dim: Any, *args: Any, **options: Any) -> tuple[Term, Term]:
        variance = self.op_var(input, dim, *args, **options)
        return variance, self.op_mean(input, dim, len(variance.axes) == len(input.axes))

    def op_std(self, input: Term, *args: Any, **options: Any) -> Term:
        return self.op_sqrt(self.op_var(input, *args, **options))

    def op_norm(self, input: Term, p: Any = 2, dim: Any = (), keepdim: bool = False) -> Term:
        if p not in (2, "fro"):
            raise Mismatch(f"it takes a {p}-norm")
        total = self.op_sum(self.op_mul(input, input), dim, keepdim)
        return self.op_to(self.op_sqrt(total), self._type("norm.ScalarOpt_dim", input))

    def op_linalg_norm(
        self, A: Term, ord: Any = None, dim: Any = (), keepdim: bool = False
    ) -> Term:
        if ord == 2 and len(self._positions(A, dim)) > 1:
            raise Mismatch("it takes a spectral norm")
        return self.op_linalg_vector_norm(A, 2 if ord is None else ord, dim, keepdim)

    def op_linalg_vector_norm(
        self, x: Term, ord: Any = 2, dim: Any = (), keepdim: bool = False
    ) -> Term:
        return self.op_to(self.op_norm(x, ord, dim, keepdim), x.dtype)

    def op_normalize(self, input: Term, p: Any = 2, dim: Any = 1, eps: float = 1e-12) -> Term:
        return self.op_div(input, self.op_clamp(self.op_norm(input, p, dim, True), eps))

    def op_to(self, input: Term, *targets: Any, **named: Any) -> Term:
        for target in (*targets, *named.values()):
            dtype = target.dtype if isinstance(target, Term) else target
            if isinstance(dtype, torch.device) and dtype == self._x.device:
                continue
            if not isinstance(dtype, torch.dtype) or dtype not in self._types:
                raise Mismatch(f"it casts a value to {dtype}")
            self.uses_double |= dtype == torch.float64
            input = input if dtype == input.dtype else Term(input.value, input.axes, dtype)
        return input

    def op_float(self, input: Term) -> Term:
        return self.op_to(input, torch.float32)

    def op_double(self, input: Term) -> Term:
        return self.op_to(input, torch.float64)

    def op_dim(self, input: Term) -> int:
        return len(input.axes)

    def op_size(self, input: Term, dim: int | None = None) -> Any:
        return Shape(self, input.axes) if dim is None else self.length(input.axes[dim])

    def op_permute(self, input: Term, *dims: Any) -> Term:
        order = [range(len(input.axes))[at] for at in _sizes(dims)]
        if sorted(order) != list(range(len(input.axes))) or Free in map(type, input.axes):
            raise Mismatch("it permutes a parameter")
        return dataclasses.replace(input, axes=tuple(input.axes[at] for at in order))

    def op_transpose(self, input: Term, dim0: int, dim1: int) -> Term:
        order = list(range(len(input.axes)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.op_permute(input, order)

    def op_movedim(self, input: Term, source: int, destination: int) -> Term:
        order = list(range(len(input.axes)))
        order.insert(range(len(order))[destination], order.pop(source))
        return self.op_permute(input, order)

    def op_unsqueeze(self, input: Term, dim: int) -> Term:
        at = range(len(input.axes) + 1)[dim]
        return dataclasses.replace(input, axes=(*input.axes[:at], None, *input.axes[at:]))

    def op_view(self, input: Term, *shape: Any) -> Term:
        """Only axes of size 1 may come and go."""
        sizes, own = _sizes(shape), [axis for axis in input.axes if axis is not None]
        wanted = [size for size in sizes if size != 1]
        fits = len(own) == len(wanted) and sizes.count(-1) <= 1
        if not fits or any(
            size not in (-1, self.length(a)) for a, size in zip(own, wanted, strict=True)
        ):
            raise Mismatch("it reshapes a value")
        axes = iter(own)
        return dataclasses.replace(input, axes=tuple(None if n == 1 else next(axes) for n in sizes))

    def index(self, input: Term, index: Any) -> Term:
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(part not in (None, ..., slice(None)) for part in parts) or parts.count(...) > 1:
            raise Mismatch("it takes part of a value")
        parts += [] if ... in parts else [...]
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(input.axes) - parts.count(slice(None)))
        axes = iter(input.axes)
        return dataclasses.replace(input, axes=tuple(part and next(axes) for part in parts))


class Shape(Sequence[int]):
    """A shape that notes which of its sizes are read."""

    def __init__(self, algebra: Algebra, axes: tuple[Axis, ...]) -> None:
        self._algebra, self._axes = algebra, axes

    def __len__(self) -> int:
        return len(self._axes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(map(self._algebra.length, self._axes[index]))
        return self._algebra.length(self._axes[index])


def _sizes(given: tuple[Any, ...]) -> list[int]:
    return list(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)


_SYNONYMS = {
    **{"type": "to", "type_as": "to", "reshape": "view", "clamp_min": "clamp"},
    **{"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"},
}

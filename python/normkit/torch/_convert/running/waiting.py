"""Values that have not been computed, because what comes next may fuse with them.

Each has one reader, unless it is a `Sum` or has been run, and none leaves rewritten code.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from normkit._native import Deferred, force
from normkit.torch._activation import Resolved

__all__ = ["Norm", "Output", "Product", "Step", "Sum", "Viewed", "Waiting", "force"]

# A call on the value before it: the callee, and the other arguments.
Step = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Waiting(Deferred):
    value: Any = None
    """The result once it has run, or that of the call which it was fused into."""
    is_fresh = False
    """Whether nothing but this object has seen the tensor."""
    is_shared = False
    """Whether it may go on waiting for several readers."""

    def run(self, activation: Resolved | None = None, step: Any = None) -> Any:
        """The value or, given a `step` that computes `activation`, the result of that."""
        self.is_fresh = False
        if self.value is None:
            self.value = self.compute()
        return self.value if step is None else step[0](self.value, *step[1], **step[2])

    def compute(self) -> Any:
        return self.value

    def like(self) -> Tensor | None:
        """A tensor of the result's shape, type and device, if it still waits and that is known."""
        return None


class Output(Waiting):
    """What a linear layer or a concatenation has just made, which a norm may overwrite."""

    is_fresh = True


class Product(Waiting):
    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.factors: Any = left, right

    def compute(self) -> Any:
        (left, right), self.factors = self.factors, None
        return left * right


class Sum(Waiting):
    """`x + gate * branch`, or the same with its sides swapped."""

    is_shared = True

    def __init__(self, left: Any, right: Any, terms: tuple[Any, Any, Any]) -> None:
        self.sides: Any = left, right
        self.terms: Any = terms

    def compute(self) -> Any:
        left, right = self.sides
        return self.settle(force(left) + force(right))

    def settle(self, total: Tensor) -> Tensor:
        self.value, self.sides, self.terms = total, None, None
        return total

    def like(self) -> Tensor | None:
        return self.terms and self.terms[0]  # type: ignore[no-any-return]


class Viewed(Waiting):
    """A waiting value with its axes rearranged."""

    def __init__(self, inner: Waiting, name: str, args: tuple[Any, ...]) -> None:
        self.inner, self.name, self.args = inner, name, args

    def view(self, tensor: Any) -> Any:
        return getattr(tensor, self.name)(*self.args)

    def compute(self) -> Any:
        return self.view(self.inner.run())

    def run(self, activation: Resolved | None = None, step: Any = None) -> Any:
        # PReLU's slopes lie along an axis, and a flattened copy has a layout of its own.
        commutes = activation is not None and activation.slopes is None and self.name != "flatten"
        if self.value is not None or not commutes:
            return super().run(activation, step)
        self.value = self.view(self.inner.run(activation, step))
        return self.value


class Norm(Waiting):
    """A norm, with the modulation and the add that have followed it so far.

    A subclass gives `engine`, which is called as `_entry.run_layer` is and may decline likewise.
    """

    engine: Any
    journal: Any = None
    """Whoever wants to hear what runs, while `report` tries an example."""
    residual: Tensor | None = None
    more: dict[str, Any] = {}  # noqa: RUF012, since it is replaced and never changed
    steps: tuple[Step, ...] = ()
    owns_input = False
    keeps_layout = False
    """Whether the output is channels last if the input is."""

    def __init__(self, layer: Any, value: Any) -> None:
        self.layer = layer
        if type(value) is Output:
            value, self.owns_input, value.is_fresh = value.value, value.is_fresh, False
        elif isinstance(value, Waiting) and (type(value) is not Sum or value.value is not None):
            value = force(value)
        self.x: Any = value
        if self.journal is not None:
            self.journal.begun(self)

    def original(self, x: Any) -> Any:
        """The model's own code."""
        return self.layer.forward(x)

    def statistics(self) -> Any:
        """The running mean that it reads or updates."""

    def updates(self) -> bool:
        return self.statistics() is not None and self.layer.training

    def keeps_type(self) -> bool:
        return True

    def like(self) -> Tensor | None:
        x = self.x
        if type(x) is Sum:
            x = x.like() if x.value is None else x.value
        return x if type(x) is Tensor and not x.is_nested and self.keeps_type() else None

    def absorb(self, step: Step, residual: Tensor | None = None, **more: Any) -> "Norm":
        self.steps, self.residual, self.more = (*self.steps, step), residual, self.more | more
        return self

    def run(self, activation: Resolved | None = None, step: Any = None) -> Any:
        if self.value is not None:
            return super().run(activation, step)
        layer, engine, x, residual, more = self.layer, self.engine, self.x, self.residual, self.more
        steps, self.x = self.steps, None
        if steps:
            self.residual, self.more, self.steps = None, Norm.more, ()
        y, adds = None, type(x) is Sum and x.value is None
        if adds:
            first, branch, gate = x.terms
            both = engine(layer, first, activation, residual, branch=branch, gate=gate, **more)
            if both is not None:
                y, total = both
                x.settle(total)
        if y is None:
            x, adds = force(x), False
            y = engine(layer, x, activation, residual, overwrite=self.owns_input, **more)
        if y is None:
            y = self._run_apart(x, steps if step is None else (*steps, step))
        elif self.journal is not None:
            self.journal.ran(self, adds, more, residual, step and step[0])
        self.value = y
        return y

    def _run_apart(self, x: Any, steps: tuple[Step, ...]) -> Any:
        y = self.engine(self.layer, x, None, None) if steps else None
        if y is not None and self.journal is not None:
            self.journal.ran(self, False, {}, None, None)
        y = self.original(x) if y is None else y
        for callee, args, kwargs in steps:
            y = callee(y, *args, **kwargs)
        return y

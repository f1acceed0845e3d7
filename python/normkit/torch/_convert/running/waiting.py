"""What a kind of norm tells the native value that waits for it."""

from typing import Any

from normkit import _native


class Norm(_native.Norm):
    """A subclass gives `engine`, which is called as a `Reader` is and may decline likewise."""

    engine: Any
    journal: Any = None
    """Whoever wants to hear what runs, while `report` tries an example."""
    keeps_layout = False
    """Whether the output is channels last if the input is."""
    keeps_type = True
    autocasts = False
    """Whether autocast may give the output another type."""
    may_update = False
    """Whether `updates` is worth asking."""

    def original(self, x: Any) -> Any:
        """The model's own code."""
        return self.layer.forward(x)

    def statistics(self) -> Any:
        """The running mean that it reads or updates."""

    def updates(self) -> bool:
        return self.statistics() is not None and self.layer.training

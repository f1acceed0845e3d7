"""DataNorm's state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from normkit import _native
from normkit._call import DEFAULT_DECAY, SUMMARY, bad_type, bad_value
from normkit.numpy._arguments import Array


class Summary(NamedTuple):
    """DataNorm's three float64 sums for each column."""

    batch_size: Array
    batch_sum: Array
    batch_square_sum: Array

    @classmethod
    def initial(cls, columns: int) -> "Summary":
        """Paddle's starting summary, whose means are 0 and whose scales are 1."""
        return cls(np.full(columns, 1e4), np.zeros(columns), np.full(columns, 1e4))

    @property
    def means(self) -> Array:
        """What DataNorm subtracts."""
        return np.asarray(self.batch_sum / self.batch_size)

    @property
    def scales(self) -> Array:
        """What DataNorm then multiplies by."""
        return np.asarray(np.sqrt(self.batch_size / self.batch_square_sum))

    def absorb(self, increment: ArrayLike, decay: float = DEFAULT_DECAY) -> None:
        """`summary = decay * summary + increment`, but for columns where that is not finite."""
        sums = np.asarray(increment, np.float64)
        if sums.shape != (3, len(self.batch_size)):
            raise bad_value("increment", f"the shape {[3, len(self.batch_size)]}", list(sums.shape))
        for name, part in zip(SUMMARY, self, strict=True):
            if not (isinstance(part, np.ndarray) and part.dtype.kind == "f" and part.itemsize == 8):
                raise bad_type(name, "an array of float64", getattr(part, "dtype", type(part)))
            if not part.flags.writeable:
                raise bad_value(name, "an array that can be written", "a read-only one")
        updated = [part.astype(np.float64).ravel() for part in self]
        _native.absorb(updated, list(np.array(sums)), decay)
        for part, values in zip(self, updated, strict=True):
            part[...] = values.reshape(part.shape)

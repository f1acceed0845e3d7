"""Recognising a hand-written norm by what its code computes.

`interpreter` runs a module's `forward` on a symbolic input, `operations` turns each step into the
algebra of `polynomial`, and `formula` compares the result with the norms that the engine has.
"""

from normkit.torch._written.formula import Formula
from normkit.torch._written.matching import by_rank, guess, match, may_be_norm, names
from normkit.torch._written.polynomial import Mismatch

__all__ = ["Formula", "Mismatch", "by_rank", "guess", "match", "may_be_norm", "names"]

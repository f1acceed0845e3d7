"""Exact algebra on the values in a norm, in a form where equal formulas look equal."""

import math
from collections import Counter
from typing import Any, NamedTuple


class Mismatch(Exception):
    """Why some code is not a norm that the engine has."""


class Atom(NamedTuple):
    """The input, a tensor of the module, a mean of a product, a root, or a root with a floor."""

    kind: str
    of: Any = None
    detail: Any = None
    """The axes of a mean, or the floor."""


Monomial = frozenset[tuple[Atom, int]]
INPUT = Atom("input")


class Polynomial:
    def __init__(self, terms: dict[Monomial, float]) -> None:
        if len(terms) > 64:
            raise Mismatch("its formula is too long")
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor != 0}

    @staticmethod
    def of(value: Atom | float, power: int = 1) -> "Polynomial":
        if isinstance(value, Atom):
            return Polynomial({frozenset({(value, power)}): 1.0})
        if not math.isfinite(value):
            raise Mismatch(f"it uses the number {value}")
        return Polynomial({frozenset(): float(value)})

    def __add__(self, other: "Polynomial") -> "Polynomial":
        keys = self.terms.keys() | other.terms.keys()
        return Polynomial({key: self.terms.get(key, 0) + other.terms.get(key, 0) for key in keys})

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        terms: dict[Monomial, float] = {}
        for first, left in self.terms.items():
            for second, right in other.terms.items():
                powers = Counter(dict(first))
                powers.update(dict(second))
                if 0 in powers.values():
                    raise Mismatch("it divides a value by itself")
                key = frozenset(powers.items())
                terms[key] = terms.get(key, 0) + left * right
        return Polynomial(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def is_close(self, other: "Polynomial") -> bool:
        """Equal but for the rounding of Python's own numbers."""
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(factor, other.terms[key], rel_tol=1e-14)
            for key, factor in self.terms.items()
        )

    def factor(self, other: "Polynomial") -> float:
        """The factor of a single product."""
        [key] = other.terms
        return self.terms.get(key, 0.0)

    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    def inverse(self) -> "Polynomial":
        if len(self.terms) != 1 or any(atom.kind not in ("root", "floor") for atom in self.atoms()):
            raise Mismatch("it divides by more than a root, as when eps is outside the root")
        [(monomial, factor)] = self.terms.items()
        return Polynomial({frozenset((atom, -power) for atom, power in monomial): 1 / factor})

    def root(self) -> "Polynomial":
        """The square root, with the factor of the variance taken out."""
        factors = [factor for key, factor in self.terms.items() if key and factor > 0]
        if len(factors) != 1:
            raise Mismatch("it takes the root of something other than a variance")
        inner = Polynomial({key: factor / factors[0] for key, factor in self.terms.items()})
        return Polynomial.of(Atom("root", inner)) * Polynomial.of(math.sqrt(factors[0]))

    def power(self, exponent: float) -> "Polynomial":
        if exponent not in (-1, -0.5, 0.5, 1, 2):
            raise Mismatch(f"it raises a value to the power {exponent}")
        base = self.root() if abs(exponent) == 0.5 else self
        return base.inverse() if exponent < 0 else base * base if exponent == 2 else base

    def at_least(self, floor: float) -> "Polynomial":
        atoms = list(self.atoms())
        factor = self.factor(Polynomial.of(atoms[0])) if atoms else 0
        if len(self.terms) != 1 or factor <= 0 or atoms[0].kind != "root" or not floor > 0:
            raise Mismatch("it clamps a value")
        return Polynomial.of(Atom("floor", atoms[0].of, floor / factor)) * Polynomial.of(factor)

    def mean(self, axes: frozenset[int]) -> "Polynomial":
        total = Polynomial({})
        for monomial, factor in self.terms.items():
            varying = frozenset(part for part in monomial if part[0] == INPUT)
            if any(atom.kind != "mean" or atom.detail != axes for atom, _ in monomial - varying):
                raise Mismatch("it averages more than its input and that input's square")
            part = Polynomial({monomial - varying: factor})
            total += part * Polynomial.of(Atom("mean", varying, axes)) if varying else part
        return total

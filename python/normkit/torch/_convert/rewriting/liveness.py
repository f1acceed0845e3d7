"""Which local variables may still be read after each statement of a function."""

import ast
import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_ACTIVATES = re.compile("act|elu|ilu|nonlin|swish|sigmoid|tanh")


class _Use(NamedTuple):
    line: float
    adds: bool
    activates: bool


class Liveness:
    """Sets of names are integers, with a bit for each, so that long functions stay cheap."""

    def __init__(self, tree: ast.FunctionDef) -> None:
        self._bits: dict[str, int] = {}
        self._after: dict[ast.stmt, int] = {}
        self._block(tree.body, 0, 0)
        self._uses: defaultdict[str, list[_Use]] = defaultdict(list)
        for parent in ast.walk(tree):
            callee = getattr(parent, "func", parent)
            name = getattr(callee, "attr", None) or getattr(callee, "id", "")
            adds = isinstance(getattr(parent, "op", None), ast.Add) or name in ("add", "add_")
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.Name) and (adds or isinstance(node.ctx, ast.Load)):
                    self._uses[node.id].append(
                        _Use(node.lineno, adds, bool(_ACTIVATES.search(name)))
                    )
        for uses in self._uses.values():
            uses.sort()

    def bits(self, names: Iterable[str]) -> int:
        found = 0
        for name in names:
            found |= 1 << self._bits.setdefault(name, len(self._bits))
        return found

    def is_read_after(self, statement: ast.stmt, name: str) -> bool:
        return bool(self._after.get(statement, -1) & self.bits([name]))

    def comes_first(self, statement: ast.stmt, name: str, other: str) -> bool:
        """A guess at whether `name` has more to fuse with than `other`, as beside a shortcut."""
        [use, *_] = self._next_uses(statement, name)
        sooner = [one for one in self._next_uses(statement, other) if one.line < use.line]
        is_shortcut = len(sooner) < 3 and not any(one.activates for one in sooner)
        return not sooner or (use.adds and is_shortcut)

    def _next_uses(self, statement: ast.stmt, name: str) -> list[_Use]:
        index = bisect.bisect(self._uses[name], (statement.end_lineno or 0, True, True))
        return self._uses[name][index : index + 3] or [_Use(math.inf, False, False)]

    def _mentions(self, node: ast.AST) -> int:
        return self.bits(part.id for part in ast.walk(node) if isinstance(part, ast.Name))

    def _block(self, body: list[ast.stmt], live: int, always: int) -> int:
        """The names live before `body`. `always` holds those that a jump may lead to."""
        for statement in reversed(body):
            live |= always
            self._after[statement] = live
            live = self._statement(statement, live, always)
        return live

    def _statement(self, node: ast.stmt, live: int, always: int) -> int:
        match node:
            case ast.Assign([ast.Name(name)], value):
                return live & ~self.bits([name]) | self._mentions(value)
            case ast.Return() | ast.Raise():
                self._after[node] = always
                return always | self._mentions(node)
            case ast.If(test, body, orelse):
                branches = self._block(body, live, always) | self._block(orelse, live, always)
                return branches | self._mentions(test)
            case ast.For(iter=head) | ast.While(test=head):
                again = self._block(node.orelse, live, always) | live | self._mentions(head)
                again |= self._block(node.body, 0, 0)
                jumps = any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(node))
                self._block(node.body, again, again if jumps else always)
                return again
            case ast.With(items, body):
                # The context may swallow an error from any point within.
                live |= self._block(body, live, live)
                return live | self._mentions(ast.Tuple(list(items)))  # type: ignore[arg-type]
        return live | self._mentions(node)

"""Rewriting expressions, so that a value goes from one call to the next through `runtime`."""

import ast
import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit.torch._convert import known
from normkit.torch._convert.rewriting.effects import METADATA, Effect, Effects
from normkit.torch._scope import UNKNOWN, Names

RUNTIME = "ω_normkit"
"""The name of `runtime` in rewritten code. It sorts after the function's own free variables."""

_NEVER_LAYERS = frozenset(dir(Tensor) + dir(list) + dir(dict) + dir(str)) - {"norm"}
_NEVER_INPUTS = (ast.Constant, ast.JoinedStr, ast.Tuple, ast.List, ast.Dict, ast.Lambda)
_UNORDERED = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Dict, ast.Lambda, ast.NamedExpr)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Yield(enum.Flag):
    """What may be waiting in the value of an expression."""

    LAYER = enum.auto()
    SUM = enum.auto()
    PRODUCT = enum.auto()


NOTHING = Yield(0)
VALUES = Yield.LAYER | Yield.SUM
"""What is worth passing to a layer. A product waits only within a sum."""


@dataclass(eq=False)
class Source:
    """An expression whose value may wait. It is let wait only if something takes it so."""

    yields: Yield
    inputs: list["Source"] = field(default_factory=list)
    is_taken: bool = False
    passes: Yield = NOTHING
    """What its inputs may leave waiting in it, if it reaches a norm."""


def take(sources: Iterable[Source], kinds: Yield) -> None:
    queue = [(source, kinds) for source in sources]
    for source, wanted in queue:
        if source.yields & wanted:
            source.is_taken = True
            if wanted & Yield.SUM:
                queue += [(operand, source.passes) for operand in source.inputs]
                source.passes = NOTHING


def may_wait(sources: Iterable[Source]) -> bool:
    return any(source.is_taken for source in sources)


class Flow(NamedTuple):
    node: ast.expr
    sources: list[Source]


class Held(NamedTuple):
    """The one variable whose value may be waiting, and others that may name the same sum."""

    name: str
    sources: list[Source]
    aliases: frozenset[str] = frozenset()


class Choice(ast.expr):
    """A place whose code depends on whether values wait, which is known only at the end."""

    _fields = ()
    routed: ast.expr
    plain: Any
    """The code if nothing waits here, or `None` for `routed` with its result forced."""
    source: Source


def runtime(name: str, at: ast.AST, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    callee = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(callee, list(args), list(keywords)), at)


def choice(routed: ast.Call, plain: Any, source: Source) -> Flow:
    node = ast.copy_location(Choice(), routed)
    node.routed, node.plain, node.source = routed, plain, source
    return Flow(node, [source])


def value_uses(node: ast.AST, name: str) -> int:
    """How often a variable is used for more than its shape and type.

    A fused result stands in for those, so they count too if the result may change its shape.
    """
    uses, asks, may_reshape = 0, 0, False
    for part in ast.walk(node):
        match part:
            case ast.Name(found, ast.Load()) if found == name:
                uses += 1
            case ast.Attribute(ast.Name(found), field) if found == name and field in METADATA:
                asks += 1
            case ast.Attribute(attr=method) if method.endswith("_"):
                may_reshape = True
            case ast.Call(ast.Attribute(attr=method), [ast.Name(found)]) if found == name:
                asks += method in ("reshape_as", "type_as", "view_as")
    return uses if may_reshape else uses - asks


class Router:
    """Rewrites the expressions of one statement, in the order of their evaluation.

    The held variable is passed on as it is only if nothing that acts comes before its first use.
    """

    def __init__(
        self, names: Names, effects: Effects, held: Held | None, is_last_use: bool = False
    ) -> None:
        self.names, self.effects, self.held, self.is_last_use = names, effects, held, is_last_use
        self.effect = Effect.NONE
        """What the statement has done before it took the held value."""
        self.has_taken = False
        self._may_take = held is not None

    def _note(self, effect: Effect) -> None:
        if not self.has_taken:
            self.effect = max(self.effect, effect)
            self._may_take &= effect < Effect.ACTS

    def _is_held(self, node: ast.AST) -> bool:
        return self.held is not None and getattr(node, "id", None) == self.held.name

    def flow(self, node: ast.expr) -> Flow:
        """`node`, for a place that can take a waiting value."""
        match node:
            case ast.Name(name) if self._may_take and self.held and name == self.held.name:
                self.has_taken, self._may_take = True, False
                shared = node if self.is_last_use else runtime("share", node, node)
                return Flow(shared, self.held.sources)
            case ast.BinOp(_, ast.Add(), _):
                return self._sum(node)
            case ast.BinOp(_, ast.Mult(), _):
                return self._product(node)
            case ast.Call() if (routed := self._call(node)) is not None:
                return routed
        return Flow(self._parts(node), [])

    def value(self, node: ast.expr) -> ast.expr:
        """`node`, for a place that needs its value."""
        return self._parts(node) if isinstance(node, ast.Name) else self.flow(node).node

    def _parts(self, node: Any) -> Any:
        if self._is_held(node) and isinstance(node.ctx, ast.Load):
            self._may_take = False
            return runtime("force", node, node) if self.has_taken else node
        effect = self.effects.own(node)
        if isinstance(node, (*_UNORDERED, *_COMPREHENSIONS)):
            mentions = any(map(self._is_held, ast.walk(node)))
            self._note(Effect.ACTS if mentions else self.effects.total(node))
        for name, child in ast.iter_fields(node):
            children = child if isinstance(child, list) else [child]
            for index, part in enumerate(children):
                if isinstance(part, ast.expr):
                    children[index] = self.value(part)
                elif isinstance(part, ast.keyword | ast.comprehension):
                    self._parts(part)
            setattr(node, name, children if isinstance(child, list) else children[0])
        self._note(effect)
        return node

    def _beside(self, first: Flow, others: list[Any], kinds: Yield) -> Flow:
        """`first`, taken if it can wait while `others` are evaluated. If not, it has no sources."""
        effect = max(map(self.effects.total, others), default=Effect.NONE)
        if effect == Effect.ACTS:
            return Flow(self._forced(first), [])
        take(first.sources, kinds)
        if effect == Effect.READS and first.sources:
            return Flow(self._guarded("stateless", first), first.sources)
        return first

    def _guarded(self, name: str, flow: Flow, *more: ast.expr) -> ast.expr:
        routed = runtime(name, flow.node, flow.node, *more)
        return choice(routed, flow.node, Source(NOTHING, flow.sources)).node

    def _forced(self, flow: Flow) -> ast.expr:
        # Any other expression has this one use, and so is left to close itself.
        is_variable = self.held is not None and flow.sources is self.held.sources
        return self._guarded("force", flow) if is_variable else flow.node

    def side_callee(self, node: ast.expr) -> ast.expr | None:
        """The callee, if `node` may be a shortcut: a layer called on another variable."""
        match node:
            case ast.Call(ast.Attribute() | ast.Name() as callee, [ast.Name() as x], []):
                is_layer = self.effects.is_lookup(callee) and self.names.resolve(callee) is UNKNOWN
                return callee if is_layer and not self._is_held(x) else None
        return None

    def operands(self, first: Flow, right: ast.expr) -> tuple[Flow, Flow]:
        """The two sides of an add."""
        if first.sources and (callee := self.side_callee(right)) is not None:
            take(first.sources, Yield.LAYER)
            left = Flow(self._guarded("before", first, callee), first.sources)
        else:
            left = self._beside(first, [right], Yield.LAYER)
        second = self.flow(right)
        take(second.sources, Yield.LAYER)
        return left, second

    def _sum(self, node: ast.BinOp) -> Flow:
        if self._may_take and self._is_held(node.left) and not self.is_last_use:
            # The right side may be the first to need this value, as in `x + f(norm(x))`.
            assert self.held is not None
            is_used_again = any(map(self._is_held, ast.walk(node.right)))
            if is_used_again:
                second = self.flow(node.right)
                self._note(Effect.ACTS)
                take(second.sources, Yield.LAYER)
                shared = self._guarded("share", Flow(node.left, self.held.sources))
                return self._added(node, shared, second, self.held.sources)
        if self.held is not None and getattr(node.left, "id", None) in self.held.aliases:
            second = self.flow(node.right)
            self._note(Effect.ACTS)
            take(second.sources, Yield.LAYER)
            return self._added(node, node.left, second, self.held.sources)
        first, second = self.operands(self.flow(node.left), node.right)
        self._note(Effect.READS)
        return self._added(node, first.node, second, first.sources)

    def _added(self, node: ast.BinOp, left: ast.expr, second: Flow, sources: list[Source]) -> Flow:
        inputs = [*sources, *second.sources]
        follows_layer = any(source.yields & Yield.LAYER for source in inputs)
        plain = ast.copy_location(ast.BinOp(left, node.op, second.node), node)
        yields = VALUES if follows_layer else Yield.SUM
        source = Source(yields, inputs, passes=Yield.PRODUCT)
        return choice(runtime("add", node, left, second.node), plain, source)

    def _product(self, node: ast.BinOp) -> Flow:
        first, factor = self.flow(node.left), _one_plus(node.right)
        if factor and first.sources and self.effects.total(node.right) < Effect.ACTS:
            left = self._beside(first, [node.right], Yield.LAYER).node
            scale, *rest = factor
            routed = runtime("modulate", node, left, self.value(scale), *map(self.value, rest))
            return choice(routed, None, Source(Yield.LAYER, first.sources))
        left, right = self._forced(first), self.value(node.right)
        self._note(Effect.READS)
        plain = ast.copy_location(ast.BinOp(left, node.op, right), node)
        return choice(runtime("multiply", node, left, right), plain, Source(Yield.PRODUCT))

    def _call(self, node: ast.Call) -> Flow | None:
        callee, effect = node.func, self.effects.own(node)
        if self.is_method(node):
            assert isinstance(callee, ast.Attribute)
            owner = self._beside(self.flow(callee.value), [*node.args, *node.keywords], Yield.LAYER)
            callee.value = owner.node
            self._arguments(node, 0)
            self._note(effect)
            if not owner.sources:
                return Flow(node, [])
            name = ast.Constant(callee.attr)
            routed = runtime("method", node, callee.value, name, *node.args, keywords=node.keywords)
            return choice(routed, node, Source(VALUES, owner.sources, passes=Yield.SUM))
        if not self.may_be_layer(node):
            return None
        if not self.effects.is_lookup(callee) or any(map(self._is_held, ast.walk(callee))):
            node.func = self.value(callee)
        first = Flow(node.args[0], [])
        if not isinstance(first.node, ast.Starred):
            first = self.flow(first.node)
            others = [*node.args[1:], *node.keywords]
            node.args[0] = self._beside(first, others, VALUES).node
        self._arguments(node, int(not isinstance(first.node, ast.Starred)))
        self._note(Effect.ACTS)
        routed = runtime("call", node, node.func, *node.args, keywords=node.keywords)
        return choice(routed, None, Source(VALUES))

    def _arguments(self, node: ast.Call, first: int) -> None:
        node.args[first:] = map(self.value, node.args[first:])
        for keyword in node.keywords:
            self._parts(keyword)

    def is_method(self, node: ast.Call) -> bool:
        """Whether `node` may call a method of a tensor that a waiting value can take."""
        match node.func:
            case ast.Attribute(ast.Name() | ast.Call() | ast.BinOp() as owner, name):
                is_super = isinstance(owner, ast.Call) and getattr(owner.func, "id", "") == "super"
                is_other = is_super or self.names.is_self(owner)
                is_value = not is_other and self.names.resolve(owner) is UNKNOWN
                return is_value and name in known.METHODS
        return False

    def may_be_layer(self, node: ast.Call) -> bool:
        if not node.args:
            return False
        if isinstance(node.args[0], _NEVER_INPUTS):
            return self.names.resolve(node.func) is torch.cat
        match node.func:
            case ast.Attribute(owner, name) if self.names.resolve(owner) is UNKNOWN:
                is_data = name in _NEVER_LAYERS or name in METADATA
                return self.names.is_self(owner) or not is_data
            case ast.Attribute(owner, name) if isinstance(self.names.resolve(owner), ModuleType):
                if name in known.FUNCTION_NAMES:
                    return True
        found = self.names.resolve(node.func)
        if found is UNKNOWN or isinstance(found, nn.Module) or id(found) in known.FUNCTIONS:
            return True
        return isinstance(found, FunctionType) and known.may_rewrite(found)


def _one_plus(node: ast.expr) -> list[ast.expr] | None:
    """The arguments of `runtime.modulate`, if `node` is `1 + scale` or a slice of that."""
    match node:
        case ast.Subscript(whole, index) if (found := _one_plus(whole)) and len(found) == 3:
            indexer = ast.Attribute(ast.Name(RUNTIME, ast.Load()), "INDEX", ast.Load())
            return [*found, ast.copy_location(ast.Subscript(indexer, index, ast.Load()), node)]
        case ast.BinOp(ast.Constant(1) as one, ast.Add(), scale):
            return [scale, one, ast.Constant(True)]
        case ast.BinOp(scale, ast.Add(), ast.Constant(1) as one):
            return [scale, one, ast.Constant(False)]
    return None


class Chooser(ast.NodeTransformer):
    """Replaces each `Choice` by the cheapest code that is right."""

    def visit_Choice(self, node: Choice) -> Any:
        source, routed = node.source, node.routed
        assert isinstance(routed, ast.Call) and isinstance(routed.func, ast.Attribute)
        if source.is_taken:
            return self.visit(routed)
        if node.plain is not None and not may_wait(source.inputs):
            return self.visit(node.plain)
        if source.yields:
            return runtime("force", routed, self.visit(routed))
        return self.visit(routed)

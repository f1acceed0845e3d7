"""Following a layer's output through a method, for as long as nothing else can see it.

The walk rewrites the calls on the way into those of `pending`, and keeps all control flow. What the
names stand for now only picks the places: the rewritten method is right whatever they come to be.
"""

import ast
import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from normkit.torch._convert import pending
from normkit.torch._convert.source import RUNTIME
from normkit.torch._scope import OPAQUE, VARIABLE, Scope
from normkit.torch._source import parse


class Role(enum.Enum):
    START = enum.auto()
    PASS = enum.auto()
    ADD = enum.auto()
    END = enum.auto()
    UNKNOWN = enum.auto()
    OTHER = enum.auto()


@dataclass(eq=False)
class Chain:
    """One call's output, and where it goes."""

    start: Any
    end: Any = None
    adds: bool = False
    is_certain: bool = True
    """Whether it reaches `end` on every path, and nothing else does."""


class _Held(NamedTuple):
    """A local variable whose value may be waiting."""

    name: str
    chains: list[Chain]


# An expression, and its chains if its value may be waiting.
_Flow = tuple[ast.expr, list[Chain] | None]

_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_READS_LOCALS = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_CONTEXTS = (torch.autocast, torch.no_grad, torch.enable_grad, torch.set_grad_enabled)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def follow(
    module: nn.Module, function: FunctionType, role: Callable[[Any], Role]
) -> tuple[ast.FunctionDef, list[Chain]] | None:
    """The rewritten method and its chains, or `None` if it cannot be followed."""
    code, tree = function.__code__, parse(function)
    if tree is None or code.co_flags & _SUSPENDS or _READS_LOCALS.intersection(code.co_names):
        return None
    scope = Scope(module, function)
    for node in ast.walk(tree):
        name = getattr(node, "id", None) or getattr(node, "attr", "")
        rebinds = name == scope.self_name and not isinstance(getattr(node, "ctx", None), ast.Load)
        if rebinds or (name.startswith("__") and not name.endswith("__")):
            return None
    walker = _Walker(scope, tree, role)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    tree.body = walker.closed(tree.body, set(parameters))
    return tree, walker.chains


def _runtime(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())


def _call(name: str, at: ast.AST, *args: ast.expr, keywords: Any = ()) -> ast.expr:
    return ast.copy_location(ast.Call(_runtime(name), list(args), list(keywords)), at)


def _assign(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == name]


class _Walker:
    def __init__(self, scope: Scope, tree: ast.FunctionDef, role: Callable[[Any], Role]) -> None:
        code, nodes = scope.function.__code__, list(ast.walk(tree))
        self.scope, self.role = scope, role
        self.chains: list[Chain] = []
        self.names = [node for node in nodes if isinstance(node, ast.Name)]
        deleted = {name.id for name in self.names if isinstance(name.ctx, ast.Del)}
        self.holdable = set(code.co_varnames) - set(code.co_cellvars) - deleted
        self.updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
        self.loops = 0

    def closed(self, body: list[ast.stmt], bound: set[str]) -> list[ast.stmt]:
        """A block after which nothing waits."""
        done, held = self.block(body, None, set(bound))
        return done + self.release(held, body[-1]) if body else done

    def release(self, held: _Held | None, at: ast.AST) -> list[ast.stmt]:
        if held is None:
            return []
        return [_assign(held.name, self.forced((ast.Name(held.name, ast.Load()), held[1])), at)]

    def block(
        self, body: list[ast.stmt], held: _Held | None, bound: set[str]
    ) -> tuple[list[ast.stmt], _Held | None]:
        done: list[ast.stmt] = []
        for statement in body:
            if held is not None and (callee := self.passes_by(statement, held.name)):
                value = _call("before", statement, callee, ast.Name(held.name, ast.Load()))
                done += [_assign(held.name, value, statement), statement]
                continue
            if held is not None and not self.continues(statement, held.name):
                done += self.release(held, statement)
                held = None
            statement, held = self.statement(statement, held, bound)
            done.append(statement)
        return done, held

    def passes_by(self, statement: ast.stmt, name: str) -> ast.expr | None:
        """The callee, if `statement` is a call that leaves the variable alone, like a shortcut."""
        match statement:
            case ast.Assign([ast.Name()], value) if not _mentions(statement, name):
                return self.side_callee(value)
        return None

    def side_callee(self, node: ast.expr) -> ast.expr | None:
        match node:
            case ast.Call(callee, [ast.Name()], []) if self.scope.is_inert(callee):
                found = self.scope.resolve(callee)
                return callee if found is None or isinstance(found, nn.Module) else None
        return None

    def continues(self, statement: ast.stmt, name: str) -> bool:
        """Whether `statement` uses the variable first of all, and for the last time."""
        mentions = _mentions(statement, name)
        match statement:
            case ast.If(test):
                return self.scope.is_inert(test) and not _mentions(test, name)
            case ast.AugAssign(ast.Name(target), ast.Add(), value) if target == name:
                return len(mentions) == 1 and self.is_operand(value)
            case ast.Expr(ast.Call() as call) if len(mentions) == 1:
                parts = self.parts(call)
                return parts is not None and parts[1] is mentions[0] and self.is_step(call)
            case ast.Return(value) if value is not None:
                return len(mentions) == 1 and self.leads(value, name)
            case ast.Assign([ast.Name(target)], value) if self.leads(value, name):
                if target == name:
                    return len(mentions) == 2
                return len(mentions) == 1 and not self.is_read_after(mentions[0])
        return False

    def is_read_after(self, use: ast.Name) -> bool:
        return self.loops > 0 or any(
            name.id == use.id
            and (isinstance(name.ctx, ast.Load) or name in self.updated)
            and (name.lineno, name.col_offset) > (use.lineno, use.col_offset)
            for name in self.names
        )

    def leads(self, node: ast.expr, name: str) -> bool:
        """Whether `flow` gets to the variable before anything that could disturb a norm runs."""
        match node:
            case ast.Name(found):
                return found == name
            case ast.BinOp(left, ast.Add(), right):
                return self.leads(left, name) or (
                    self.scope.is_inert(left) and self.leads(right, name)
                )
            case ast.Call(callee) if not self.scope.is_inert(callee):
                return self.leads(callee, name)
            case ast.Call(args=[first, *_]) | ast.Tuple([first, *_]) | ast.BinOp(first):
                return self.leads(first, name)
            case ast.Attribute(first) | ast.Subscript(first):
                return self.leads(first, name)
        return False

    def is_operand(self, node: ast.expr) -> bool:
        return self.scope.is_inert(node) or self.side_callee(node) is not None

    def statement(
        self, node: ast.stmt, held: _Held | None, bound: set[str]
    ) -> tuple[ast.stmt, _Held | None]:
        match node:
            case ast.If():
                return node, self.branches(node, held, bound)
            case ast.Assign([ast.Name(name)], value):
                bound.add(name)
                node.value, chains = self.flow(value, held)
                if chains is not None and name in self.holdable:
                    return node, _Held(name, chains)
                node.value = self.forced((node.value, chains))
            case ast.AugAssign(value=value) if held is not None:
                left = self.beside(ast.Name(held.name, ast.Load()), value)
                self.add(held.chains)
                total = _call("feed", node, _runtime("iadd"), left, value)
                return _assign(held.name, total, node), held
            case ast.Expr(ast.Call() as call) if held is not None:
                value, chains = self.step(
                    "change", call, (ast.Name(held.name, ast.Load()), held[1])
                )
                for chain in held.chains:
                    chain.is_certain = False
                rest = None if chains is None else _Held(held.name, chains)
                return _assign(held.name, value, node), rest
            case ast.Return(value) | ast.Assign(value=value) | ast.AugAssign(value=value) if value:
                node.value = self.forced(self.flow(value, held))
            case ast.Expr(value) | ast.AnnAssign(value=value) if value:
                node.value = self.forced(self.flow(value, None))
            case ast.For() | ast.While():
                self.loops += 1
                node.body = self.closed(node.body, bound)
                self.loops -= 1
            case ast.With(items):
                # Another context may swallow an error, and so leave a variable waiting.
                holdable, contexts = self.holdable, [item.context_expr for item in items]
                found = [self.scope.resolve(getattr(c, "func", c)) for c in contexts]
                if not all(any(context is known for known in _CONTEXTS) for context in found):
                    self.holdable = set()
                node.body = self.closed(node.body, bound)
                self.holdable = holdable
        return node, None

    def branches(self, node: ast.If, held: _Held | None, bound: set[str]) -> _Held | None:
        taken, ends = self.outcome(node.test), []
        for body, runs in ((node.body, taken is not False), (node.orelse, taken is not True)):
            names = set(bound)
            body[:], end = self.block(body, held if runs or not held else _Held(held[0], []), names)
            ends.append((body, end, names, runs))
        bound |= ends[0][2] & ends[1][2]
        name = next((end.name for _, end, _, _ in ends if end and end.name in bound), None)
        chains: list[Chain] = []
        sources = 0
        for body, end, _, runs in ends:
            sources += runs
            if end is not None and end.name == name:
                chains += [chain for chain in end.chains if runs and chain not in chains]
            else:
                body += self.release(end, node)
        for chain in chains if sources > 1 else ():
            chain.is_certain &= all(end and chain in end.chains for _, end, _, _ in ends)
        return None if name is None else _Held(name, chains)

    def outcome(self, test: ast.expr) -> bool | None:
        """Whether an optional layer is there, if that is what `test` asks."""
        match test:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as relation], [ast.Constant(None)]):
                found = self.scope.resolve(left)
                if isinstance(found, nn.Module) or (found is None and self.role(None) is Role.PASS):
                    return (found is None) == isinstance(relation, ast.Is)
        return None

    def forced(self, flow: _Flow) -> ast.expr:
        node, chains = flow
        for chain in chains or ():
            chain.is_certain = False
        return node if chains is None else ast.Call(_runtime("force"), [node], [])

    def flow(self, node: ast.expr, held: _Held | None) -> _Flow:
        match node:
            case ast.Name(name) if held is not None and name == held.name:
                return node, held.chains
            case ast.BinOp(left, ast.Add(), right):
                return self.sum(node, self.flow(left, held), right, held)
            case ast.Call() if parts := self.parts(node):
                return self.call(node, self.flow(parts[1], held), held)
        if not isinstance(node, _OWN_SCOPE):
            self.settle_children(node, held)
        return node, None

    def settle_children(
        self, node: ast.AST, held: _Held | None, but: ast.AST | None = None
    ) -> None:
        def settled(child: Any) -> Any:
            if isinstance(child, ast.keyword):
                self.settle_children(child, held)
            is_new = isinstance(child, ast.expr) and child is not but
            return self.forced(self.flow(child, held)) if is_new else child

        for field, child in ast.iter_fields(node):
            setattr(
                node, field, list(map(settled, child)) if type(child) is list else settled(child)
            )

    def sum(self, node: ast.BinOp, first: _Flow, right: ast.expr, held: _Held | None) -> _Flow:
        left, chains = first
        if chains is not None and self.is_operand(right):
            left = self.beside(left, right)
        else:
            left = self.forced(first)
            right, chains = self.flow(right, held)
        if chains is None:
            node.left, node.right = left, right
            return node, None
        self.add(chains)
        return _call("add", node, left, right), chains

    def beside(self, value: ast.expr, operand: ast.expr) -> ast.expr:
        callee = self.side_callee(operand)
        return value if callee is None else _call("before", operand, callee, value)

    def add(self, chains: list[Chain]) -> None:
        for chain in chains:
            chain.adds = True

    def parts(self, node: ast.Call) -> tuple[ast.expr, ast.expr, list[ast.expr]] | None:
        """The callee, its input and its other arguments. A tensor's method counts as a function."""
        match node:
            case ast.Call(ast.Attribute(owner, name)) if name in pending.METHODS:
                found = self.scope.resolve(owner)
                if found is VARIABLE or isinstance(owner, ast.Call | ast.BinOp):
                    callee = ast.Subscript(_runtime("METHODS"), ast.Constant(name), ast.Load())
                    return callee, owner, node.args
        if node.args and not isinstance(node.args[0], ast.Starred):
            return node.func, node.args[0], node.args[1:]
        return None

    def callee(self, node: ast.Call) -> Any:
        parts = self.parts(node)
        if parts and parts[0] is not node.func and isinstance(node.func, ast.Attribute):
            return pending.METHODS[node.func.attr]
        found = self.scope.resolve(node.func)
        return VARIABLE if found is OPAQUE and isinstance(node.func, ast.Subscript) else found

    def is_step(self, node: ast.Call) -> bool:
        """Whether the call may take a waiting value."""
        parts = self.parts(node)
        return (
            parts is not None
            and self.role(self.callee(node)) not in (Role.START, Role.OTHER)
            and (parts[0] is not node.func or self.scope.is_inert(node.func))
            and all(map(self.scope.is_inert, parts[2]))
            and all(keyword.arg and self.scope.is_inert(keyword.value) for keyword in node.keywords)
        )

    def step(self, function: str, node: ast.Call, first: _Flow) -> _Flow:
        parts, callee, (value, chains) = self.parts(node), self.callee(node), first
        assert parts is not None
        assert chains is not None
        role = self.role(callee)
        call = _call(function, node, parts[0], value, *parts[2], keywords=node.keywords)
        if role is Role.ADD:
            self.add(chains)
        if role in (Role.ADD, Role.PASS):
            return call, chains
        for chain in chains:
            chain.is_certain &= chain.end is None
            chain.end = callee
        return self.forced((call, [])), None

    def call(self, node: ast.Call, first: _Flow, held: _Held | None) -> _Flow:
        if first[1] is not None and self.is_step(node):
            return self.step("feed", node, first)
        parts, callee, value = self.parts(node), self.callee(node), self.forced(first)
        assert parts is not None
        if parts[0] is not node.func and isinstance(node.func, ast.Attribute):
            node.func.value = value
            self.settle_children(node, None, but=node.func)
            return node, None
        node.args[0] = value
        self.settle_children(node, held, but=value)
        if self.role(callee) not in (Role.START, Role.UNKNOWN):
            return node, None
        self.chains.append(Chain(callee))
        return _call("begin", node, node.func, *node.args, keywords=node.keywords), self.chains[-1:]

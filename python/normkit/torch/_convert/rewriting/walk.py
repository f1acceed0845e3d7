"""Following a waiting value through a function's statements, while nothing else can see it.

All control flow stays. What the names stand for now only picks the places: the rewritten function
is right whatever they come to be.
"""

import ast
import inspect
from typing import Any

import torch

from normkit.torch._convert.rewriting.effects import Effect, Effects
from normkit.torch._convert.rewriting.liveness import Liveness
from normkit.torch._convert.rewriting.routing import (
    NOTHING,
    RUNTIME,
    VALUES,
    Chooser,
    Flow,
    Held,
    Router,
    Source,
    Yield,
    choice,
    may_wait,
    runtime,
    take,
    value_uses,
)
from normkit.torch._scope import Names
from normkit.torch._source import codes, parse

_READS_LOCALS = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_CONTEXTS = (torch.autocast, torch.no_grad, torch.enable_grad, torch.set_grad_enabled)


def obstacle(function: Any) -> str | None:
    """Why a function cannot be followed."""
    if parse(function) is None:
        return "has no source"
    if function.__code__.co_flags & _SUSPENDS:
        return "is a generator"
    if any(_READS_LOCALS.intersection(code.co_names) for code in codes(function.__code__)):
        return "reads its own variables by name"
    return None


def follow(names: Names, is_open: bool) -> tuple[ast.FunctionDef, bool]:
    """The rewritten function, and whether it has a use for an input that is waiting.

    An open function may be given a waiting value as its first input, and may return one.
    """
    tree = parse(names.function)
    assert tree is not None
    code, given = names.function.__code__, Source(VALUES)
    walker = _Walker(names, tree, is_open)
    first = int(names.owner is not None)
    held = None
    if is_open and first < code.co_argcount and code.co_varnames[first] in walker.holdable:
        held = Held(code.co_varnames[first], [given])
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    tree.body = walker.closed(tree.body, held, walker.liveness.bits(parameters))
    return _Finisher().visit(tree), given.is_taken


class _Guard(ast.stmt):
    """A statement that is needed only if one of its sources is let wait."""

    _fields = ()
    statement: ast.stmt
    sources: list[Source]


class _Finisher(Chooser):
    def visit__Guard(self, node: _Guard) -> ast.stmt:
        is_needed = may_wait(node.sources)
        return self.visit(node.statement) if is_needed else ast.copy_location(ast.Pass(), node)


def _load(name: str, at: ast.AST) -> ast.Name:
    return ast.copy_location(ast.Name(name, ast.Load()), at)


def _assign(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _guard(name: str, sources: list[Source], function: str, at: ast.AST, *more: Any) -> ast.stmt:
    """`if is_waiting(name): name = function(name, *more)`, with no call for the test."""
    module = ast.Name(RUNTIME, ast.Load())
    waiting = ast.Attribute(module, "Waiting", ast.Load())
    test = runtime("is_instance", at, _load(name, at), waiting)
    change = _assign(name, runtime(function, at, _load(name, at), *more), at)
    guard = ast.copy_location(_Guard(), at)
    guard.statement, guard.sources = ast.copy_location(ast.If(test, [change], []), at), sources
    return guard


def _mentions(node: ast.AST, names: Any) -> list[ast.Name]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names]


def _release(held: Held | None, at: ast.AST, but: Any = ()) -> list[ast.stmt]:
    if held is None:
        return []
    names = [name for name in (held.name, *sorted(held.aliases)) if name not in but]
    return [_guard(name, held.sources, "force", at) for name in names]


def _staying(aliases: Any) -> list[Source]:
    """Aliases are forced by the held name's guards, which must therefore stay."""
    return [Source(NOTHING, [], is_taken=True)] if aliases else []


_Step = tuple[list[ast.stmt], Held | None]


class _Walker:
    def __init__(self, names: Names, tree: ast.FunctionDef, is_open: bool) -> None:
        code = names.function.__code__
        self.names, self.is_open = names, is_open
        self.effects, self.liveness = Effects(names), Liveness(tree)
        unsettled = {names.self_name, *code.co_cellvars}
        for node in ast.walk(tree):
            if isinstance(node, ast.expr):
                self.effects.total(node)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                unsettled.add(node.id)
            elif isinstance(node, ast.NamedExpr):
                unsettled.add(node.target.id)
            elif isinstance(node, ast.ExceptHandler):
                unsettled.add(node.name)
            elif isinstance(node, ast.comprehension):
                # Python 3.12 gives a comprehension no scope of its own, and so no cells.
                unsettled.update(name.id for name in _mentions(node.target, code.co_varnames))
        self.holdable = set(code.co_varnames) - unsettled
        self.bound = 0
        """The variables that have a value on every path to here."""

    def router(self, held: Held | None = None, is_last_use: bool = False) -> Router:
        return Router(self.names, self.effects, held, is_last_use)

    def closed(self, body: list[ast.stmt], held: Held | None, bound: int) -> list[ast.stmt]:
        """A block after which nothing waits."""
        before, self.bound = self.bound, bound
        done, held = self.block(body, held)
        self.bound = before
        return done + _release(held, body[-1]) if body else done

    def block(self, body: list[ast.stmt], held: Held | None) -> _Step:
        done: list[ast.stmt] = []
        for statement in body:
            guards, held = self.settle_aliases(statement, held)
            statements, held = self.statement(statement, held)
            done += [*guards, *statements]
        return done, held

    def settle_aliases(self, node: ast.stmt, held: Held | None) -> _Step:
        """Forces the other names of a sum, as far as `node` itself uses them."""
        if held is None or not held.aliases:
            return [], held
        mentions = _mentions(getattr(node, "test", node), held.aliases)
        match node:
            case ast.Assign(value=ast.BinOp(left, ast.Add())) | ast.Return(
                ast.BinOp(left, ast.Add())
            ):
                # The add forces this itself, after its right side has had the chance to fuse it.
                mentions = [name for name in mentions if name is not left]
        used = {name.id for name in mentions}
        guards = [_guard(name, held.sources, "force", node) for name in sorted(used)]
        return guards, held._replace(aliases=held.aliases - used)

    def statement(self, node: ast.stmt, held: Held | None) -> _Step:
        step = None if held is None else self.pass_by(node, held)
        match node:
            case _ if step is not None:
                pass
            case ast.If():
                step = self.branches(node, held)
            case ast.For():
                step = self.loop(node, held)
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Return() | ast.Expr():
                step = self.simple(node, held)
            case _:
                self.compound(node)
                step = [*_release(held, node), node], None
        for target in node.targets if isinstance(node, ast.Assign) else ():
            parts = getattr(target, "elts", [target])
            self.bound |= self.liveness.bits(part.id for part in parts if type(part) is ast.Name)
        return step

    def pass_by(self, node: ast.stmt, held: Held) -> _Step | None:
        """A statement that the held value outlasts, if `node` is one."""
        match node:
            case ast.Assign([ast.Name(alias)], ast.Name(name)) if name == held.name != alias:
                if alias not in self.holdable:
                    return None
                aliases = held.aliases
                if not self.liveness.is_read_after(node, name):
                    return [node], Held(alias, held.sources, aliases)
                shared = _guard(name, held.sources, "share", node)
                return [shared, node], held._replace(aliases=aliases | {alias})
            case ast.Pass() | ast.Expr(ast.Constant()):
                return [node], held
            case ast.Assign(targets, value) if not _mentions(node, [held.name]):
                parts = [part for target in targets for part in getattr(target, "elts", [target])]
                if not parts or not all(isinstance(part, ast.Name) for part in parts):
                    return None
                if (callee := self.router(held).side_callee(value)) is not None:
                    # The call's own result cannot be held too, so the sooner need decides.
                    if not self.liveness.comes_first(node, held.name, parts[0].id):
                        return None
                    node.value = self.router().value(value)
                    return [_guard(held.name, held.sources, "before", node, callee), node], held
                if self.effects.total(value) < Effect.ACTS and not isinstance(value, ast.BinOp):
                    return [*self.protect(held, self.effects.total(value), node), node], held
        return None

    def protect(self, held: Held, effect: Effect, at: ast.AST) -> list[ast.stmt]:
        return [_guard(held.name, held.sources, "stateless", at)] if effect else []

    def simple(self, node: Any, held: Held | None) -> _Step:
        if node.value is None:
            return [*_release(held, node), node], None
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        is_named = len(targets) == 1 and isinstance(targets[0], ast.Name)
        target = targets[0].id if is_named and targets[0].id in self.holdable else None
        if held is not None:
            step = self.change(node, held, target)
            if step is not None:
                return step
            others = [part for part in targets if part and not is_named]
            if isinstance(node, ast.AugAssign) or any(
                _mentions(part, [held.name]) for part in others
            ):
                statements, rest = self.simple(node, None)
                return [*_release(held, node), *statements], rest
        if isinstance(node, ast.AugAssign):
            target = None
        router = self.router(held, held is not None and self.is_last_use(node, held, target))
        node.value, sources = router.flow(node.value)
        if isinstance(node, ast.Return) and self.is_open:
            take(sources, VALUES)
        elif target is None and held is not None and sources is held.sources:
            node.value = runtime("force", node, node.value)
        rest = Held(target, sources) if target and sources else None
        if held is None or not router.has_taken:
            return [*_release(held, node), node], rest
        before = self.protect(held, router.effect, node)
        stale = {held.name, *held.aliases} - {target}
        stale = {name for name in stale if self.liveness.is_read_after(node, name)}
        if rest is None:
            after = [_guard(name, held.sources, "force", node) for name in sorted(stale)]
            return [*before, node, *after], None
        return [*before, node], Held(rest.name, [*sources, *_staying(stale)], frozenset(stale))

    def is_last_use(self, node: Any, held: Held, target: str | None) -> bool:
        is_gone = target == held.name or not self.liveness.is_read_after(node, held.name)
        return is_gone and value_uses(node.value, held.name) == 1

    def change(self, node: ast.stmt, held: Held, target: str | None) -> _Step | None:
        """A statement that changes the held value in place, if `node` is one."""
        name = held.name
        if len(_mentions(node, [name])) != 1:
            return None
        router, value = self.router(), Flow(_load(name, node), held.sources)
        match node:
            case ast.AugAssign(_, ast.Add(), other) if target == name:
                if self.effects.total(other) == Effect.ACTS and not router.side_callee(other):
                    return None
                left, right = router.operands(value, other)
                routed = runtime("add_in_place", node, left.node, right.node)
            case ast.Expr(ast.Call(callee, args, keywords) as call):
                is_method = router.is_method(call)
                first = callee.value if is_method else args[0] if args else None  # type: ignore[attr-defined]
                others = [*args[not is_method :], *keywords]
                if getattr(first, "id", None) != name or any(map(self.effects.total, others)):
                    return None
                if is_method:
                    args = [first, ast.Constant(callee.attr), *args]  # type: ignore[attr-defined,list-item]
                elif router.may_be_layer(call) and self.effects.is_lookup(callee):
                    args = [callee, *args]
                else:
                    return None
                take(held.sources, Yield.LAYER)
                function = "change_by_method" if is_method else "change"
                routed = runtime(function, node, *args, keywords=keywords)
            case _:
                return None
        result, sources = choice(routed, None, Source(Yield.LAYER, held.sources))
        return [_assign(name, result, node)], Held(
            name, [*sources, *_staying(held.aliases)], held.aliases
        )

    def branches(self, node: ast.If, held: Held | None) -> _Step:
        before: list[ast.stmt] = []
        if held is not None:
            effect = self.effects.total(node.test)
            if effect == Effect.ACTS or _mentions(node.test, [held.name]):
                before, held = _release(held, node), None
            else:
                before = self.protect(held, effect, node)
        node.test = self.router().value(node.test)
        start, ends = self.bound, []
        for body in (node.body, node.orelse):
            self.bound = start
            leaves = bool(body) and isinstance(body[-1], ast.Return | ast.Raise)
            body[:], end = self.block(body, held)
            if not leaves:
                ends.append((body, end, self.bound))
        self.bound = -1
        for _, _, bound in ends:
            self.bound &= bound
        waiting = [end for _, end, _ in ends if end and self.outlasts(node, end.name)]
        name = waiting[0].name if waiting else None
        joined = [end for end in waiting if end.name == name]
        aliases = frozenset(
            alias for end in joined for alias in end.aliases if self.outlasts(node, alias)
        )
        for body, end, _ in ends:
            body += _release(end, node, (name, *aliases) if end in joined else ())
        sources = list(dict.fromkeys(source for end in joined for source in end.sources))
        return [*before, node], Held(name, sources, aliases) if name else None

    def outlasts(self, node: ast.stmt, name: str) -> bool:
        is_bound = bool(self.bound & self.liveness.bits([name]))
        return is_bound and self.liveness.is_read_after(node, name)

    def loop(self, node: ast.For, held: Held | None) -> _Step:
        """A value may wait from one round to the next, as it does in `nn.Sequential`."""
        name = self.carried(node)
        node.iter = self.router().value(node.iter)
        before = _release(held, node, [name] if held and not held.aliases else ())
        if name is None:
            node.body = self.closed(node.body, None, self.bound)
            node.orelse = self.closed(node.orelse, None, self.bound)
            return [*before, node], None
        entering, bound = Source(VALUES), self.bound
        node.body, end = self.block(node.body, Held(name, [entering]))
        self.bound = bound
        is_carried = end is not None and end.name == name and not end.aliases
        node.body += _release(end, node, [name] if is_carried else ())
        sources = end.sources if end and is_carried else []
        sources = [*sources, *(held.sources if held and held.name == name else [])]
        if entering.is_taken:
            take(sources, VALUES)
        entering.is_taken = True
        return [*before, node], Held(name, sources) if sources else None

    def carried(self, node: ast.For) -> str | None:
        """The variable that each round passes to a layer, if the loop is over the module's own."""
        items = node.iter
        match items:
            case ast.Call(ast.Name("enumerate"), [inner], []):
                items = inner
        match items:
            case ast.Call(ast.Attribute(inner, "values" | "items" | "children"), [], []):
                items = inner
        is_own = self.effects.is_lookup(items) and _mentions(items, [self.names.self_name])
        for statement in (node.body[-1], node.body[0]) if is_own and not node.orelse else ():
            match statement:
                case ast.Assign([ast.Name(name)]) if self.bound & self.liveness.bits([name]):
                    is_free = not _mentions(ast.Tuple([node.target, node.iter]), [name])
                    return name if is_free and name in self.holdable else None
        return None

    def compound(self, node: ast.AST) -> None:
        """No value waits into or out of these blocks, and within most, none across statements."""
        holdable, is_open = self.holdable, self.is_open
        if not isinstance(node, ast.While):
            self.is_open = False
            # Anything else may swallow an error, and so leave a variable waiting.
            contexts = [item.context_expr for item in getattr(node, "items", ())]
            found = [self.names.resolve(getattr(one, "func", one)) for one in contexts]
            if not (found and all(any(one is known for known in _CONTEXTS) for one in found)):
                self.holdable = set()
        if not isinstance(node, ast.ClassDef | ast.AsyncFunctionDef):
            for field in ("body", "orelse", "finalbody"):
                if getattr(node, field, None):
                    setattr(node, field, self.closed(getattr(node, field), None, self.bound))
            for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                self.compound(part)
        self.holdable, self.is_open = holdable, is_open

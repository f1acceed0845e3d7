"""What `runtime` will do with each norm, read from the rewritten code without running it."""

import ast
import inspect
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from normkit._native import is_idle_dropout, is_plain
from normkit.torch._activation import fuses
from normkit.torch._convert import classes, folded, known
from normkit.torch._convert.metaclass import original_class
from normkit.torch._convert.reporting import outcomes
from normkit.torch._convert.reporting.abstract import Machine, Paths
from normkit.torch._convert.reporting.outcomes import Outcome, Outcomes, fused_with, name_of
from normkit.torch._convert.rewriting import walk
from normkit.torch._convert.rewriting.rewritten import rewriting
from normkit.torch._convert.running import norms
from normkit.torch._convert.running.functions import is_in_place
from normkit.torch._convert.running.independence import is_independent
from normkit.torch._convert.running.routes import traits_of
from normkit.torch._scope import UNKNOWN, Names, is_data, own_methods

# Past these, a method's arguments count as unknown, and a call is not followed.
_MOST_VARIANTS, _DEEPEST = 4, 50


class _Wait(NamedTuple):
    """A value that may be waiting: a norm, a sum, or the output of a linear layer."""

    kind: str
    module: Any = None
    steps: tuple[str, ...] = ()
    owns_input: bool = False
    is_viewed: bool = False


def _each(value: Any) -> frozenset[_Wait | None]:
    return value if isinstance(value, Paths) else Paths([None])


class Forecast:
    def __init__(self, model: nn.Module) -> None:
        self.outcomes = Outcomes()
        self.layers_before: dict[int, list[nn.Module]] = {}
        """The layers that each norm folds into, by its `id`."""
        self.obstacles: dict[int, str] = {}
        """Why the code of a module is not followed, by its `id`."""
        self._results: dict[Any, Any] = {}
        self._trees: dict[int, ast.FunctionDef] = {}
        self._selves: list[nn.Module] = []
        converted = [module for module in model.modules() if classes.is_converted(module)]
        for is_forward in (True, False):
            for module in converted:
                self._begin(module, is_forward)

    def _begin(self, module: nn.Module, is_forward: bool) -> None:
        """Reads the methods that only the model's user, or code that is not followed, calls."""
        if classes.KEPT in vars(module):
            return
        if classes.hides_rewriting(module):
            why = f"{type(module).__name__}.forward was wrapped or replaced before `convert`"
            self.obstacles[id(module)] = why
            return
        unseen = [
            one for one in module.modules() if norms.is_norm(one) and not self.outcomes.of(one)
        ]
        for name, function in own_methods(original_class(type(module))):
            is_due = (name == "forward") == is_forward and name in vars(type(module))
            if is_due and not all(map(self.outcomes.of, unseen)):
                earlier, self.outcomes = self.outcomes, Outcomes()
                self.force(self._enter(function, module, [], {"**": UNKNOWN}))
                for norm in unseen:
                    earlier.of(norm)[:] = earlier.of(norm) or self.outcomes.of(norm)
                self.outcomes = earlier

    def _enter(self, function: Any, module: Any, args: list[Any], named: dict[str, Any]) -> Any:
        owner = None if module is None else type(module)
        found = rewriting(function, owner, True)
        first = args[0] if args else UNKNOWN
        if found is None or not found.takes_waiting:
            first = self.force(first)
        if found is None:
            if module is not None and type(function) is FunctionType and walk.obstacle(function):
                self.obstacles[id(module)] = f"{function.__qualname__} {walk.obstacle(function)}"
            return UNKNOWN
        args, place = args and [first, *args[1:]], (id(function), id(module))
        results = self._results.setdefault(place, {})
        if len(results) > _MOST_VARIANTS:
            args, named = args[:1], {"**": UNKNOWN}
        given = [*args, *named.values()]
        key = (*named, *(one if type(one) is Paths or is_data(one) else id(one) for one in given))
        if key not in results and len(self._selves) < _DEEPEST:
            results[key] = UNKNOWN, given
            names = Names(function, owner)
            if id(found) not in self._trees:
                self._trees[id(found)] = walk.follow(names, True)[0]
            self._selves.append(self._selves[-1] if module is None else module)
            machine = Machine(names, self, module, args, named)
            results[key] = machine.run(self._trees[id(found)]), given
            self._selves.pop()
        return results.get(key, [UNKNOWN])[0]

    # The functions of `runtime`.

    def force(self, value: Any, reason: str = outcomes.ALONE) -> Any:
        for wait in _each(value):
            if wait and wait.kind == "norm":
                self.outcomes.of(wait.module).append(fused_with(wait.steps, reason))
        return UNKNOWN if isinstance(value, Paths) else value

    def _keep(self, value: Any, keeps: Any, reason: str = outcomes.ALONE) -> Any:
        """`value`, forced on the paths where `keeps` gives nothing to go on waiting."""
        if not isinstance(value, Paths):
            return value
        kept = {wait: wait and keeps(wait) for wait in value}
        self.force(Paths(wait for wait, after in kept.items() if not after), reason)
        return Paths(after or None for after in kept.values())

    def share(self, value: Any) -> Any:
        return self._keep(
            value, lambda wait: wait.kind == "sum" and wait, "its output has several readers"
        )

    def stateless(self, value: Any) -> Any:
        def keeps(wait: _Wait) -> Any:
            tracks = getattr(wait.module, "running_mean", None) is not None
            return not (wait.kind == "norm" and tracks and wait.module.training) and wait

        return self._keep(value, keeps, "the code after it may read its running statistics")

    def before(self, value: Any, callee: Any) -> Any:
        def keeps(wait: _Wait) -> Any:
            statistics = getattr(wait.module, "running_mean", None)
            is_free = is_independent(callee, statistics, wait.owns_input and not wait.steps)
            return (wait.kind == "output" or (wait.kind == "norm" and is_free)) and wait

        return self._keep(value, keeps, f"{name_of(callee)} is called before its output is used")

    def _absorb(self, value: Any, step: str) -> Any:
        def keeps(wait: _Wait) -> Any:
            if wait.kind != "norm" or wait.is_viewed or outcomes.ADD in wait.steps:
                return None
            if step == outcomes.MODULATION:
                fits = norms.takes(wait.module, "scale") and step not in wait.steps
                return fits and wait._replace(steps=(*wait.steps, step))
            is_shift = wait.steps[-1:] == (outcomes.MODULATION,) and not wait.owns_input
            return (
                wait._replace(owns_input=True)
                if is_shift
                else wait._replace(steps=(*wait.steps, step))
            )

        return self._keep(value, keeps)

    def add(self, left: Any, right: Any) -> Any:
        if any(side is not UNKNOWN and not isinstance(side, Paths) for side in (left, right)):
            self.force(left), self.force(right)
            return UNKNOWN
        has_norm = [
            any(wait and wait.kind == "norm" for wait in _each(side)) for side in (left, right)
        ]
        first, other = (left, right) if has_norm[0] else (right, left)
        self.force(other)
        return self._absorb(first, outcomes.ADD) if any(has_norm) else Paths([_Wait("sum")])

    def add_in_place(self, left: Any, right: Any) -> Any:
        is_value = self.force(right) is UNKNOWN
        return self._absorb(left, outcomes.ADD) if is_value else self.force(left)

    def multiply(self, left: Any, right: Any) -> Any:
        return UNKNOWN

    def modulate(self, value: Any, *_: Any) -> Any:
        unowned = self._keep(value, lambda wait: wait._replace(owns_input=False))
        return self._absorb(unowned, outcomes.MODULATION)

    def _activate(self, value: Any, name: str) -> Any:
        ended = self._keep(value, lambda wait: wait._replace(steps=(*wait.steps, name)))
        return self.force(ended)

    def method(self, value: Any, name: str, *args: Any, **_: Any) -> Any:
        role = known.METHODS[name].role
        if role == "activation":
            return self._activate(value, name)
        if role == "add":
            return self.add_in_place(value, args[0]) if len(args) == 1 else self.force(value)
        if name in known.VIEWS:
            kinds = ("linear",) if name == "flatten" else ("norm", "linear")
            return self._keep(
                value, lambda wait: wait.kind in kinds and wait._replace(is_viewed=True)
            )
        # Whether a cast changes anything depends on the input.
        return self.force(value, "its output is cast, which fuses only if that changes nothing")

    def change_by_method(self, value: Any, name: str, *args: Any, **named: Any) -> Any:
        return self.method(value, name, *args, **named) if name.endswith("_") else self.force(value)

    def change(self, callee: Any, value: Any, *args: Any, **named: Any) -> Any:
        if is_in_place(callee, named):
            return self.call(callee, value, *args, **named)
        self.force(self.call(callee, self.force(value), *args, **named))
        return UNKNOWN

    def call(self, callee: Any, value: Any = UNKNOWN, /, *args: Any, **named: Any) -> Any:
        if isinstance(callee, nn.Module):
            return self._module(callee, value, list(args), named)
        if type(callee) is MethodType and isinstance(callee.__self__, nn.Module):
            return self._bound(callee.__func__, callee.__self__, [value, *args], named)
        found = known.FUNCTIONS.get(id(callee))
        if found is not None:
            return self._function(found, value, args, named)
        if type(callee) is FunctionType and known.may_rewrite(callee):
            if isinstance(value, nn.Module):
                return self._bound(callee, value, list(args), named)
            has_norm = traits_of(callee.__code__, callee).names_norm
            if has_norm or any(isinstance(one, Paths | nn.Module) for one in (value, *args)):
                return self._enter(callee, None, [value, *args], named)
        elif isinstance(value, nn.Module) and callee is not UNKNOWN:
            function = inspect.getattr_static(type(callee), "__call__", None)
            return self._enter(function, None, [callee, value, *args], named)
        self.force(value)
        return UNKNOWN

    def _function(self, found: known.Known, value: Any, args: Any, named: dict[str, Any]) -> Any:
        if found.role == "norm":
            return self._norm(self._selves[-1], value, found.name)
        if found.role == "activation":
            return self._activate(value, found.name)
        if found.role == "add":
            return self.add_in_place(value, args[0]) if len(args) == 1 else self.force(value)
        if found.role == "cat":
            self.force(value)
            return UNKNOWN
        return value if "**" not in named and is_idle_dropout(*args, **named) else self.force(value)

    def _bound(self, function: Any, module: nn.Module, args: list[Any], named: Any) -> Any:
        if norms.base_of(function, type(module)) and len(args) == 1:
            return self._norm(module, args[0])
        return self._enter(classes.original_of(function), module, args, named)

    def _norm(self, module: nn.Module, value: Any, function: str = "") -> Paths:
        self.force(value)
        takes_sum = function in ("layer_norm", "rms_norm") or norms.takes(module, "branch")
        return Paths(
            _Wait(
                "norm",
                module,
                (outcomes.ADD_BEFORE,) * (kind == "sum" and takes_sum),
                kind == "output",
            )
            for kind in (wait and wait.kind for wait in _each(value))
        )

    def _module(self, module: Any, value: Any, args: list[Any], named: dict[str, Any]) -> Any:
        kind, found = type(module), known.LAYERS.get(type(module))
        is_bare = kind.__call__ is nn.Module.__call__ and is_plain(module)
        if not is_bare or (found and not found.places.hold()):
            if norms.is_norm(module):
                why = (
                    "it has hooks"
                    if "forward" not in vars(module) and not is_plain(module)
                    else "its code has been replaced"
                )
                self.outcomes.of(module).append(Outcome("skipped", why))
            self.force(value, f"hooks must see the values before {kind.__name__}")
            return UNKNOWN
        if found is not None:
            return self._layer(module, found, value)
        if kind in folded.CLASSES:
            return self._then(self._folded(module, value), module, module.following)
        following = norms.following(module) if not (args or named) else None
        if following is not None:
            return self._then(self._norm(module, value), module, following)
        if isinstance(module, nn.TransformerEncoderLayer) and not module.training:
            for norm in (module.norm1, module.norm2):
                self.outcomes.of(norm).append(Outcome("skipped", "PyTorch's fast path may run it"))
        if isinstance(module, nn.Embedding):
            # Positions' embeddings broadcast, and so their add does not fuse.
            self.force(value)
            return module.weight
        is_waiting = any(wait and wait.kind != "output" for wait in _each(value))
        if is_waiting or classes.is_converted(module) or norms.is_norm_class(kind):
            return self._enter(kind.forward, module, [value, *args], named)
        return UNKNOWN

    def _then(self, value: Any, module: nn.Module, children: tuple[str, ...]) -> Any:
        for name in children:
            value = self.call(getattr(module, name), value)
        return value

    def _layer(self, layer: Any, found: known.Known, value: Any) -> Any:
        if found.role == "norm":
            return self._norm(layer, value)
        if found.role == "activation" and fuses(layer):
            return self._activate(value, name_of(layer))
        if found.role == "identity" or (
            found.role == "dropout" and is_idle_dropout(layer.p, layer.training)
        ):
            return value
        self.force(value, f"{name_of(layer)} reads its output, and does not fuse")
        kind = "linear" if folded.MARK in vars(layer) else "output"
        return Paths([_Wait(kind, layer)]) if found.role == "linear" else UNKNOWN

    def _folded(self, norm: Any, value: Any) -> Paths:
        results: list[_Wait | None] = []
        for wait in _each(value):
            layer = wait.module if wait and wait.kind == "linear" else None
            if layer is not None and folded.channels_of(layer) == norm.running_mean.numel():
                self.outcomes.of(norm).append(outcomes.FOLDED)
                self.layers_before.setdefault(id(norm), []).append(layer)
                results.append(_Wait("output"))
            else:
                results += self._norm(norm, Paths([wait]))
        return Paths(results)

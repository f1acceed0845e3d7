"""The places in a model's code that name each of its modules, as format 1's `fold` counted them."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from normkit.torch._convert import known
from normkit.torch._convert.metaclass import original_class
from normkit.torch._format1.flow import NO_SOURCE, Method, is_linear
from normkit.torch._scope import attribute, is_data
from normkit.torch._source import decorated, parse


class Uses:
    def __init__(self, model: nn.Module) -> None:
        self.calls: Counter[Any] = Counter()
        self.pairs: Counter[Any] = Counter()
        """How often one module is called straight after another."""
        self.doubtful: Counter[Any] = Counter()
        """The same where the code between them is not understood here."""
        self.exposed: set[nn.Module] = set()
        """Those that a forward pass does more with than call."""
        self.owners = Counter(id(one) for _, one in model.named_parameters(remove_duplicate=False))
        for module in model.modules():
            kind = original_class(type(module))
            if any(True for _ in module.children()):
                for function, is_running in _methods(kind):
                    if function is nn.Sequential.forward:
                        self.calls.update(iter(module))  # type: ignore[call-overload]
                        if kind.forward is function:
                            self.pairs.update(itertools.pairwise(module))  # type: ignore[arg-type]
                    elif (tree := parse(function)) and tree.args.args:
                        self._read(Method(module, tree), is_running)

    def layers_before(self, norm: nn.Module) -> Iterator[nn.Module]:
        for layer, after in (*self.pairs, *self.doubtful):
            if after is norm and is_linear(layer):
                yield layer

    def _read(self, method: Method, is_running: bool) -> None:
        for node, parent in method.parents.items():
            found = method.resolve(node)
            if found is None or found is method.module or method.resolve(parent) is not None:
                continue
            match parent:
                case ast.Call(callee, arguments) if callee is node:
                    self.calls[found] += 1
                    source, is_sure = method.source(parent) if arguments else NO_SOURCE
                    (self.pairs if is_sure else self.doubtful)[source, found] += 1
                case ast.Call(callee) if "checkpoint" in ast.unparse(callee).rpartition(".")[2]:
                    self.calls[found] += 1
                case ast.Attribute(attr=name) if is_data(attribute(found, name)):
                    pass
                case _ if is_running and not isinstance(parent, ast.Compare | ast.If):
                    is_sequence = isinstance(found, nn.Sequential)
                    self.exposed.update(found.children() if is_sequence else [found])


def _methods(kind: type) -> Iterator[tuple[FunctionType, bool]]:
    """Each method that may call a layer, and whether `forward` leads to it."""
    definitions: dict[str, list[FunctionType]] = {}
    for owner in (owner for owner in kind.__mro__ if owner is not nn.Module):
        for name, value in vars(owner).items():
            function = decorated(getattr(value, "fget", value))[-1]
            if type(function) is FunctionType and (
                name == "forward" or known.may_rewrite(function)
            ):
                definitions.setdefault(name, []).append(function)
    names, running = ["forward", "__call__"], list[FunctionType]()
    for name in names:
        for function in definitions.pop(name, ()):
            running.append(function)
            names += function.__code__.co_names
            if "super" not in function.__code__.co_names:
                break
    yield from ((function, True) for function in running)
    yield from ((function, False) for found in definitions.values() for function in found)

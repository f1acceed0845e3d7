"""The layers that have a mode, as nodes of `torch.fx` that follow `train` and `eval`.

Tracing through one would fix its mode, and a node that calls the module would run its hooks twice.
"""

import sys
from typing import Any, TypeVar, cast

from torch import nn
from torch.fx import Proxy

from normkit.torch._activation import Resolved, resolve

T = TypeVar("T")


def is_traced_child(layer: nn.Module, x: Any) -> bool:
    """As with `torch.nn`, a subclass's own `forward` is traced through: it may set the mode."""
    is_child = isinstance(x, Proxy) and getattr(x.tracer, "root", layer) is not layer
    return is_child and type(layer).forward.__module__.startswith("normkit.")


def record(kind: str, layer: nn.Module, x: T, **keywords: Any) -> T:
    """`kind` names the public class whose `forward` is running."""
    if keywords.get("activation") is not None:
        keywords["activation"] = Resolved(*resolve(keywords["activation"]))
    tracer = cast(Proxy, x).tracer
    return cast(T, tracer.create_proxy("call_function", run_layer, (kind, layer, x), keywords))


def run_layer(kind: str, layer: nn.Module, x: Any, **keywords: Any) -> Any:
    return getattr(sys.modules["normkit.torch"], kind).forward(layer, x, **keywords)

"""Giving a padded batch's mask to the norms of a model that knows nothing of masks."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from normkit._call import bad_value
from normkit._native import prepare
from normkit.torch import _layers, _written
from normkit.torch._convert import folded, known
from normkit.torch._convert.fold import is_foldable
from normkit.torch._convert.model import modules_of
from normkit.torch._convert.running import norms
from normkit.torch._fused import FusedNorm
from normkit.torch._private import BatchNormBase, InstanceNormBase

Mask = Tensor | Callable[[nn.Module, Tensor], Tensor | None]

_KINDS: dict[type[nn.Module], str] = {
    BatchNormBase: "batch",
    InstanceNormBase: "instance",
    nn.GroupNorm: "group",
}


@contextlib.contextmanager
def masked(model: nn.Module, mask: Mask) -> Iterator[None]:
    """Within this, the batch, group and instance norms of `model` leave out the padding.

    `mask` is as for `normkit.torch.functional`. Where the norms see different sizes, it is a
    function of a norm and its input that returns that norm's mask, or `None`.
    """
    modules_of(model)
    found = [
        (module, _layer_class(name, module))
        for name, module in model.named_modules()
        if _kind_of(module) or _calls_function(module)
    ]
    changed: list[nn.Module] = []
    try:
        for module, kind in found:
            vars(module)["forward"] = _Forward(module, kind, mask, changed)
        yield
    finally:
        for module in changed:
            vars(module).pop("forward", None)


def _class_of(module: nn.Module) -> Any:
    return vars(module).get(folded.FORMER_CLASS, type(module))


def _kind_of(module: nn.Module) -> str | None:
    return next(
        (name for base, name in _KINDS.items() if issubclass(_class_of(module), base)), None
    )


def _calls_function(module: nn.Module) -> bool:
    """Whether its own code computes such a norm. A frozen BatchNorm measures nothing."""
    named = _written.names(type(module)).intersection(f"{kind}_norm" for kind in _KINDS.values())
    return bool(named) and not any(map(_kind_of, module.modules())) and not is_foldable(module)


def _layer_class(name: str, module: nn.Module) -> Any:
    """normkit's layer that computes as `module` does."""
    kind = _class_of(module)
    base = norms.base_of(kind.forward, kind)
    is_ours = issubclass(kind, FusedNorm) and not hasattr(module, "act")
    if "forward" in vars(module) or not (
        is_ours or (base in known.NORM_LAYERS and base is not nn.SyncBatchNorm)
    ):
        raise bad_value(
            "model", f"a norm that can take a mask at {name!r}", "one with its own `forward`"
        )
    return kind if is_ours or base is None else getattr(_layers, base.__name__)


class _Forward:
    """A norm's `forward` until the block ends, which takes it from all that are `changed`."""

    def __init__(self, module: Any, kind: Any, mask: Mask, changed: list[nn.Module]) -> None:
        self.module, self.kind, self.mask, self.changed = module, kind, mask, changed
        self.family = _kind_of(module) or ""
        changed.append(module)

    def __call__(self, input: Tensor, **keywords: Any) -> Any:
        layer = module = self.module
        mask = self.mask if isinstance(self.mask, Tensor) else self.mask(module, input)
        if self.kind is not type(module):
            layer = object.__new__(self.kind)
            layer.__dict__.update(module.__dict__, activation=None)
            input = input if is_dynamo_compiling() else prepare(input, self.family)
        return type(layer).forward(layer, input, **{"mask": mask, **keywords})

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        return _Forward(copy.deepcopy(self.module, memo), self.kind, self.mask, self.changed)

    def __reduce__(self) -> Any:
        raise TypeError("a model cannot be pickled within `masked`")

"""Giving a padded batch's mask to the norms of a model that knows nothing of masks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from normkit._call import bad_value
from normkit.torch import _layers
from normkit.torch._convert import folded, known
from normkit.torch._convert.model import modules_of
from normkit.torch._convert.running import norms
from normkit.torch._fused import FusedNorm
from normkit.torch._private import BatchNormBase, InstanceNormBase

Mask = Tensor | Callable[[nn.Module, Tensor], Tensor | None]


@contextlib.contextmanager
def masked(model: nn.Module, mask: Mask) -> Iterator[None]:
    """Within this, the batch, group and instance norms of `model` leave out the padding.

    `mask` is as for `normkit.torch.functional`. Where the norms see different sizes, it is a
    function of a norm and its input that returns that norm's mask, or `None`.
    """
    modules_of(model)
    kinds = (BatchNormBase, InstanceNormBase, nn.GroupNorm)
    forwards = [
        (module, _masked_forward(name, module, mask))
        for name, module in model.named_modules()
        if isinstance(module, kinds) and not isinstance(module, folded.CLASSES)
    ]
    for module, forward in forwards:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, _ in forwards:
            del vars(module)["forward"]


def _masked_forward(name: str, module: Any, mask: Mask) -> Callable[..., Tensor]:
    kind = type(module)
    base = norms.base_of(kind.forward, kind)
    is_ours = isinstance(module, FusedNorm) and not hasattr(module, "act")
    if "forward" in vars(module) or not (
        is_ours or (base in known.NORM_LAYERS and base is not nn.SyncBatchNorm)
    ):
        raise bad_value(
            "model", f"a norm that can take a mask at {name!r}", "one with its own `forward`"
        )

    def forward(x: Tensor, **keywords: Any) -> Tensor:
        layer = module
        if base is not None and not is_ours:
            layer = object.__new__(getattr(_layers, base.__name__))
            layer.__dict__.update(module.__dict__, activation=None)
        given = mask if isinstance(mask, Tensor) else mask(module, x)
        y: Tensor = type(layer).forward(layer, x, **{"mask": given, **keywords})
        return y

    return forward

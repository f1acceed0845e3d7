"""`fold`: BatchNorm as part of the layer before it."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from normkit.numpy import fold_into_weights
from normkit.torch import functional
from normkit.torch._convert import pending
from normkit.torch._convert.chains import Role, follow
from normkit.torch._convert.layers import (
    REPLACEMENTS,
    AbsorbedBatchNorm,
    Converted,
    FoldedBatchNorm,
)
from normkit.torch._convert.methods import restore_methods
from normkit.torch._convert.model import M, convert, modules_of
from normkit.torch._convert.uses import Uses, is_timms

# The rank of an input whose channels are axis 1.
_RANKS: dict[type, int] = {
    nn.Linear: 2,
    nn.Conv1d: 3,
    nn.Conv2d: 4,
    nn.Conv3d: 5,
    nn.ConvTranspose1d: 3,
    nn.ConvTranspose2d: 4,
    nn.ConvTranspose3d: 5,
}
_NORM_RANKS: dict[type, tuple[int, ...]] = {
    nn.BatchNorm1d: (2, 3),
    nn.BatchNorm2d: (4,),
    nn.BatchNorm3d: (5,),
}


def fold(model: M) -> M:
    """For inference: folds each BatchNorm into the linear layer or convolution before it.

    Where that layer's output or weights have another user, the BatchNorm becomes a scale and an
    offset. The model is changed in place, for good, then converted and returned.
    """
    modules = modules_of(model)
    for name, module in model.named_modules():
        if module.training and (module is model or isinstance(module, _BatchNorm)):
            where = f"its layer {name}" if name else "one"
            raise ValueError(
                f"model: expected evaluation mode, found {where} in training mode:"
                " call model.eval() before fold"
            )
    for module in modules:
        restore_methods(module)
    uses = Uses(model)
    owners = Counter(id(p) for module in modules for p in module._parameters.values())
    norms = {id(module): module for module in modules if _is_foldable(module, uses)}
    for layer, norm in _pairs(modules, uses):
        tensors = [p for p in layer._parameters.values() if p is not None]
        is_private = all(owners[id(p)] == 1 and id(p) not in uses.exposed for p in tensors)
        if id(norm) in norms and is_private and _absorb(layer, norm):
            del norms[id(norm)]
    for norm in norms.values():
        scale, offset = _scale_and_offset(norm)
        _become(norm, FoldedBatchNorm, scale=scale, offset=offset)
    return convert(model)


def _is_foldable(norm: Any, uses: Uses) -> bool:
    if not isinstance(norm, _BatchNorm) or id(norm) in uses.exposed:
        return False
    is_torchs = type(norm) in (*REPLACEMENTS, nn.SyncBatchNorm) and not norm._modules
    is_ours = isinstance(norm, Converted) and norm.activation is None
    return (
        (is_torchs or is_ours or (is_timms(norm) and not parametrize.is_parametrized(norm)))
        and pending.is_unobserved(norm)
        and norm.running_mean is not None
        and norm.running_var is not None
        and not norm.running_mean.is_meta
    )


def _role(callee: Any) -> Role:
    if type(callee) in _RANKS:
        return Role.START
    return Role.END if isinstance(callee, _BatchNorm) else Role.OTHER


def _pairs(modules: list[nn.Module], uses: Uses) -> Iterator[tuple[Any, Any]]:
    """Each layer and BatchNorm that are never called but one straight after the other."""
    pairs: list[tuple[Any, Any]] = []
    for sequence in filter(pending.is_sequence, modules):
        pairs += itertools.pairwise(sequence._modules.values())
    for module, function in uses.methods:
        _, chains = follow(module, function, _role) or (None, [])
        pairs += [(c.start, c.end) for c in chains if c.is_certain and not c.adds]
    counts = Counter((id(layer), id(norm)) for layer, norm in pairs)
    for layer, norm in pairs:
        count = counts.pop((id(layer), id(norm)), None)
        if (
            _role(layer) is Role.START
            and count == uses.calls[id(layer)] == uses.calls[id(norm)]
            and id(layer) not in uses.exposed
            and pending.is_unobserved(layer)
        ):
            yield layer, norm


def _scale_and_offset(norm: Any) -> tuple[Tensor, Tensor]:
    """In float64, on the CPU."""
    tensors = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    wide: Any = [None if tensor is None else _wide(tensor) for tensor in tensors]
    return functional.scale_and_offset(*wide, eps=norm.eps)  # type: ignore[misc]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def _absorb(layer: Any, norm: Any) -> bool:
    """Folds `norm` into `layer`, unless the result would differ."""
    rank, old = _RANKS[type(layer)], layer.weight
    channels = layer.out_features if rank == 2 else layer.out_channels
    ranks = next((r for kind, r in _NORM_RANKS.items() if isinstance(norm, kind)), (rank, None))
    if rank not in ranks or channels != norm.running_mean.numel() or type(old) is not nn.Parameter:
        return False
    scale, offset = _scale_and_offset(norm)
    weight, bias = (
        torch.from_numpy(values).to(old.dtype).to(old.device)
        for values in fold_into_weights(
            scale.numpy(),
            offset.numpy(),
            _wide(old).numpy(),
            None if layer.bias is None else _wide(layer.bias).numpy(),
            layout="transposed" if getattr(layer, "transposed", False) else "output_first",
            groups=getattr(layer, "groups", 1),
        )
    )
    is_ambiguous = len(ranks) > 1
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return False
    if is_ambiguous and not _can_undo(norm, scale, offset, old.dtype):
        return False
    layer.weight = nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad)
    layer.bias = nn.Parameter(bias, old.requires_grad)
    kept = {"scale": scale, "offset": offset} if is_ambiguous else {}
    _become(norm, AbsorbedBatchNorm, **kept).rank = rank if is_ambiguous else None
    return True


def _can_undo(norm: Any, scale: Tensor, offset: Tensor, dtype: torch.dtype) -> bool:
    """Whether the layer's own output can be had back from the folded one, losing 7 bits at most."""
    typical = (_wide(norm.running_var) + _wide(norm.running_mean).square() + norm.eps).sqrt()
    return dtype.itemsize >= 4 and bool((offset.abs() < 128 * scale.abs() * typical).all())


def _become(norm: Any, kind: type[nn.Module], **buffers: Tensor) -> Any:
    """Makes `norm` a `kind` in place, and returns the module that has the buffers."""
    like, after = norm.running_mean, dict(norm._modules)
    for table in (norm._parameters, norm._buffers, norm._modules):
        table.clear()
    folded = norm
    if after:
        folded = kind().eval()
        folded.num_features = norm.num_features
        norm._modules.update(norm=folded, drop=after["drop"], act=after["act"])
    norm.__class__ = nn.Sequential if after else kind
    for name, values in buffers.items():
        dtype = torch.promote_types(like.dtype, torch.float32)
        folded.register_buffer(name, values.to(dtype).to(like.device))
    return folded

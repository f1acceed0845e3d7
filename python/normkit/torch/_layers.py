"""Subclasses of `torch.nn`'s norms, with a fused activation, residual and mask.

A constructor's `options` are the keywords that only some releases of PyTorch have, such as `bias`.
"""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from normkit.torch import functional
from normkit.torch._activation import Activation, resolve
from normkit.torch._dispatch import run
from normkit.torch._fused import FusedNorm
from normkit.torch._fx import is_traced_child, record
from normkit.torch._memory.recording import note_layer
from normkit.torch._private import (
    BatchNormBase,
    InstanceNormBase,
    activation_of,
    affine_of,
    buffers_of,
    has_pre_hook,
    running_of,
    weight_of,
)
from normkit.torch.functional import Offsets

# Functions of PyTorch and of its libraries that rebuild a BatchNorm from its tensors.
_REBUILDERS = frozenset(
    {
        "convert_frozen_batchnorm",
        "convert_splitbn_model",
        "freeze_batch_norm_2d",
        "fuse_conv_bn_eval",
        "fuse_linear_bn_eval",
    }
)
_SYNCHRONIZERS = frozenset({"convert_sync_batchnorm", "convert_syncbn_model"})


class _FusedBatchNorm(FusedNorm, BatchNormBase):
    ranks: ClassVar[Sequence[int]] = ()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*settings, activation=activation, **options)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        activation: Activation = None,
    ) -> Tensor:
        if is_traced_child(self, input):
            return record(
                "BatchNorm1d", self, input, residual=residual, mask=mask, activation=activation
            )
        if isinstance(input, Tensor) and input.dim() not in self.ranks:
            self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean = variance = counter = None
        if self.track_running_stats or not self.training:
            mean, variance, counter = buffers_of(
                self, "running_mean", "running_var", "num_batches_tracked"
            )
        y = functional.batch_norm(
            input,
            mean,
            variance,
            *affine_of(self),
            self.training or (mean is None and variance is None),
            0.0 if counter is None and self.momentum is None else self.momentum,
            self.eps,
            activation=activation or activation_of(self),
            residual=residual,
            mask=mask,
            num_batches_tracked=counter,
        )
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y

    def __getattr__(self, name: str) -> Any:
        # Such functions offer no hook, but each reads the running variance.
        if name == "running_var":
            caller = sys._getframe(1).f_code.co_name
            if caller in _SYNCHRONIZERS:
                raise RuntimeError(
                    f"{caller} would drop the activation, residual and mask that this layer fuses:"
                    " use normkit.torch.convert(model, sync=True)"
                )
            if caller in _REBUILDERS and resolve(self.activation)[0] is not None:
                raise RuntimeError(
                    f"{caller} would drop the activation fused into this normkit layer: set its"
                    f" `activation` to None and apply {self.activation!r} after it"
                )
        return super().__getattr__(name)


class BatchNorm1d(_FusedBatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with `activation`; `forward` takes `residual` and `mask`."""

    ranks = (2, 3)


class BatchNorm2d(_FusedBatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with `activation`; `forward` takes `residual` and `mask`."""

    ranks = (4,)


class BatchNorm3d(_FusedBatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with `activation`; `forward` takes `residual` and `mask`."""

    ranks = (5,)


class _FusedInstanceNorm(FusedNorm, InstanceNormBase):
    batched_rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*settings, activation=activation, **options)

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        offsets: Offsets = None,
        activation: Activation = None,
    ) -> Tensor:
        if is_traced_child(self, input):
            keywords = {"mask": mask, "offsets": offsets, "activation": activation}
            return record("InstanceNorm1d", self, input, residual=residual, **keywords)
        unbatched = False
        if offsets is None and isinstance(input, Tensor) and input.dim() != self.batched_rank:
            self._check_input_dim(input)  # type: ignore[no-untyped-call]
            unbatched = True
        if unbatched:
            input, residual = input[None], None if residual is None else residual[None]
        y = functional.instance_norm(
            input,
            *running_of(self),
            *affine_of(self),
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=activation or activation_of(self),
            residual=residual,
            mask=mask,
            offsets=offsets,
        )
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y.squeeze(0) if unbatched else y


class InstanceNorm1d(_FusedInstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with `activation`, `residual`, `mask` and `offsets`."""

    batched_rank = 3


class InstanceNorm2d(_FusedInstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with `activation`, `residual`, `mask` and `offsets`."""

    batched_rank = 4


class InstanceNorm3d(_FusedInstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with `activation`, `residual`, `mask` and `offsets`."""

    batched_rank = 5


class GroupNorm(FusedNorm, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with `activation` and the keywords of `functional.group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_groups, num_channels, eps, affine, device, dtype, activation=activation, **options
        )

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        offsets: Offsets = None,
        activation: Activation = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        y = functional.group_norm(
            input,
            self.num_groups,
            *affine_of(self),
            self.eps,
            activation=activation or activation_of(self),
            residual=residual,
            mask=mask,
            offsets=offsets,
            scale=scale,
            shift=shift,
        )
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y


def _insist_on_forward(module: nn.Module, inputs: Any) -> None:
    """`nn.TransformerEncoderLayer` bypasses its norms in inference, unless one has a hook."""


class _Rows(FusedNorm):
    """What layer and RMS norm share. A call's `axis` and `weight_offset` replace the layer's."""

    # Layers pickled before there were such settings have these.
    axis: int | None = None
    weight_offset = 0.0

    def __init__(self, *args: Any, axis: int | None, weight_offset: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.axis, self.weight_offset = axis, weight_offset
        if weight_offset:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if isinstance(self.weight, Tensor) and self.weight_offset:
            nn.init.constant_(self.weight, 1 - self.weight_offset)

    def extra_repr(self) -> str:
        axis = "" if self.axis is None else f", axis={self.axis}"
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + axis + offset


class LayerNorm(_Rows, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with `activation`, `axis` and `weight_offset`.

    `forward` takes `residual`, `scale` and `shift`. Given a `branch`, and perhaps a `gate`, it is
    `functional.add_layer_norm` and returns `(y, total)`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        axis: int | None = None,
        weight_offset: float = 0.0,
        **options: Any,
    ) -> None:
        settings = (normalized_shape, eps, elementwise_affine, bias, device, dtype)
        super().__init__(
            *settings, activation=activation, axis=axis, weight_offset=weight_offset, **options
        )

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        activation: Activation = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
        axis: int | None = None,
        weight_offset: float | None = None,
    ) -> Any:
        fused, slopes = resolve(activation or activation_of(self))
        axis = self.axis if axis is None else axis
        offset = self.weight_offset if weight_offset is None else weight_offset
        inputs = (input, *affine_of(self), residual, slopes)
        if not (scale is None and shift is None and branch is None and gate is None):
            inputs += (scale, shift, branch, gate)  # type: ignore[assignment]
        size = self.normalized_shape
        y = run(("layer", self.eps, fused, size, True, None, axis, offset), inputs)
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        differs = name in ("activation", "axis") and value is not None
        differs = differs or (name == "weight_offset" and value != 0)
        if differs and not has_pre_hook(self, _insist_on_forward):
            self.register_forward_pre_hook(_insist_on_forward)


class RMSNorm(_Rows, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the settings and the keywords that `LayerNorm` adds."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        axis: int | None = None,
        weight_offset: float = 0.0,
        **options: Any,
    ) -> None:
        settings = (normalized_shape, eps, elementwise_affine, device, dtype)
        super().__init__(
            *settings, activation=activation, axis=axis, weight_offset=weight_offset, **options
        )

    def forward(
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        activation: Activation = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
        axis: int | None = None,
        weight_offset: float | None = None,
    ) -> Any:
        fused, slopes = resolve(activation or activation_of(self))
        axis = self.axis if axis is None else axis
        offset = self.weight_offset if weight_offset is None else weight_offset
        inputs = (x, weight_of(self), None, residual, slopes)
        if not (scale is None and shift is None and branch is None and gate is None):
            inputs += (scale, shift, branch, gate)  # type: ignore[assignment]
        size = self.normalized_shape
        y = run(("rms", self.eps, fused, size, True, None, axis, offset), inputs)
        if self.normkit_save_memory:
            note_layer(y, residual)
        return y

"""Subclasses of `torch.nn`'s norms, with a fused activation, residual and mask.

A constructor's `options` are the keywords that only some releases of PyTorch have, such as `bias`.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from normkit.torch import functional
from normkit.torch._activation import Activation, resolve
from normkit.torch._fused import FusedNorm, member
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


class _FusedBatchNorm(FusedNorm, _BatchNorm):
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
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device,
            dtype,
            activation=activation,
            **options,
        )

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        activation: Activation = None,
    ) -> Tensor:
        if isinstance(input, Tensor):
            self._check_input_dim(input)  # type: ignore[no-untyped-call]
        parameters, buffers = self._parameters, self._buffers
        mean = variance = counter = None
        if self.track_running_stats or not self.training:
            mean = member(self, buffers, "running_mean")
            variance = member(self, buffers, "running_var")
            counter = member(self, buffers, "num_batches_tracked")
        return functional.batch_norm(
            input,
            mean,
            variance,
            member(self, parameters, "weight"),
            member(self, parameters, "bias"),
            self.training or (mean is None and variance is None),
            self.momentum,
            self.eps,
            activation=activation or member(self, self._modules, "activation"),
            residual=residual,
            mask=mask,
            num_batches_tracked=counter,
        )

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


class BatchNorm2d(_FusedBatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with `activation`; `forward` takes `residual` and `mask`."""


class BatchNorm3d(_FusedBatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with `activation`; `forward` takes `residual` and `mask`."""


class _FusedInstanceNorm(FusedNorm, _InstanceNorm):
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
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device,
            dtype,
            activation=activation,
            **options,
        )

    def forward(
        self,
        input: Tensor,
        *,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        offsets: Offsets = None,
        activation: Activation = None,
    ) -> Tensor:
        unbatched = False
        if offsets is None and isinstance(input, Tensor):
            self._check_input_dim(input)  # type: ignore[no-untyped-call]
            unbatched = input.dim() == self._get_no_batch_dim()  # type: ignore[no-untyped-call]
        if unbatched:
            input, residual = input[None], None if residual is None else residual[None]
        parameters, buffers = self._parameters, self._buffers
        y = functional.instance_norm(
            input,
            member(self, buffers, "running_mean"),
            member(self, buffers, "running_var"),
            member(self, parameters, "weight"),
            member(self, parameters, "bias"),
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
            activation=activation or member(self, self._modules, "activation"),
            residual=residual,
            mask=mask,
            offsets=offsets,
        )
        return y.squeeze(0) if unbatched else y


class InstanceNorm1d(_FusedInstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, with `activation`, `residual`, `mask` and `offsets`."""


class InstanceNorm2d(_FusedInstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, with `activation`, `residual`, `mask` and `offsets`."""


class InstanceNorm3d(_FusedInstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, with `activation`, `residual`, `mask` and `offsets`."""


class GroupNorm(FusedNorm, nn.GroupNorm):
    """`torch.nn.GroupNorm`, with `activation`; `forward` takes `residual`, `mask` and `offsets`."""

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
    ) -> Tensor:
        return functional.group_norm(
            input,
            self.num_groups,
            member(self, self._parameters, "weight"),
            member(self, self._parameters, "bias"),
            self.eps,
            activation=activation or member(self, self._modules, "activation"),
            residual=residual,
            mask=mask,
            offsets=offsets,
        )


def _insist_on_forward(module: nn.Module, inputs: Any) -> None:
    """`nn.TransformerEncoderLayer` bypasses its norms in inference, unless one has a hook."""


class LayerNorm(FusedNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with `activation`; `forward` takes `residual`."""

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
        **options: Any,
    ) -> None:
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            bias,
            device,
            dtype,
            activation=activation,
            **options,
        )

    def forward(
        self, input: Tensor, *, residual: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        return functional.layer_norm(
            input,
            self.normalized_shape,
            member(self, self._parameters, "weight"),
            member(self, self._parameters, "bias"),
            self.eps,
            activation=activation or member(self, self._modules, "activation"),
            residual=residual,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        fuses = name == "activation" and value is not None
        if fuses and _insist_on_forward not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_insist_on_forward)


class RMSNorm(FusedNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm`, with `activation`; `forward` takes `residual`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        **options: Any,
    ) -> None:
        super().__init__(
            normalized_shape,
            eps,
            elementwise_affine,
            device,
            dtype,
            activation=activation,
            **options,
        )

    def forward(
        self, x: Tensor, *, residual: Tensor | None = None, activation: Activation = None
    ) -> Tensor:
        return functional.rms_norm(
            x,
            self.normalized_shape,
            member(self, self._parameters, "weight"),
            self.eps,
            activation=activation or member(self, self._modules, "activation"),
            residual=residual,
        )

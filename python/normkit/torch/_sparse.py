"""SparseConvNet's BatchNorm."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from normkit._call import bad_type, leaky_activation
from normkit._native import spec_of
from normkit.torch import functional
from normkit.torch._affine import Affine
from normkit.torch._checks import check_magnitude
from normkit.torch._fx import is_traced_child, record
from normkit.torch._memory.recording import note_layer
from normkit.torch._private import affine_of, running_of

T = TypeVar("T")


class SparseBatchNorm(Affine):
    """BatchNorm over the active sites of a sparse tensor, of which there may be any number.

    It takes a `[sites, planes]` matrix, or a SparseConvNet or spconv tensor, and returns the same
    kind. `momentum` weights the old value, `leakiness` runs from ReLU at 0 to no activation at 1,
    and `noise` perturbs each plane in training.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        planes: int,
        eps: float = 1e-4,
        momentum: float = 0.99,
        affine: bool = True,
        leakiness: float = 1.0,
        noise: float = 0.0,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(planes, affine, device, dtype)
        spec_of("sparse", eps, leaky_activation(leakiness), None, True, momentum)
        check_magnitude("noise", noise)
        self.planes, self.eps, self.momentum = planes, eps, momentum
        self.leakiness, self.noise = leakiness, noise
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, torch.empty(planes, device=device, dtype=dtype))
        self.reset_parameters()

    def forward(self, input: T, *, residual: Any = None, out: Tensor | None = None) -> T:
        """`out` may be some columns of a wider matrix, so that concatenation costs no copy."""
        if is_traced_child(self, input):
            return record("SparseBatchNorm", self, input, residual=residual, out=out)
        features = _features("input", input)
        if isinstance(features, Tensor) and features.dim() == 1 and features.numel() == 0:
            # SparseConvNet leaves the features of a tensor with no sites without a shape.
            features = features.reshape(0, self.planes)
        residual = None if residual is None else _features("residual", residual)
        y: Any = functional.sparse_batch_norm(
            features,
            *running_of(self),
            *affine_of(self),
            self.training,
            self.momentum,
            self.eps,
            leakiness=self.leakiness,
            noise=self.noise,
            residual=residual,
            out=out,
        )
        if self.normkit_save_memory and out is None:
            note_layer(y, residual)
        output: T = y if isinstance(input, Tensor | Proxy) else _with_features(input, y)
        return output

    def reset_running_stats(self) -> None:
        nn.init.zeros_(self.running_mean)
        nn.init.ones_(self.running_var)

    def reset(self) -> None:
        """SparseConvNet's name for `reset_parameters`."""
        self.reset_parameters()

    def clear_state(self) -> None:
        """Drops the gradients, which are all that the layer keeps between steps."""
        self.zero_grad(set_to_none=True)

    def input_spatial_size(self, out_size: T) -> T:
        """The input size that an output size needs, which is the same."""
        return out_size

    def extra_repr(self) -> str:
        return (
            f"{self.planes}, eps={self.eps}, momentum={self.momentum}, affine={self.affine},"
            f" leakiness={self.leakiness}, noise={self.noise}"
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for old, new in (("runningMean", "running_mean"), ("runningVar", "running_var")):
            if prefix + old in state_dict and prefix + new not in state_dict:
                state_dict[prefix + new] = state_dict.pop(prefix + old)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class BatchNormReLU(SparseBatchNorm):
    """`SparseBatchNorm` with ReLU."""

    def __init__(
        self, planes: int, eps: float = 1e-4, momentum: float = 0.99, **options: Any
    ) -> None:
        super().__init__(planes, eps, momentum, leakiness=0.0, **options)


class BatchNormLeakyReLU(SparseBatchNorm):
    """`SparseBatchNorm` with leaky ReLU."""

    def __init__(
        self,
        planes: int,
        eps: float = 1e-4,
        momentum: float = 0.99,
        leakiness: float = 0.333,
        **options: Any,
    ) -> None:
        super().__init__(planes, eps, momentum, leakiness=leakiness, **options)


def _features(name: str, value: Any) -> Any:
    if isinstance(value, Tensor | Proxy):
        return value
    if not hasattr(value, "features"):
        raise bad_type(name, "a matrix, or a sparse tensor with `features`", type(value).__name__)
    return value.features


def _with_features(sparse: Any, features: Tensor) -> Any:
    if hasattr(sparse, "replace_feature"):
        return sparse.replace_feature(features)
    output = copy.copy(sparse)
    output.features = features
    return output

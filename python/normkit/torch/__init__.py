"""PyTorch layers that compute `y = act(weight * xh + bias + residual)` in one pass.

The same operations are functions in `normkit.torch.functional`.
"""

from normkit.torch import functional
from normkit.torch._convert.fold import fold
from normkit.torch._convert.model import convert, revert
from normkit.torch._convert.report import Report, report
from normkit.torch._data_norm import DataNorm
from normkit.torch._layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from normkit.torch._sparse import BatchNormLeakyReLU, BatchNormReLU, SparseBatchNorm
from normkit.torch._sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormLeakyReLU",
    "BatchNormReLU",
    "DataNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "Report",
    "SparseBatchNorm",
    "SyncBatchNorm",
    "convert",
    "fold",
    "functional",
    "report",
    "revert",
]

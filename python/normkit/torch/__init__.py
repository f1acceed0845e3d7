"""PyTorch layers that compute `y = act(weight * xh + bias + residual)` in one pass.

The same operations are functions in `normkit.torch.functional`.
"""

from normkit.torch import _format1, functional  # noqa: F401
from normkit.torch._convert.classes import new_converted
from normkit.torch._convert.fold import fold
from normkit.torch._convert.folded import FoldedBatchNorm, FoldedBatchNormAct
from normkit.torch._convert.masking import masked
from normkit.torch._convert.model import convert, revert
from normkit.torch._convert.reporting.report import Report, report
from normkit.torch._convert.synchronize import SyncBatchNormAct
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
    "FoldedBatchNorm",
    "FoldedBatchNormAct",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "Report",
    "SparseBatchNorm",
    "SyncBatchNorm",
    "SyncBatchNormAct",
    "convert",
    "fold",
    "functional",
    "masked",
    "new_converted",
    "report",
    "revert",
]

# A pickle names these where users find them, and so outlives any move within the package.
for _name in set(__all__) - {"functional"}:
    globals()[_name].__module__ = __name__

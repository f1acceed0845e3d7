"""Neural-network normalisation, fused with activation and residual.

Import `normkit.torch` for PyTorch layers and functions, or `normkit.numpy` for arrays.
"""

from normkit._native import VERSION

__version__ = VERSION

"""Puts fused layers into a model that was written without them. See docs/fuse-layers.md."""

from ._model import FusionReport, fuse_layers, unfuse_layers

# Pickles of fused models refer to these four names.
from ._norms import TorchLayerNorm as _TorchLayerNorm
from ._norms import TorchRMSNorm as _TorchRMSNorm
from ._norms import WrittenNorm as _WrittenRMSNorm
from ._swap import blank as _blank

__all__ = [
    "FusionReport",
    "_TorchLayerNorm",
    "_TorchRMSNorm",
    "_WrittenRMSNorm",
    "_blank",
    "fuse_layers",
    "unfuse_layers",
]

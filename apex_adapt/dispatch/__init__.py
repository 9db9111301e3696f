"""The op contract, the backend registry and the device profiles.

The names in `__all__` are what a backend is written against; docs/backends.md explains them.
"""

from . import rules
from ._contract import OPS, Backend, ScalePolicy
from ._layer_contract import ACTIVATIONS, LAYER_OPS, LayerOp, LayerOps, Objection, rotary_strides
from ._profile import ProfileError
from ._runtime import FallbackError, collectives, device, explain, use_profile
from ._table import Table

__all__ = [
    "ACTIVATIONS",
    "LAYER_OPS",
    "OPS",
    "Backend",
    "FallbackError",
    "LayerOp",
    "LayerOps",
    "Objection",
    "ProfileError",
    "ScalePolicy",
    "Table",
    "collectives",
    "device",
    "explain",
    "rotary_strides",
    "rules",
    "use_profile",
]

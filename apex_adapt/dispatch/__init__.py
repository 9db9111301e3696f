"""The op contract, the backend registry and the device profiles.

The names in `__all__` are what a backend is written against; docs/backends.md explains them.
"""

from . import rules
from ._contract import Backend, ScalePolicy, op_names
from ._layer_contract import ACTIVATIONS, LayerOp, LayerOps, Objection, rotary_strides
from ._profile import ProfileError
from ._runtime import FallbackError, collectives, device, explain, use_profile
from ._table import Table

__all__ = [
    "ACTIVATIONS",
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
    "op_names",
    "rotary_strides",
    "rules",
    "use_profile",
]

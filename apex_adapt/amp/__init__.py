"""Automatic mixed precision with apex's interface, on every device."""

from ._casts import disable_casts
from ._checkpoint import load_state_dict, state_dict
from ._functions import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from ._initialize import initialize, reset
from ._state import _amp_state as _amp_state
from ._swap import master_of
from ._training import get_loss_scale, last_step_skipped, master_params, scale_loss

__all__ = [
    "disable_casts",
    "float_function",
    "get_loss_scale",
    "half_function",
    "initialize",
    "last_step_skipped",
    "load_state_dict",
    "master_of",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "reset",
    "scale_loss",
    "state_dict",
]

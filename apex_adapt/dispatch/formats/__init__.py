"""How weights and optimizer state are stored, apart from any rule. docs/storage.md has the formats.

A format of moments is one module here, with a `StateFormat` that it registers. Optimizers,
checkpoints and `reference` need no more. `csrc_common/formats.h` has the same in C++, bit for bit.

Every function takes 1-D tensors and makes several temporaries of their size, so callers go by
`spans`. None uses a shift, which an Ascend chip would leave to its slow AI CPU.
"""

from ._bfloat16 import BFLOAT16
from ._bits import NEAREST
from ._exact import FLOAT32, FLOAT64
from ._layout import (
    GROUP,
    Place,
    Span,
    count_groups,
    in_group_order,
    in_own_order,
    is_channels_last,
    is_scales_role,
    scales_role,
    scales_shape,
    spans,
)
from ._registry import REGISTERED, StateFormat, for_moment, of_codes, register
from ._signed8 import SIGNED8
from ._unsigned8 import UNSIGNED8
from ._weights import convert_remainder, join_weight, remainder_beside, split_weight

__all__ = [
    "BFLOAT16",
    "FLOAT32",
    "FLOAT64",
    "GROUP",
    "NEAREST",
    "REGISTERED",
    "SIGNED8",
    "UNSIGNED8",
    "Place",
    "Span",
    "StateFormat",
    "convert_remainder",
    "count_groups",
    "for_moment",
    "in_group_order",
    "in_own_order",
    "is_channels_last",
    "is_scales_role",
    "join_weight",
    "of_codes",
    "register",
    "remainder_beside",
    "scales_role",
    "scales_shape",
    "spans",
    "split_weight",
]

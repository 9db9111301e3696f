"""The range of each hyperparameter. A name means the same in every built-in optimizer."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Tuple

Range = Tuple[str, Callable[[Any], Any]]

_AT_LEAST_ZERO: Range = "finite and at least 0", lambda x: 0 <= x < math.inf
DECAY: Range = "in [0, 1)", lambda x: 0 <= x < 1
_FRACTION: Range = "in [0, 1]", lambda x: 0 <= x <= 1

_RANGES: dict[str, Range] = {
    **dict.fromkeys(["lr", "eps", "e", "weight_decay", "momentum"], _AT_LEAST_ZERO),
    **dict.fromkeys(["delta", "wd_ratio"], _AT_LEAST_ZERO),
    **dict.fromkeys(["b1", "b2"], DECAY),
    **dict.fromkeys(["rho", "alpha"], _FRACTION),
    "betas": ("two numbers in [0, 1)", lambda x: len(x) == 2 and all(map(DECAY[1], x))),
    "dampening": ("finite", math.isfinite),
    "max_grad_norm": ("a number or None", lambda x: x is None or not math.isnan(x)),
    "norm_type": ("2, or 0 for the max norm", lambda x: x in (0, 2)),
    "warmup": ("in [0, 1), or -1 for none", lambda x: x == -1 or 0 <= x < 1),
    "t_total": ("above 0, or -1 for no schedule", lambda x: x == -1 or 0 < x < math.inf),
    "bias_correction": ("a bool (pass betas by keyword)", lambda x: 0 <= x <= 1),
}

UNIVERSAL = ("lr", "eps", "weight_decay", "max_grad_norm")
"""The names that have these ranges in anyone's optimizer."""


def one_of(*choices: object) -> Range:
    return f"one of {', '.join(map(repr, choices))}", lambda x: x in choices


def check(
    optimizer: str, options: Mapping[str, Any], ranges: Mapping[str, Range] = _RANGES
) -> None:
    if options.get("lr", 0) is None:
        raise ValueError(f"{optimizer} needs lr, as an argument or in every parameter group")
    for name, value in options.items():
        if name in ranges:
            wanted, holds = ranges[name]
            problem = f"{name} must be {wanted}; got {value!r}"
            try:
                in_range = holds(value)
            except TypeError:
                raise TypeError(problem) from None
            except RuntimeError:  # a tensor of several numbers
                raise ValueError(problem) from None
            if not in_range:
                raise ValueError(problem)

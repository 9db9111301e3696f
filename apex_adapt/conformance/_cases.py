"""The list of cases: every check, over the dtypes, placements and options that it takes."""

from __future__ import annotations

import math
from functools import partial
from itertools import product
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from ..dispatch._runtime import runtime
from ..layers._op import CHECKS
from . import _gradient_ops, _layer_ops, _rule_ops
from ._bench import PLACEMENTS


class Case(NamedTuple):
    name: str
    run: Callable[[], None]


def cases() -> list[Case]:
    """The cases that the active profile's hardware can run."""
    halves = [torch.float16, *[torch.bfloat16] * runtime().profile.supports_bfloat16]
    floats = [torch.float32, *halves]
    orders = [2.0, 1.0, 3.5, math.inf]
    g, r = _gradient_ops, _rule_ops
    checks: list[tuple[Any, ...]] = [
        (g.scale_in_place, floats, PLACEMENTS),
        (g.scale_into, floats, floats, PLACEMENTS),
        (g.scale_accumulates, floats, PLACEMENTS),
        (g.copy_rounds_to_nearest_even, halves),
        (g.grad_stats, floats, orders, PLACEMENTS),
        (g.tensor_norms, floats, orders),
        (g.clip_factor, orders),
        (g.update_scale,),
        (r.count_steps,),
        (r.adopt_weights, halves, PLACEMENTS),
        *((r.update, *([value] for value in case)) for case in r.updates(halves)),
        (r.skipped_update, r.RULES),
        (r.many_rows, ["adam", "sgd_without_momentum", "novograd"]),
    ]
    if not runtime().saturates:  # where an overflow clamps, the values never show it
        checks.append((g.non_finite_is_found, floats, [math.inf, -math.inf, math.nan]))
        checks.append((g.an_old_overflow_is_not_flagged_again, floats))
        checks.append((g.large_is_not_an_overflow,))
    of_tables = [
        Case(_name(check.__name__, arguments), partial(check, *arguments))
        for check, *axes in checks
        for arguments in product(*axes)
    ]
    return [*of_tables, *_layer_cases()]


def _layer_cases() -> Iterator[Case]:
    """Each layer's own file declares its checks."""
    for check in CHECKS:
        for arguments in product(*check.axes):
            lacks_dtype = torch.bfloat16 in arguments and not runtime().profile.supports_bfloat16
            if not lacks_dtype and not (check.needs_inf and runtime().saturates):
                run = partial(_layer_ops.run, check.function, *arguments)
                yield Case(_name(check.name, arguments), run)


def _name(check: str, arguments: Sequence[Any]) -> str:
    return "-".join([check, *map(str, arguments)]).replace("torch.", "")

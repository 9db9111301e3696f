"""What the backends with compiled kernels share: loading the module and describing a table."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any, Sequence

import torch

from apex_adapt.dispatch import Table, formats
from apex_adapt.dispatch.rules import RULES

# The codes and column orders of csrc_common/table.h.
FLOAT_CODES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
_DTYPE_CODES = {**FLOAT_CODES, torch.int32: 1, torch.int16: 4, torch.int8: 5, torch.uint8: 6}
_UPDATE_ROLES = ("param", "weight", "grad", "step")
_ROLES = {
    "scale": ("x", "out", "addend"),
    "adopt_weights": _UPDATE_ROLES,
    **{
        name: (
            *_UPDATE_ROLES,
            *rule.slots,
            *["sums"] * bool(rule.sums),
            *filter(None, [rule.scalar]),
        )
        for name, rule in RULES.items()
    },
}
_NARROW_ROLES = {name: ("param", "remainder", *_ROLES[name][2:]) for name in RULES}
_SCALES_ROLES = {name: tuple(map(formats.scales_role, rule.slots)) for name, rule in RULES.items()}
_FORMATS = (formats.FLOAT32, formats.BFLOAT16, formats.SIGNED8, formats.UNSIGNED8)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def load_kernels(package: str, switch: str) -> tuple[Any, str | None]:
    """Returns a backend's extension module, or None and the reason with its fix."""
    fix = f"In apex-adapt's checkout, run `{switch}=1 pip install --force-reinstall --no-deps .`"
    try:
        return importlib.import_module("._kernels", package), None
    except ModuleNotFoundError:
        note = Path(importlib.import_module(package).__path__[0], "build_failure.txt")
        if not note.exists():
            return None, f"its extension was not built. {fix}"
        lines = note.read_text().strip().splitlines()
        cause = next((line for line in lines if "error:" in line), lines[-1])
        return None, f"its extension failed to build ({cause}). {fix}"
    except ImportError as error:
        return None, f"its extension failed to load ({error}). {fix}"


def objection(op: str, table: Table) -> str | None:
    """Why raw pointers cannot serve `table`, or None."""
    if not table.dense:
        return "cannot take sparse tensors, tensor subclasses, gaps or strides that differ"
    if table.places and "weight" in table:
        return "has no kernel for narrow moments beside an fp32 master"
    for role, dtype in table.dtypes.items():
        valid: Sequence[torch.dtype] = _FLOATS
        if role == "step" or op == "count_steps":
            valid = [torch.int32]
        elif role == "remainder":
            valid = [torch.int16, torch.int8]
        elif table.places and role not in _UPDATE_ROLES:
            valid = [format.dtype for format in _FORMATS]
        elif op in RULES and role not in _UPDATE_ROLES:
            valid = [torch.float32]
        if dtype not in valid:
            return f"has no kernel for {dtype}"
    if op in RULES and RULES[op].by_channel:
        for x, width in zip(table.tensors("param"), table.widths()):
            if 0 < width < x.numel() and x.stride(0) != width:
                return "needs the first dimension to be the outermost in memory"
    return None


def describe(kernels: Any, op: str, table: Table, groups: Sequence[Any] = ()) -> Any:
    """`table` as the extension's own Table. An update rule needs its `groups` of options."""
    columns = _columns(table, _NARROW_ROLES[op] if table.places else _ROLES.get(op, ("x",)))
    if op in RULES and RULES[op].by_channel:
        columns.append((_DTYPE_CODES[torch.int32], table.widths()))
    rows = kernels.Table(table.lengths, table.groups, columns)
    if table.places:
        floors = [*map(RULES[op].floor, groups)]
        rows.narrow(table.packed_places, _columns(table, _SCALES_ROLES[op]), floors)
    return rows


def _columns(table: Table, roles: Sequence[str]) -> list[tuple[int, Sequence[int] | None]]:
    dtypes, addresses = table.dtypes, table.all_addresses()
    return [
        (_DTYPE_CODES[dtypes[role]], addresses[role]) if role in dtypes else (0, None)
        for role in roles
    ]


def mark_written(op: str, table: Table) -> None:
    """Bumps the version counters of what `op` has written."""
    if "grad" in table.dtypes:  # an update
        roles = [role for role in table.dtypes if role not in ("grad", "step", "sums")]
        if op in RULES and not RULES[op].writes_params:
            roles = list(RULES[op].slots)
    else:
        roles = [role for role in ("param", "out", "x") if role in table.dtypes][:1]
    table.mark_written(*roles)

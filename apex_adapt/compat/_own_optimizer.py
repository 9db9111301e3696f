"""Ascend's protocol by which a script's own optimizer gets its tensors in flat buffers.

The class sets `is_npu_fused_optimizer`, and its `step` calls `_combine_params_and_grads_by_group`.
That leaves three lists in `_amp_stash`, with an entry for each group. An entry has an item for the
fp32 masters, if there are any, and then one for the other parameters.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..amp import _optimizer
from ._extend import extends_its_base


@extends_its_base
class _Stash(_optimizer.Stash):
    param_states_are_combined_by_group = False
    """The script sets it once its own state is flat. It is cleared when that no longer holds."""

    _rows_by_group: list[list[list[int]]] | None = None


def _combine_params_and_grads_by_group(self: Any) -> None:
    stash = self._amp_stash
    gradients = stash.gradients
    if gradients.policy.combine is None:
        raise RuntimeError(
            f"{self.__class__.__name__} has no flat buffers. Set is_npu_fused_optimizer = True on "
            "it before amp.initialize."
        )
    # The getters move the gradients and the parameters into their buffers.
    gradients.combined_grads(of_model=False, masks=False)
    gradients.combined_params(of_model=False)
    rows, by_group = gradients.refresh(), _rows_by_group(gradients)

    if stash._rows_by_group is None:
        self.register_load_state_dict_post_hook(_forget_flat_state)
    if stash._rows_by_group != by_group:
        stash._rows_by_group = by_group
        _forget_flat_state(self)

    spans = [[_spans(gradients, kind) for kind in group] for group in by_group]
    stash.combined_params_indexed_by_group = [[flat for flat, _ in group] for group in spans]
    stash.combined_grads_indexed_by_group = [[flat for _, flat in group] for group in spans]
    stash.params_lists_indexed_by_group = [
        [[rows.params[row] for row in kind] for kind in group] for group in by_group
    ]


def _check_already_combined_params_and_grads(self: Any) -> None:
    """`_combine_params_and_grads_by_group` checks the buffers at each call, and mends them."""


def _rows_by_group(gradients: Any) -> list[list[list[int]]]:
    """For each group and kind, the parameters that have had a gradient."""
    rows, combined = gradients.refresh(), gradients.combined
    in_buffers = set(combined.combined_rows() if combined else ())
    kinds = [rows.mastered, rows.plain] if rows.mastered else [rows.plain]
    by_group: list[list[list[int]]] = [[[] for _ in kinds] for _ in rows.lists]
    for index, kind in enumerate(kinds):
        for row in filter(in_buffers.__contains__, kind):
            by_group[rows.groups[row]][index].append(row)
    return by_group


def _spans(gradients: Any, rows: list[int]) -> tuple[Tensor | None, Tensor | None]:
    if not rows:
        return None, None
    params, grads = gradients.combined.cover(rows)
    if len(params) > 1:
        raise RuntimeError(
            "this optimizer needs each group's parameters in one flat buffer, but some differ in "
            "dtype or device, or have a private format. Give those a group of their own, or set "
            "torch.npu.config.allow_internal_format = False."
        )
    return params[0], grads[0]


def _forget_flat_state(optimizer: Any) -> None:
    if hasattr(optimizer, "_amp_stash"):  # `amp.reset` may have come since.
        optimizer._amp_stash.param_states_are_combined_by_group = False


_optimizer._ADDED += (_combine_params_and_grads_by_group, _check_already_combined_params_and_grads)

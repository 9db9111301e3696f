"""The grouped matmul, as one launch however many experts there are."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.dispatch import Objection
from apex_adapt.layers._grouped_matmul import zero_empty_groups

from .. import _chip
from .._layers import NpuLayers, require_elements

_MOST_GROUPS, _INNER_LIMIT = 1024, 65536
_ONE_RESULT, _BY_ROWS, _BY_TERMS = 2, 0, 2  # its `split_item`, and two of its `group_type`s


@NpuLayers.implements("grouped_matmul")
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    require_elements(a)
    require_elements(b)
    if _chip.is_first_generation():
        raise Objection("has no grouped matmul on this chip")
    splits_rows = b.dim() == 3
    stored_widths = (a.shape[1], *b.shape[1:]) if splits_rows else (len(a), b.shape[1])
    if not 2 <= len(ends) <= _MOST_GROUPS or max(stored_widths) >= _INNER_LIMIT:
        raise Objection(f"groups 2 to {_MOST_GROUPS} matrices, narrower than {_INNER_LIMIT}")
    a, b = (a.contiguous(), b) if splits_rows else (a.T.contiguous().T, b.contiguous())
    (product,) = torch.ops.npu.npu_grouped_matmul(
        [a],
        [b],
        group_list=ends,
        split_item=_ONE_RESULT,
        group_type=_BY_ROWS if splits_rows else _BY_TERMS,
        group_list_type=0,
    )
    if splits_rows:
        return product
    return zero_empty_groups(product.view(len(ends), len(a), b.shape[1]), ends)

"""torch_npu's grouped matmul of one tensor by another, and its limits, as the vendor has them."""

import math

import torch

from .kernels import _BY_NAME, _FLOATS, _KERNELS, _registers, _require

_BY_NAME.add("npu_grouped_matmul")


@_registers(_KERNELS, "npu_grouped_matmul")
def _grouped_matmul(device, x, weight, group_list, split_item, group_type, group_list_type, **rest):
    (x,), (weight,), ends = x, weight, group_list.tolist()
    _require(not device.first_generation, "aclnnGroupedMatmul is absent on the first generation")
    _require(not any(rest.values()), "no bias, quantization or activation is simulated")
    _require((split_item, group_list_type) == (2, 0), "one result and running sums are simulated")
    _require(x.dtype is weight.dtype and x.dtype in _FLOATS, "one float dtype")
    _require(group_list.dtype is torch.int64 and len(ends) <= 1024, "at most 1024 int64 groups")
    _require(sorted([0, *ends]) == [0, *ends], "ends that never fall")
    for operand in (x, weight):
        stored = operand if operand.is_contiguous() else operand.mT
        _require(stored.is_contiguous() and stored.shape[-1] < 65536, "an inner axis below 65536")
    groups = list(map(slice, [0, *ends], ends))
    if group_type == 0:
        _require(x.is_contiguous() and len(weight) == len(ends), "plain rows, and a matrix a group")
        _require(ends[-1] == len(x), "groups that cover every row")
        return [torch.cat([x[rows].float() @ w.float() for rows, w in zip(groups, weight)])]
    _require(group_type == 2 and weight.dim() == 2, "groups of rows or of terms")
    _require(x.T.is_contiguous() and weight.is_contiguous(), "only x is transposed")
    _require(ends[-1] == len(weight), "groups that cover every term")
    products = torch.stack([x[:, terms].float() @ weight[terms].float() for terms in groups])
    products[[terms.start == terms.stop for terms in groups]] = math.nan  # nothing is promised
    return [products]

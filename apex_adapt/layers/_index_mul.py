"""A gather and a product, as the message passing of force fields has them."""

from __future__ import annotations

from torch import Tensor

from ._arguments import check_floats, check_rank
from ._indices import IndexChecks, check_integers


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """`in1[idx1] * in2`, for in1 [M, features], in2 [N, features] and idx1 [N].

    It can be differentiated any number of times.
    """
    check_floats("in1", in1)
    check_floats("in2", in2, in1)
    check_rank("in1", in1, "M", "features")
    if in2.shape[1:] != in1.shape[1:]:
        raise ValueError(f"in2 must be [N, {in1.shape[1]}], but has shape {tuple(in2.shape)}")
    check_integers("idx1", idx1, (len(in2),), in1)
    checks = IndexChecks()
    if idx1.is_cpu:
        checks.values("idx1", idx1, (idx1 >= 0) & (idx1 < len(in1)), "a row of in1")
    else:  # which needs no assertion of its own
        idx1 = checks.indices(idx1, len(in1), "idx1", "rows of in1")
    # The gradient of `index_select` is an `index_add`, which is faster than that of indexing.
    return checks.spoil(in1.index_select(0, idx1) * in2)

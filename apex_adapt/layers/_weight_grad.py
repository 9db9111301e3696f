"""A dense layer's weight gradient, added to an accumulator by the matmul itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._arguments import check_floats
from ._op import FLOATS, check, declare

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_BLOCK = 2**22  # the elements of a rounded product that are held at a time


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """d_weight += d_output.T @ input, over all leading dimensions, for an fp32 `d_weight`.

    The product of 16-bit inputs is never rounded to 16 bits. Autograd does not see the call.
    """
    _accumulate(input, d_output, d_weight, torch.float32)


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, d_weight: Tensor) -> None:
    """`wgrad_gemm_accum_fp32` for a `d_weight` of the inputs' own dtype."""
    _accumulate(input, d_output, d_weight, input.dtype)


def _accumulate(x: Tensor, dy: Tensor, out: Tensor, dtype: torch.dtype) -> None:
    for name, tensor in (("input", x), ("d_output", dy), ("d_weight", out)):
        check_floats(name, tensor, x)
    if dy.dtype is not x.dtype or out.dtype is not dtype:
        raise TypeError(
            f"for an input of {x.dtype}, d_output must be {x.dtype} and d_weight {dtype}; "
            f"they are {dy.dtype} and {out.dtype}"
        )
    rows = x.shape[:-1].numel()
    if out.dim() != 2 or out.shape != dy.shape[-1:] + x.shape[-1:] or dy.shape[:-1].numel() != rows:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, dy, out))
        raise ValueError(
            f"input, d_output and d_weight must be [..., in], [..., out] and [out, in], with as "
            f"many rows in the first as in the second; they are {shapes}"
        )
    with torch.no_grad():
        weight_grad(x.reshape(rows, x.shape[-1]), dy.reshape(rows, dy.shape[-1]), out, False)


def _add_product(x: Tensor, dy: Tensor, out: Tensor, may_round: bool) -> None:
    """out += dy.T @ x, for matrices with any strides.

    x and dy share a dtype, and `out` has that dtype or fp32. Only `out` rounds the product, unless
    a matmul that cannot widen its result `may_round` it to x's dtype first.
    """
    if may_round and out.dtype is not x.dtype:
        rows = 1024 if x.is_cpu else max(_BLOCK // max(x.shape[1], 1), 1024)
        for block, columns in zip(out.split(rows), dy.split(rows, 1)):
            block += columns.T @ x
    else:
        out.addmm_(dy.T.to(out.dtype), x.to(out.dtype))


# Nothing of ours beats the vendor's matmul, so the reference is the op on every backend.
weight_grad = declare(
    "weight_grad(Tensor x, Tensor dy, Tensor(a!) out, bool may_round=False) -> ()",
    shapes=lambda *_: None,
    matmul=lambda x, dy, *_: (dy.shape[1], x.shape[1], x.shape[0]),
    arrange=lambda *args: args,
    composition=_add_product,
)(_add_product)


@check(FLOATS, ["fp32", "own"])
def _check_weight_grad(trial: Trial, dtype: torch.dtype, accumulator: str) -> None:
    """In fp32, the tolerance leaves no room to round the product to 16 bits."""
    wide = accumulator == "fp32"
    for rows in (0, 35):
        trial.restart()
        x, dy = trial.random(dtype, 2, rows, 24), trial.random(dtype, 2, rows, 17)
        start = trial.random(torch.float32 if wide else dtype, 17, 24)
        out = trial.place(start)
        accumulate = wgrad_gemm_accum_fp32 if wide else wgrad_gemm_accum_fp16
        accumulate(trial.place(x), trial.place(dy), out)
        expected = start.double() + torch.einsum("bri,bro->oi", x.double(), dy.double())
        trial.require_close("the sum", out, expected, 0 if wide else trial.rounding(dtype))

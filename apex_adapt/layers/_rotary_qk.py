"""Rotary position embedding in Hugging Face's form: queries and keys in one launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor

from ._arguments import check_floats
from ._op import FLOATS, check, contiguous, contiguous_rows, declare
from ._rotary import by_formula, check_alike, check_table, rotated

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Returns x * cos + rotate(x) * sin for q and for k, where rotate([a, b]) = [-b, a].

    Args:
        q: [batch, heads, sequence, channels], with any strides. The result has its dtype.
        k: The same, with any number of heads.
        cos: [batch or 1, sequence, rotated] or [sequence, rotated], with each frequency twice.
            The channels after the first `rotated` pass through. It gets no gradient.
        sin: As `cos`.
        unsqueeze_dim: Where the heads are. With 2, q and k are [batch, sequence, heads, channels].
    """
    check_floats("q", q)
    check_floats("k", k, q)
    check_table("cos", cos, q)
    check_table("sin", sin, q)
    check_alike(cos, sin, "cos and sin")
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"unsqueeze_dim is where the heads are, 1 or 2, not {unsqueeze_dim}")
    if k.dtype is not q.dtype:
        raise TypeError(f"q and k must have one dtype, but are {q.dtype} and {k.dtype}")
    _check_shapes(q.shape, k.shape, cos.shape, unsqueeze_dim)
    return rotate_queries_and_keys(q, k, cos, sin, unsqueeze_dim)


def rotate_queries_and_keys(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads: int
) -> tuple[Tensor, Tensor]:
    """`apply_rotary_pos_emb` of arguments that are known to fit."""
    if cos.dim() == 2:
        cos, sin = cos[None], sin[None]
    if heads == 1:
        return rotary_qk(q, k, cos, sin, has_tokens_first(q), False)
    q, k = rotary_qk(q.transpose(1, 2), k.transpose(1, 2), cos, sin, True, False)
    return q.transpose(1, 2), k.transpose(1, 2)


def has_tokens_first(x: Tensor) -> bool:
    """Whether x, which is [batch, heads, tokens, channels], has its tokens first in memory."""
    return bool(x.stride(1) < x.stride(2))


def _check_shapes(q: torch.Size, k: torch.Size, table: torch.Size, heads: int) -> None:
    tokens = 3 - heads
    if len(q) != 4 or len(k) != 4 or (k[0], k[tokens], k[3]) != (q[0], q[tokens], q[3]):
        raise ValueError(
            f"q and k have shapes {tuple(q)} and {tuple(k)}; they must have four dimensions, and "
            f"differ only in their heads, which are dimension {heads}"
        )
    has_batch = len(table) == 3 and (table[0] == 1 or table[0] == q[0])
    fits = (has_batch or len(table) == 2) and table[-2] == q[tokens]
    if not (fits and 0 < table[-1] <= q[3] and table[-1] % 2 == 0):
        raise ValueError(
            f"cos and sin have shape {tuple(table)}; it must be [{q[0]} or 1, {q[tokens]}, an even "
            f"number of channels from 2 to {q[3]}], or only the last two"
        )


def empty_result(x: Tensor, tokens_first: bool) -> Tensor:
    _, heads, tokens, channels = shape = x.shape
    inner = (channels, heads * channels) if tokens_first else (tokens * channels, channels)
    return x.new_empty_strided(shape, (heads * tokens * channels, *inner, 1))


def _shapes(q: Tensor, k: Tensor, cos: Any, sin: Any, tokens_first: bool, _: bool) -> Any:
    return empty_result(q, tokens_first), empty_result(k, tokens_first)


def _arrange(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *options: bool) -> Any:
    return contiguous_rows(q), contiguous_rows(k), contiguous(cos), contiguous(sin), *options


@declare(
    "rotary_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, bool tokens_first, bool backward) "
    "-> (Tensor q_out, Tensor k_out)",
    shapes=_shapes,
    flops=6,
    arrange=_arrange,
)
def rotary_qk(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, tokens_first: bool, backward: bool
) -> tuple[Tensor, ...]:
    """`rotary` of q and k, which are [batch, heads, tokens, channels].

    They have any strides in their first three dimensions. The tables are [batch or 1, tokens,
    rotated]. The results are contiguous or, if `tokens_first`, so with the tokens before the heads.
    """
    results = (rotated(x, cos[:, None], sin[:, None], 1, backward) for x in (q, k))
    return tuple(empty_result(y, tokens_first).copy_(y) for y in results)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    q, k, cos, sin, tokens_first, backward = inputs
    ctx.save_for_backward(cos, sin)
    ctx.shapes, ctx.options = (q.shape, k.shape), (tokens_first, not backward)


def _backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> Any:
    given: Any = dk if dq is None else dq
    dq = given.new_zeros(ctx.shapes[0]) if dq is None else dq
    dk = given.new_zeros(ctx.shapes[1]) if dk is None else dk
    return rotary_qk(dq, dk, *ctx.saved_tensors, *ctx.options)


rotary_qk.differentiate(_save, _backward)


@check(FLOATS, ["aligned", "offset"])
def _check_rotary_qk(trial: Trial, dtype: torch.dtype, placement: str) -> None:
    """q and k are views of one projection, and the tables exceed 1, as YaRN's can."""

    def split(packed: Tensor, heads: int) -> Sequence[Tensor]:
        q, k = packed[:, :, :5], packed[:, :, 5:]
        return (q, k) if heads == 2 else (q.transpose(1, 2), k.transpose(1, 2))

    def layer(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Any:
        q, k = split(packed, heads)
        return apply_rotary_pos_emb(q, k, cos, sin, heads)

    def oracle(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Any:
        tables = [table.double().unsqueeze(heads - 4) for table in (cos, sin)]
        return [by_formula(x, *tables) for x in split(packed, heads)]

    for batch, channels, table, heads in [
        (2, 64, (2, 6, 64), 1),
        (3, 12, (1, 6, 6), 1),
        (2, 140, (6, 128), 2),
        (0, 8, (1, 6, 8), 1),
    ]:
        trial.restart(placement)
        tables = [trial.random(dtype, *table).to(dtype if heads == 1 else torch.float32)]
        tables.append(tables[0].flip(-2) / 2)
        trial.compare(layer, oracle, [trial.random(dtype, batch, 6, 7, channels)], [*tables, heads])


@check()
def _check_rotary_qk_keeps_the_order_in_memory(trial: Trial) -> None:
    x, table = (trial.place(trial.random(torch.float32, *s)) for s in ((2, 4, 4, 8), (4, 8)))
    for q in (x, x.transpose(1, 2)):
        for y in apply_rotary_pos_emb(q, q, table, table):
            trial.require(y.stride() == q.stride(), f"strides {q.stride()} became {y.stride()}")
            exact = by_formula(q.cpu().double(), table.cpu().double(), table.cpu().double())
            trial.require_close("the result", y, exact)

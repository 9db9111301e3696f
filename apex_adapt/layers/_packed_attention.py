"""Attention within each of several sequences that lie end to end, without padding."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import check_floats, check_probability, check_rank
from ._indices import IndexChecks, check_integers, is_on_host
from ._sdpa import attend


def packed_attention(
    qkv: Tensor, cu_seqlens: Tensor, max_length: int, dropout: float = 0.0
) -> Tensor:
    """Non-causal attention on qkv [tokens, 3, heads, head_dim]. Returns [tokens, heads, head_dim].

    Sequence i is the tokens from `cu_seqlens[i]` to `cu_seqlens[i + 1]`, at most `max_length` of
    them. Tokens after the last sequence get zeros. `dropout` applies to the probabilities.
    """
    check_floats("qkv", qkv)
    check_rank("qkv", qkv, "tokens", "3", "heads", "head_dim")
    if qkv.shape[1] != 3:
        raise ValueError(f"qkv must have 3 parts in dimension 1, but has shape {tuple(qkv.shape)}")
    check_integers("cu_seqlens", cu_seqlens, (max(cu_seqlens.numel(), 1),), qkv)
    check_probability("dropout", dropout)
    first, lengths, checks = cu_seqlens[:1], cu_seqlens.diff(), IndexChecks()
    checks.values("cu_seqlens", first, first == 0, "0 at first")
    checks.values("cu_seqlens", cu_seqlens, cu_seqlens <= len(qkv), "at most the number of tokens")
    fit = (lengths >= 0) & (lengths <= max_length)
    checks.values("the lengths in cu_seqlens", lengths, fit, "from 0 to the maximum given")
    if len(lengths) == 0 or len(qkv) == 0 or max_length == 0:
        return qkv[:, 0] * 0
    if is_on_host(lengths):
        return _one_by_one(qkv, lengths.tolist(), dropout)
    return checks.spoil(_padded(qkv, cu_seqlens.long(), max_length, dropout))


def _one_by_one(qkv: Tensor, lengths: list[int], dropout: float) -> Tensor:
    """Spends nothing on padding, but needs the lengths on the host."""
    *sequences, rest = qkv.split([*lengths, len(qkv) - sum(lengths)])
    results = [_attend(sequence[None], None, dropout)[0] for sequence in sequences]
    return torch.cat([*results, results[0].new_zeros(rest[:, 0].shape)])


def _padded(qkv: Tensor, offsets: Tensor, max_length: int, dropout: float) -> Tensor:
    """One attention over the padded batch, with no size that depends on a value.

    The indices are clamped, so that wrong offsets read nothing outside the tensors.
    """
    starts, ends = offsets[:-1], offsets[1:]
    steps = torch.arange(max_length, device=qkv.device)
    sources = starts[:, None] + steps
    real = sources < ends[:, None]
    sources = sources.clamp(0, len(qkv) - 1)
    padded = qkv.index_select(0, sources.flatten()).unflatten(0, sources.shape)
    padded = padded.where(real[:, :, None, None, None], 0)
    visible = real | (steps == 0)  # an empty sequence sees one key, or its softmax would be NaN
    results = _attend(padded, visible[:, None, None], dropout).flatten(0, 1)

    tokens = torch.arange(len(qkv), device=qkv.device)
    sequence = torch.searchsorted(ends, tokens, right=True)
    inside = tokens < offsets[-1]
    places = (sequence * max_length + tokens - offsets[sequence]).clamp(0, len(results) - 1)
    return results.index_select(0, places).where(inside[:, None, None], 0)


def _attend(qkv: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    return attend(q, k, v, mask, dropout).transpose(1, 2)

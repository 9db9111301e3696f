"""`npu_fusion_attention`, on torch's `scaled_dot_product_attention`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._refusal import refuse

__all__ = ["npu_fusion_attention"]

_OP = "npu_fusion_attention"
_NO_LIMIT = 2**31 - 1
_SHARES_HEADS = torch.__version__ >= "2.5"  # whether SDPA has `enable_gqa`

_TO_BNSD = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3)}
"""Each layout's permutation, once H is split into N heads of D channels. S is the sequence."""


class _Mode(IntEnum):
    """`sparse_mode`. In modes 2 to 4 the mask is a fixed triangle, and only switches masking on."""

    DEFAULT = 0
    FULL_MASK = 1
    CAUSAL_FROM_START = 2
    CAUSAL_FROM_END = 3
    BAND = 4
    PREFIX = 5


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, None, None, None, None, None, None]:
    """dropout(softmax(scale * (query @ key.T + pse))) @ value, without the keys that are masked.

    True in `atten_mask` hides a key. In modes 0 and 5 the mask is complete, and `pre_tockens`,
    `next_tockens` and `prefix` only describe it, so that the NPU can skip blocks. `inner_precise`,
    `gen_mask_parallel`, `sync` and `softmax_layout` only tune the NPU's kernel.

    For causal attention, `sparse_mode=2` is the fast form: only without a mask can SDPA run its
    flash kernel, and in mode 0 the mask's values could hide anything.
    """
    if any(x is not None for x in (padding_mask, sink, dropout_mask)) or seed or offset:
        raise refuse(_OP, "padding_mask, sink, dropout_mask, seed or offset", "Leave it out.")
    if sparse_mode not in list(_Mode):
        raise refuse(_OP, f"sparse_mode={sparse_mode}", "Pass the whole mask, with sparse_mode=1.")
    attend = _Attention(
        pse, atten_mask, _Mode(sparse_mode), pre_tockens, next_tockens, scale, 1 - keep_prob
    )
    layout = input_layout.upper()
    if layout == "TND":
        _check_heads(query.shape[1], head_num)
        output = _packed(attend, query, key, value, actual_seq_qlen, actual_seq_kvlen)
    elif layout in _TO_BNSD:
        output = _batched(attend, query, key, value, head_num, layout)
    else:
        raise ValueError(f"input_layout must be TND, {', '.join(_TO_BNSD)}; got {input_layout!r}")
    return output, None, None, None, None, None, None


@dataclass(frozen=True)
class _Attention:
    """Attention over [batch, heads, sequence, channels], with one call's options."""

    bias: Tensor | None
    mask: Tensor | None
    mode: _Mode
    before: int
    after: int
    scale: float
    dropout: float

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = query.shape[2], key.shape[2]
        is_causal = self._is_causal(queries, keys)
        mask = None if is_causal else self._visible(queries, keys, query.device)
        if self.bias is not None:
            if self.bias.shape[-2] not in (1, queries):
                raise refuse(_OP, "a compressed pse", "Pass a row of it for each query.")
            bias = self.bias.to(query.dtype) * self.scale
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)

        options = {}
        group = query.shape[1] // key.shape[1]
        # A GPU's flash kernel shares heads, but takes no mask and no fp32. Its efficient kernel
        # takes those but shares no heads, and what is left holds all the scores.
        has_flash = mask is None and (query.is_cpu or query.element_size() == 2)
        if group > 1 and _SHARES_HEADS and has_flash:
            options["enable_gqa"] = True
        elif group > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        return F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, is_causal, scale=self.scale, **options
        )

    def _is_causal(self, queries: int, keys: int) -> bool:
        """Whether SDPA's own causal flag, which needs no mask in memory, says it all."""
        if self.mask is None or self.bias is not None:
            return False
        if self.mode is _Mode.BAND:
            return queries == keys <= self.before + 1 and self.after == 0
        if self.mode is _Mode.CAUSAL_FROM_END:
            return queries == keys
        return self.mode is _Mode.CAUSAL_FROM_START

    def _visible(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mode in (_Mode.DEFAULT, _Mode.FULL_MASK, _Mode.PREFIX):
            return self.mask[..., :queries, :keys] == 0  # Packed sequences share the longest's.
        everything = torch.ones(queries, keys, dtype=torch.bool, device=device)
        diagonal = 0 if self.mode is _Mode.CAUSAL_FROM_START else keys - queries
        if self.mode is _Mode.BAND:
            return everything.tril(diagonal + self.after).triu(diagonal - self.before)
        return everything.tril(diagonal)


def _batched(
    attend: _Attention, query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> Tensor:
    if "H" in layout:
        query = query.unflatten(-1, (heads, -1))
        key = key.unflatten(-1, (-1, query.shape[-1]))
        value = value.unflatten(-1, (key.shape[-2], -1))
    order = _TO_BNSD[layout]
    _check_heads(query.shape[order[1]], heads)
    output = attend(query.permute(order), key.permute(order), value.permute(order))
    output = output.movedim((0, 1, 2, 3), order).contiguous()
    return output.flatten(-2) if "H" in layout else output


def _packed(
    attend: _Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_ends: Sequence[int] | None,
    key_ends: Sequence[int] | None,
) -> Tensor:
    """Sequences that lie end to end in [tokens, heads, channels], with one SDPA call for each."""
    if query_ends is None or key_ends is None or len(query_ends) != len(key_ends):
        raise ValueError("TND needs actual_seq_qlen and actual_seq_kvlen, of the same length")
    if attend.bias is not None:
        raise refuse(_OP, "pse and the TND layout", "Pad the sequences, and use BNSD.")
    *queries, unused = _sequences(query, query_ends)
    outputs = list(map(attend, queries, _sequences(key, key_ends), _sequences(value, key_ends)))
    outputs.append(unused.new_zeros(*unused.shape[:-1], value.shape[-1]))
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _sequences(tokens: Tensor, ends: Sequence[int]) -> Sequence[Tensor]:
    """Each sequence as a batch of one, and then the tokens after the last."""
    start, lengths = 0, []
    for end in map(int, ends):
        lengths.append(max(end - start, 0))  # Trailing zeros in `ends` stand for no sequence.
        start += lengths[-1]
    if start > len(tokens):
        raise ValueError(f"the sequences end at token {start}, but there are {len(tokens)} tokens")
    return tokens.transpose(0, 1)[None].split([*lengths, len(tokens) - start], 2)


def _check_heads(heads: int, head_num: int) -> None:
    if heads != head_num:
        raise ValueError(f"head_num is {head_num}, but in this layout the query has {heads} heads")

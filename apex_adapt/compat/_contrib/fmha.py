"""`fmha`: `layers.packed_attention` as apex calls it. Its result is always fully written."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...layers import packed_attention


class FMHAFun:
    @staticmethod
    def apply(
        qkv: Tensor,
        cu_seqlens: Tensor,
        p_dropout: float,
        max_s: int,
        is_training: bool,
        zero_tensors: bool = False,
    ) -> Tensor:
        return packed_attention(qkv, cu_seqlens, int(max_s), p_dropout if is_training else 0.0)


class FMHA(nn.Module):
    """Takes its sizes and its dropout from a BERT configuration."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.p_dropout = config.attention_probs_dropout_prob
        self.h, self.hidden_size = config.num_attention_heads, config.hidden_size
        self.d, remainder = divmod(self.hidden_size, self.h)
        if remainder:
            raise ValueError(
                f"num_attention_heads={self.h} must divide hidden_size={self.hidden_size}"
            )

    def forward(
        self,
        qkv: Tensor,
        cu_seqlens: Tensor,
        max_s: int,
        is_training: bool = True,
        zero_tensors: bool = False,
    ) -> Tensor:
        qkv = qkv.reshape(-1, 3, self.h, self.d)
        return FMHAFun.apply(qkv, cu_seqlens, self.p_dropout, max_s, is_training).flatten(1)

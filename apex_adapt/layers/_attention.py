"""apex's multi-head attention modules, on `scaled_dot_product_attention`."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import check_floats, check_probability, check_rank
from ._norm import fused_layer_norm_affine
from ._norm_modules import FusedLayerNorm
from ._sdpa import attend
from ._softmax import scaled_masked_softmax, scaled_softmax


class _MultiheadAttn(nn.Module):
    out_proj_weight: Tensor
    out_proj_bias: Tensor | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float,
        bias: bool,
        include_norm_add: bool,
        impl: str,
        mask_additive: bool,
        projections: dict[str, int],
    ) -> None:
        """`projections` has each input projection's key, with {} for "weight" or "bias", and how
        many of q, k and v it makes.
        """
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide embed_dim={embed_dim}")
        if impl not in ("fast", "default"):
            raise ValueError(f"impl is {impl!r}; use 'fast' or 'default'")
        check_probability("dropout", dropout)
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.head_dim = embed_dim // num_heads
        self.dropout, self.bias, self.impl = dropout, bias, impl
        self.include_norm_add, self.mask_additive = include_norm_add, mask_additive

        # apex's order, by which an optimizer's checkpoint finds the parameters.
        self._projections = {**projections, "out_proj_{}": 1}
        for key, parts in self._projections.items():
            weight = nn.Parameter(torch.empty(parts * embed_dim, embed_dim))
            self.register_parameter(key.format("weight"), weight)
        for key, parts in self._projections.items():
            added = nn.Parameter(torch.empty(parts * embed_dim)) if bias else None
            self.register_parameter(key.format("bias"), added)
        if include_norm_add and impl == "fast":
            self.lyr_nrm_gamma_weights = nn.Parameter(torch.empty(embed_dim))
            self.lyr_nrm_beta_weights = nn.Parameter(torch.empty(embed_dim))
        elif include_norm_add:
            self.lyr_nrm = FusedLayerNorm(embed_dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for key, parts in self._projections.items():
            # With this gain, each part starts as a square matrix of its own would.
            gain = math.sqrt((parts + 1) / 2)
            nn.init.xavier_uniform_(getattr(self, key.format("weight")), gain)
            if self.bias:
                nn.init.zeros_(getattr(self, key.format("bias")))
        if self.include_norm_add:
            weight, bias = self._norm_parameters()
            nn.init.ones_(weight)
            nn.init.zeros_(bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        is_training: bool = True,
    ) -> tuple[Tensor, None]:
        """Takes [time, batch, embed_dim], and returns the same and None, as apex does.

        A non-zero entry of `key_padding_mask` [batch, keys] or `attn_mask` [queries, keys] hides a
        key. Dropout follows `is_training`, and not the module's mode. `value` is never read, and
        `need_weights` returns no weights.
        """
        self._check_sequence("query", query)
        x = query
        if self.include_norm_add:
            x = fused_layer_norm_affine(query, *self._norm_parameters(), self.embed_dim, 1e-5)
        q, k, v = self._queries_keys_values(x, key)
        mask = self._mask(key_padding_mask, attn_mask, q, k)
        dropout = self.dropout if is_training else 0.0
        heads = attend(q, k, v, mask, dropout)
        y = F.linear(heads.permute(2, 0, 1, 3).flatten(2), self.out_proj_weight, self.out_proj_bias)
        return (query + F.dropout(y, dropout) if self.include_norm_add else y), None

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, bias={self.bias}"

    def _queries_keys_values(self, x: Tensor, key: Tensor | None) -> list[Tensor]:
        raise NotImplementedError

    def _project(self, key: str, x: Tensor) -> list[Tensor]:
        """The parts as [batch, heads, time, head_dim]. The weight's rows alternate by head."""
        packed = F.linear(x, getattr(self, key.format("weight")), getattr(self, key.format("bias")))
        parts = packed.unflatten(2, (self.num_heads, self._projections[key], self.head_dim))
        return [part.permute(1, 2, 0, 3) for part in parts.unbind(3)]

    def _norm_parameters(self) -> tuple[Tensor, Tensor]:
        if self.impl == "fast":
            return self.lyr_nrm_gamma_weights, self.lyr_nrm_beta_weights
        assert self.lyr_nrm.weight is not None
        assert self.lyr_nrm.bias is not None
        return self.lyr_nrm.weight, self.lyr_nrm.bias

    def _mask(
        self, padding: Tensor | None, pairs: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
        """Both masks as the one that torch takes, in which True keeps a key."""
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        mask = None
        if padding is not None:
            _check_mask("key_padding_mask", padding, "batch, keys", (batch, keys))
            padding = padding[:, None, None]
            mask = _additive(padding, q.dtype) if self.mask_additive else padding == 0
        if pairs is not None:
            if self.mask_additive:
                raise ValueError("mask_additive is for key_padding_mask; leave attn_mask out")
            _check_mask("attn_mask", pairs, "queries, keys", (queries, keys))
            mask = pairs == 0 if mask is None else mask & (pairs == 0)
        return mask

    def _check_sequence(self, name: str, x: Tensor) -> None:
        check_floats(name, x)
        if x.dim() != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(
                f"{name} must be [time, batch, {self.embed_dim}], but has shape {tuple(x.shape)}"
            )


class SelfMultiheadAttn(_MultiheadAttn):
    """Attention of a sequence to itself. `forward` reads `query` alone.

    `embed_dim` is split among `num_heads`. `dropout` applies to the attention weights, and `bias`
    gives the projections one.

    `include_norm_add` makes it `query + dropout(attention(LayerNorm(query)))`; `impl` only chooses
    that norm's keys in the state dict. `separate_qkv_params` keeps three weights in place of one.
    With `mask_additive`, `key_padding_mask` holds floats that are added to the scores.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
        separate_qkv_params: bool = False,
        mask_additive: bool = False,
    ) -> None:
        inputs = {"q_{}": 1, "k_{}": 1, "v_{}": 1} if separate_qkv_params else {"in_proj_{}": 3}
        super().__init__(
            embed_dim, num_heads, dropout, bias, include_norm_add, impl, mask_additive, inputs
        )
        self.separate_qkv_params = separate_qkv_params

    def _queries_keys_values(self, x: Tensor, key: Tensor | None) -> list[Tensor]:
        if self.separate_qkv_params:
            return self._project("q_{}", x) + self._project("k_{}", x) + self._project("v_{}", x)
        return self._project("in_proj_{}", x)


class EncdecMultiheadAttn(_MultiheadAttn):
    """Attention of `query` to `key`, from which the values come too. See `SelfMultiheadAttn`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = False,
        include_norm_add: bool = False,
        impl: str = "fast",
    ) -> None:
        inputs = {"in_proj_{}_q": 1, "in_proj_{}_kv": 2}
        super().__init__(embed_dim, num_heads, dropout, bias, include_norm_add, impl, False, inputs)

    def _queries_keys_values(self, x: Tensor, key: Tensor | None) -> list[Tensor]:
        if key is None:
            raise TypeError("EncdecMultiheadAttn needs key, the encoder's output")
        self._check_sequence("key", key)
        if key.shape[1] != x.shape[1]:
            raise ValueError(f"query has a batch of {x.shape[1]}, but key one of {key.shape[1]}")
        return self._project("in_proj_{}_q", x) + self._project("in_proj_{}_kv", key)


def fast_mask_softmax_dropout_func(
    is_training: bool,
    heads: int,
    inputs: Tensor,
    pad_mask: Tensor | None,
    mask_additive: bool,
    dropout_prob: float,
) -> Tensor:
    """The mask, softmax and dropout of attention alone, on scores [batch * heads, queries, keys].

    `pad_mask` [batch, keys] hides a key where it is non-zero, or with `mask_additive` is added.
    """
    check_floats("inputs", inputs)
    check_rank("inputs", inputs, "batch * heads", "queries", "keys")
    if heads < 1 or inputs.shape[0] % heads:
        raise ValueError(f"heads={heads} must divide the first size of {tuple(inputs.shape)}")
    scores = inputs.unflatten(0, (inputs.shape[0] // heads, heads))
    if pad_mask is None:
        weights = scaled_softmax(scores, 1.0)
    else:
        _check_mask("pad_mask", pad_mask, "batch, keys", (scores.shape[0], scores.shape[3]))
        mask = pad_mask[:, None, None]
        if mask_additive:
            weights = scaled_softmax(scores + _additive(mask, scores.dtype), 1.0)
        else:
            weights = scaled_masked_softmax(scores, mask != 0, 1.0)
    return F.dropout(weights, dropout_prob, is_training).flatten(0, 1)


def _check_mask(name: str, mask: Tensor, layout: str, shape: tuple[int, int]) -> None:
    if mask.shape != shape:
        raise ValueError(f"{name} must be [{layout}], {shape}, but has shape {tuple(mask.shape)}")


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if not mask.is_floating_point():
        raise TypeError(f"with mask_additive the mask must hold floats, not {mask.dtype}")
    return mask.to(dtype)

"""An embedding and a loss for a vocabulary that is cut across the tensor-parallel ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...layers._indices import check_integers
from . import mappings
from .parallel_state import TENSOR
from .shards import Initializer, new_shard
from .sizes import VocabUtility, require
from .stray_ids import check_ids


class VocabParallelEmbedding(nn.Module):
    """Each rank holds a run of the rows, and all get the whole result."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: Initializer = nn.init.xavier_normal_,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.vocab_start_index, self.vocab_end_index = (
            VocabUtility.vocab_range_from_global_vocab_size(
                num_embeddings, TENSOR.rank(), TENSOR.size()
            )
        )
        self.weight, _ = new_shard(
            (num_embeddings, embedding_dim), 0, 1, init_method, params_dtype, use_cpu_initialization
        )
        self.num_embeddings_per_partition = len(self.weight)

    def forward(self, input_: Tensor) -> Tensor:
        check_ids(input_, self.num_embeddings)
        rows, is_own = _own_rows(input_, len(self.weight))
        found = F.embedding(rows, self.weight).where(is_own.unsqueeze(-1), 0)
        return mappings.reduce_from_tensor_model_parallel_region(found)


def _own_rows(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each id's place in this rank's `count` rows, or 0, and whether it is there."""
    rows = ids.long() - TENSOR.rank() * count
    is_own = (rows >= 0) & (rows < count)
    return rows.where(is_own, 0), is_own


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    """Each target's loss, from this rank's columns of the logits. All ranks get the same.

    `label_smoothing` is spread over the wrong classes alone, where torch's includes the right one.
    """
    logits = vocab_parallel_logits
    require(0 <= label_smoothing < 1, f"label_smoothing must be in [0, 1); got {label_smoothing}")
    check_integers("target", target, tuple(logits.shape[:-1]), logits)
    classes = logits.shape[-1] * TENSOR.size()
    check_ids(target, classes)
    return _CrossEntropy.apply(logits, target, label_smoothing / max(classes - 1, 1), classes)


class _CrossEntropy(torch.autograd.Function):
    """Every class has the weight `floor`, and the target has the rest of 1 on top."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, floor: float, classes: int) -> Tensor:
        columns, is_own = _own_rows(target.unsqueeze(-1), logits.shape[-1])
        # A shard of nothing but padding may be all -inf.
        wide = torch.promote_types(logits.dtype, torch.float32)
        peak = logits.amax(-1, keepdim=True).to(wide).clamp(min=torch.finfo(wide).min)
        shifted = logits - peak
        parts = [peak, logits.gather(-1, columns).to(wide).where(is_own, 0)]
        parts.append(shifted.sum(-1, keepdim=True) if floor else torch.zeros_like(peak))
        parts.append(shifted.exp_().sum(-1, keepdim=True))

        # Four numbers for each row and rank are all that travels.
        joined = mappings.gather_from_sequence_parallel_region(torch.stack(parts)[None])
        peaks, picked, sums, masses = joined.unbind(1)
        peak = peaks.amax(0)
        log_mass = (masses * (peaks - peak).exp()).sum(0).log()
        loss = log_mass - (1 - floor * classes) * (picked.sum(0) - peak)
        if floor:
            loss -= floor * (sums + (peaks - peak) * logits.shape[-1]).sum(0)

        ctx.save_for_backward(logits, columns, is_own, peak, log_mass)
        ctx.floor, ctx.rest = floor, 1 - floor * classes
        return loss.squeeze(-1).to(logits.dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None, None, None]:
        logits, columns, is_own, peak, log_mass = ctx.saved_tensors
        grad = (logits - peak).sub_(log_mass).exp_()
        if ctx.floor:
            grad -= ctx.floor
        grad.scatter_add_(-1, columns, is_own.to(grad.dtype) * -ctx.rest)
        return grad.mul_(dloss.unsqueeze(-1)).to(logits.dtype), None, None, None

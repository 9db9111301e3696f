"""The ops that are a few lines of plain torch."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._refusal import refuse

__all__ = [
    "fast_gelu",
    "get_npu_format",
    "get_storage_size",
    "npu_alloc_float_status",
    "npu_bert_apply_adam",
    "npu_bmmV2",
    "npu_clear_float_status",
    "npu_confusion_transpose",
    "npu_dtype_cast",
    "npu_fast_gelu",
    "npu_format_cast",
    "npu_gelu",
    "npu_indexing",
    "npu_linear",
    "npu_max",
    "npu_min",
    "npu_mish",
    "npu_one_hot",
    "npu_pad",
    "npu_silu",
    "npu_softmax_cross_entropy_with_logits",
    "npu_transpose",
]

_FORMAT_ND = 2
_STATUS_LENGTH = 8


def fast_gelu(input: Tensor) -> Tensor:
    """The sigmoid approximation of GELU, not the tanh one."""
    return input * torch.sigmoid(1.702 * input)


npu_fast_gelu = fast_gelu


def npu_gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(input, approximate=approximate)


def npu_mish(input: Tensor) -> Tensor:
    return F.mish(input)


def npu_silu(input: Tensor) -> Tensor:
    return F.silu(input)


def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


def npu_bmmV2(input: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    """`output_sizes`, unless it is empty, is a shape that the batch dimensions are summed to."""
    product = input @ mat2
    return product.sum_to_size(*output_sizes) if len(output_sizes) else product


def npu_transpose(input: Tensor, perm: Sequence[int], require_contiguous: bool = True) -> Tensor:
    """The result is contiguous either way: the flag is about the input of the NPU's kernel."""
    return input.permute(*perm).contiguous()


def npu_confusion_transpose(
    input: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    """Permutes and reshapes, in either order. Callers `view` the result, so it is contiguous."""
    if transpose_first:
        return input.permute(*perm).contiguous().view(*shape)
    return input.reshape(*shape).permute(*perm).contiguous()


def npu_one_hot(
    input: Tensor, num_classes: int = -1, depth: int = 1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """`depth` counts the classes. `num_classes`, despite its name, is the axis that they get."""
    if num_classes not in (-1, input.dim()):  # torch_npu shapes its result for the last axis.
        raise ValueError(
            f"num_classes is the axis of the classes, and must be the last, -1; got {num_classes}. "
            "Pass the number of classes as depth."
        )
    is_on = input.unsqueeze(-1) == torch.arange(depth, device=input.device)
    return torch.full_like(is_on, off_value, dtype=torch.float32).masked_fill_(is_on, on_value)


def npu_softmax_cross_entropy_with_logits(input: Tensor, labels: Tensor) -> Tensor:
    """One loss for each row. The labels are weights of the classes, and are not normalized."""
    wide = torch.promote_types(input.dtype, torch.float32)
    return -(labels * input.log_softmax(-1, dtype=wide)).sum(-1).to(input.dtype)


def npu_max(input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = input.max(dim, keepdim)
    return values, indices.int()


def npu_min(input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = input.min(dim, keepdim)
    return values, indices.int()


def npu_pad(input: Tensor, paddings: Sequence[int]) -> Tensor:
    """Pads with zeros. The (before, after) pairs start at the first axis, unlike `F.pad`'s."""
    if len(paddings) > 2 * input.dim():
        raise ValueError(f"paddings has {len(paddings)} entries, but input has {input.dim()} axes")
    sizes = [*paddings, *[0] * (2 * input.dim() - len(paddings))]
    pairs = list(zip(sizes[::2], sizes[1::2]))
    return F.pad(input, [size for pair in reversed(pairs) for size in pair])


def npu_indexing(
    input: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """A copy of a strided slice. Bit i of each mask is about entry i of the three lists."""
    if not len(begin) == len(end) == len(strides):
        raise ValueError(f"begin, end and strides differ in length: {begin}, {end}, {strides}")
    index: list[Any] = []
    for entry, (start, stop, step) in enumerate(zip(begin, end, strides)):
        bit = 1 << entry
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(start)
        elif step < 0:
            raise refuse("npu_indexing", "a negative stride", "Use torch.flip.")
        else:
            index.append(
                slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step)
            )
    return input[tuple(index)].clone(memory_format=torch.contiguous_format)


def npu_dtype_cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    return input.to(dtype)


def npu_format_cast(input: Tensor, acl_format: int) -> Tensor:
    """Other devices have no private formats."""
    return input


def get_npu_format(input: Tensor) -> int:
    return _FORMAT_ND


def get_storage_size(input: Tensor) -> int:
    """The elements in the whole storage, which a view shares with its base."""
    return input.untyped_storage().nbytes() // input.element_size()


def npu_alloc_float_status(input: Tensor) -> Tensor:
    return input.new_zeros(_STATUS_LENGTH)


def npu_clear_float_status(input: Tensor, mode: int = 0) -> Tensor:
    """Other devices have no status register, so it is always clear.

    `npu_get_float_status` has no portable form: a script that relied on it would miss overflows.
    """
    return input.new_zeros(_STATUS_LENGTH)


@torch.no_grad()
def npu_bert_apply_adam(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: float,
    global_grad_norm: float,
    weight_decay: float,
    step_size: float | None = None,
    adam_mode: int = 0,
    *,
    out: Sequence[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates `out`, which is (weight, mean, variance), by Adam without bias correction.

    In mode 0 a positive `max_grad_norm` clips the gradient to a global norm of 1, whatever its
    value. Mode 1 does not clip, and has `step_size` in place of `lr` for all but the decay.
    """
    weight, mean, variance = out
    rate = lr if adam_mode == 0 or step_size is None else step_size
    if adam_mode == 0 and max_grad_norm > 0 and 1 < global_grad_norm < math.inf:
        grad = grad / global_grad_norm
    mean.lerp_(grad, 1 - beta1)
    variance.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    weight.mul_(1 - lr * weight_decay).addcdiv_(mean, variance.sqrt().add_(epsilon), value=-rate)
    return weight, mean, variance

"""Orthogonalises stacks of matrices, on one device or shared out among ranks."""

from __future__ import annotations

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..dispatch._runtime import runtime

Rounds = Sequence[Sequence[float]]

_LEAST_MERGED_SIDE = 128  # below it there is little to save, and bf16 has less to average over


def newton_schulz(x: Tensor, rounds: Rounds, eps: float) -> Tensor:
    """Brings the singular values of each matrix of `x`, which it overwrites, close to 1.

    A round with the coefficients (a, b, c) maps each singular value s to a s + b s^3 + c s^5.
    """
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    x.div_(norms.clamp_(min=max(eps, torch.finfo(x.dtype).tiny)))
    is_wide = x.shape[1] <= x.shape[2]
    for merged in _merged_rounds(rounds, x):
        gram = _product(x, x.mT) if is_wide else _product(x.mT, x)
        multiple, rest = _polynomial(gram, merged)
        x = _product(rest, x, x, multiple) if is_wide else _product(x, rest, x, multiple)
    return x


def _merged_rounds(rounds: Rounds, x: Tensor) -> list[Rounds]:
    """The rounds, alone or in pairs. A pair trades two products with `x` for three square ones.

    In bf16 only the first pair is as accurate as its rounds would be apart.
    """
    short, long = sorted(x.shape[1:])
    paired = len(rounds) // 2 * 2 if short >= _LEAST_MERGED_SIDE and long >= 2 * short else 0
    if x.dtype is torch.bfloat16:
        paired = min(paired, 2)
    pairs = [rounds[start : start + 2] for start in range(0, paired, 2)]
    return [*pairs, *([single] for single in rounds[paired:])]


def _polynomial(gram: Tensor, rounds: Rounds) -> tuple[float, Tensor]:
    """(k, Z), where these rounds multiply X by k I + Z. `gram` is X X^T."""
    a, b, c = rounds[0]
    first = _product(gram, gram, gram, b, c)
    if len(rounds) == 1:
        return a, first
    half = _product(first, gram, gram, a)
    later_a, later = _polynomial(_product(half, first, half, a), rounds[1:])
    return a * later_a, _product(later, first, first.mul(later_a).add_(later, alpha=a), 1)


def _product(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 0, alpha: float = 1
) -> Tensor:
    """beta * addend + alpha * left @ right. Autocast leaves an op with `out=` alone."""
    out = left.new_empty(len(left), left.shape[1], right.shape[2])
    if addend is None:
        return torch.bmm(left, right, out=out)
    return torch.baddbmm(addend, left, right, beta=beta, alpha=alpha, out=out)


def share_out(function: Callable[[Tensor], Tensor], x: Tensor, groups: Sequence[Any]) -> Tensor:
    """`function(x)`, where each rank of these process groups computes only some of the matrices."""
    if not groups:
        return function(x)
    group, rank = groups[0], dist.get_rank(groups[0])
    shares = x.tensor_split(min(dist.get_world_size(group), len(x)))
    if rank < len(shares):
        shares[rank].copy_(share_out(function, shares[rank], groups[1:]))
    owners = dist.get_process_group_ranks(group or dist.group.WORLD)
    for work in [dist.broadcast(*each, group, async_op=True) for each in zip(shares, owners)]:
        work.wait()
    return x


def gathered(shards: Tensor, like: Any) -> Tensor:
    """A stack of whole tensors, from that of this rank's shards of DTensors `like` this one."""
    # With the stack's dimension last, the placements hold for the stack too.
    whole = torch.empty(*like.shape, len(shards), device="meta")
    stack = type(like).from_local(
        shards.movedim(0, -1).contiguous(),
        like.device_mesh,
        like.placements,
        run_check=False,
        shape=whole.shape,
        stride=whole.stride(),
    )
    return stack.full_tensor().movedim(-1, 0).contiguous()


def scattered(wholes: Tensor, like: Any) -> Tensor:
    """The reverse of `gathered`. It needs no collective."""
    stack = type(like).from_local(wholes.movedim(0, -1), like.device_mesh, run_check=False)
    return stack.redistribute(placements=like.placements).to_local().movedim(-1, 0)


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the device has instructions for its products, and otherwise fp32."""
    if device.type == "cpu":
        is_fast = _cpu_multiplies_bfloat16()
    else:
        is_fast = runtime().on(device).profile.supports_bfloat16
    return torch.bfloat16 if is_fast else torch.float32


@lru_cache(maxsize=None)
def _cpu_multiplies_bfloat16() -> bool:
    """oneDNN also takes bf16 on other AVX-512 processors, but more slowly than fp32."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))

"""The transducer loss, the focal loss and the group norm, beside their fastest peers."""

from __future__ import annotations

from contextlib import suppress
from typing import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from apex_adapt import layers

from .compositions import Case, both_passes, compared, integers, random
from .results import Row

BATCH, FRAMES, LABELS, CLASSES = 8, 150, 40, 1000


def plain_transducer_loss(x: Tensor, labels: Tensor) -> Tensor:
    """For full lengths and a blank of 0: a scan over the frames, with autograd for backward."""
    log_p = x.log_softmax(3, torch.float32)
    columns = F.pad(F.pad(labels.long(), (0, 1))[:, None, :, None], (1, 0))
    blank, label = log_p.gather(3, columns.expand(-1, x.shape[1], -1, -1)).unbind(3)
    climbs, blanks = F.pad(label.cumsum(2), (1, -1)).unbind(1), blank.unbind(1)
    alpha = climbs[0]
    for climb, before in zip(climbs[1:], blanks):
        alpha = climb + (alpha + before - climb).logcumsumexp(1)
    return -(alpha + blanks[-1])[:, -1]


def transducer(dtype: torch.dtype) -> tuple[Case, Callable[[], Tensor] | None]:
    """Also returns torchaudio's, where that imports and takes the dtype."""
    x = random(BATCH, FRAMES, LABELS + 1, CLASSES, dtype=dtype)
    labels = torch.randint(1, CLASSES, (BATCH, LABELS), dtype=torch.int32, device=x.device)
    arguments = x, labels, integers([FRAMES] * BATCH), integers([LABELS] * BATCH)
    case = Case(
        lambda: layers.transducer_loss(*arguments, 0), lambda: plain_transducer_loss(x, labels), [x]
    )
    if dtype is torch.float32:
        with suppress(ImportError, OSError):  # its wheel on PyPI needs a CUDA build of torch
            from torchaudio.functional import rnnt_loss

            return case, lambda: rnnt_loss(*arguments, blank=0, reduction="none")
    return case, None


def focal(dtype: torch.dtype) -> Case:
    x = random(100_000, 80, dtype=dtype)
    labels = torch.randint(-1, 80, (100_000,), device=x.device)
    hot = F.one_hot(labels + 1)[:, 1:].to(dtype)

    def stock() -> Tensor:
        entropy, p = F.binary_cross_entropy_with_logits(x, hot, reduction="none"), x.sigmoid()
        wrong = hot * (1 - p) + (1 - hot) * p
        return ((0.75 - 0.5 * hot) * wrong**2 * entropy).sum(dtype=torch.float32) / 100

    return Case(lambda: layers.focal_loss(x, labels, 100, 80, 0.25, 2.0), stock, [x])


def group_norm(dtype: torch.dtype, memory_format: torch.memory_format) -> Case:
    x = random(8, 320, 64, 64, dtype=dtype).detach().contiguous(memory_format=memory_format)
    weight, bias = random(320, dtype=dtype), random(320, dtype=dtype)
    return Case(
        lambda: layers.fused_group_norm(x, 32, weight, bias, act="silu"),
        lambda: F.silu(F.group_norm(x, 32, weight, bias)),
        [x.requires_grad_(), weight, bias],
    )


def _timed(name: str, case: Case, stock: Callable[[], Tensor] | None = None) -> Row:
    forwards = {"ours": case.ours, "stock": stock or case.stock}
    torch.testing.assert_close(*(each() for each in forwards.values()), rtol=0.02, atol=0.05)
    return compared(
        name, {key: both_passes(each, case.leaves) for key, each in forwards.items()}, 7
    )


def contrib_kernels() -> Iterator[Row]:
    """The transducer loss, the focal loss and the group norm with SiLU.

    Forward plus backward with the default allocator, as medians of interleaved runs. The peer is
    the same maths in eager torch, and for the transducer also torchaudio's `rnnt_loss`, if that
    imports. The focal loss's peer gets its one-hot targets ready made. The peers make large
    temporaries, so they take two or three times as long whenever glibc maps those afresh.
    """
    for dtype, kind in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
        case, torchaudio = transducer(dtype)
        name = f"Transducer loss, {list(case.leaves[0].shape)}, {kind}"
        yield _timed(name, case)
        if torchaudio:
            yield _timed(f"{name}, beside torchaudio", case, torchaudio)
        yield _timed(f"Focal loss, [100000, 80], {kind}", focal(dtype))
        name = f"Group norm with SiLU, [8, 320, 64, 64], {kind}"
        yield _timed(f"{name}, channels-last", group_norm(dtype, torch.channels_last))
        yield _timed(f"{name}, contiguous", group_norm(dtype, torch.contiguous_format))

"""The loss of a transducer (RNN-T), with the softmax fused in. It keeps two lattices for backward.

A path runs through the cells (frame t, state u) of a sequence's lattice. It leaves a cell by a
blank, to the next frame, or by label u, to the next state. It ends with the last cell's blank.

- `beta[t, u]` is the log-probability of all ways from the cell to the end.
- `alpha[t, u]` is that of all ways to the cell, minus the log-sum-exp of the cell's logits. Adding
  a raw logit to it gives the ways through that logit, and backward needs no third lattice.
"""

from __future__ import annotations

import math
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import check_floats, check_rank
from ._indices import IndexChecks, check_integers, packed_positions
from ._op import FLOATS, check, declare, empty_like, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_NEVER = -1e30  # the reference's log(0): with -inf, the gradient of logaddexp would be NaN


def transducer_loss(
    x: Tensor,
    label: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    blank_idx: int,
    batch_offset: Tensor | None = None,
    max_f_len: int | None = None,
) -> Tensor:
    """Each sequence's negative log-likelihood, as [batch], and in fp32 for 16-bit logits too.

    Args:
        x: Raw logits [batch, frames, labels + 1, classes]. Packed, they are [cells, classes]: only
            the cells within the lengths, in the same order.
        label: [batch, labels]. The entries past a sequence's length may be anything.
        f_len: Each sequence's number of frames, at least 1.
        y_len: Each sequence's number of labels.
        blank_idx: The class that moves to the next frame.
        batch_offset: For packed logits, cumsum(f_len * (y_len + 1)).
        max_f_len: For packed logits, the largest of `f_len`, or more.
    """
    checks = IndexChecks()
    arguments = _checked(checks, x, label, f_len, y_len, blank_idx, batch_offset, max_f_len)
    return checks.spoil(lattices(*arguments)[0])


class TransducerLoss(nn.Module):
    """`transducer_loss` as apex has it, whose result is in the dtype of the logits.

    `packed_input` says which form the logits have. The other two options chose apex's kernels.
    """

    def __init__(
        self, fuse_softmax_backward: bool = True, opt: int = 1, packed_input: bool = False
    ) -> None:
        super().__init__()
        self.packed_input = packed_input

    def forward(
        self,
        x: Tensor,
        label: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        blank_idx: int,
        batch_offset: Tensor | None = None,
        max_f_len: int | None = None,
        debug_list: list[Tensor] | None = None,
    ) -> Tensor:
        """An empty `debug_list` gets the usual alpha and beta, each [batch, frames, labels + 1]."""
        if self.packed_input and batch_offset is None:
            raise ValueError("packed_input needs batch_offset = cumsum(f_len * (y_len + 1))")
        offsets = batch_offset if self.packed_input else None
        checks = IndexChecks()
        arguments = _checked(checks, x, label, f_len, y_len, blank_idx, offsets, max_f_len)
        loss, alpha, beta = lattices(*arguments)
        if debug_list is not None and not debug_list:
            rows = _Rows.of(*arguments[:-1])
            lse = rows.to_lattice(rows.logits.logsumexp(1), 0)
            debug_list += [(alpha + lse).detach(), beta.detach()]
        return checks.spoil(loss).to(x.dtype)


def _checked(
    checks: IndexChecks,
    x: Tensor,
    label: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    blank: int,
    offsets: Tensor | None,
    frames: int | None,
) -> tuple[Any, ...]:
    """The op's arguments."""
    check_floats("x", x)
    if offsets is None:
        check_rank("x", x, "batch", "frames", "labels + 1", "classes")
        batch, frames, labels = x.shape[0], x.shape[1], x.shape[2] - 1
    else:
        check_rank("packed x", x, "cells", "classes")
        check_rank("label", label, "batch", "labels")
        batch, labels = label.shape
        if frames is None:
            raise ValueError("packed logits need max_f_len, the largest of f_len")
        frames = int(frames) if isinstance(frames, Tensor) else frames
    check_integers("label", label, (batch, labels), x)
    check_integers("f_len", f_len, (batch,), x)
    check_integers("y_len", y_len, (batch,), x)
    classes = x.shape[-1]
    if not 0 <= blank < classes:
        raise IndexError(f"blank_idx is {blank}, but must be one of the {classes} classes")

    fit = (f_len >= 1) & (f_len <= frames)
    f_len = checks.values("f_len", f_len, fit, "from 1 to the number of frames", safe=1)
    fit = (y_len >= 0) & (y_len <= labels)
    y_len = checks.values("y_len", y_len, fit, "from 0 to label's width")
    is_padding = torch.arange(labels, device=x.device) >= y_len[:, None]
    fit = is_padding | ((label >= 0) & (label < classes))
    label = checks.values("label", label, fit, "a class of x")
    if offsets is not None:
        checks.offsets(offsets, f_len.long() * (y_len + 1), len(x), "cumsum(f_len * (y_len + 1))")
        offsets = offsets.long()
    return x.flatten(0, -2), label.int(), f_len.int(), y_len.int(), offsets, frames, blank


class _Rows(NamedTuple):
    """The rows of the logits, with the cell that each belongs to."""

    logits: Tensor  # zeros outside the lengths
    cells: tuple[Tensor, Tensor, Tensor]  # the sequence, the frame and the state
    inside: Tensor
    has_label: Tensor
    labels: Tensor  # 0 where there is none
    shape: tuple[int, int, int]  # of a lattice

    @staticmethod
    def of(
        logits: Tensor,
        labels: Tensor,
        f_len: Tensor,
        y_len: Tensor,
        offsets: Tensor | None,
        frames: int,
    ) -> _Rows:
        batch, states = len(labels), labels.shape[1] + 1
        if offsets is None:
            rows = torch.arange(len(logits), device=logits.device)
            b, t, u = (
                rows // max(frames * states, 1),
                rows // states % max(frames, 1),
                rows % states,
            )
        else:
            b, t, u = packed_positions(offsets, y_len + 1, len(logits))
            t = t.clamp(max=frames - 1)
        inside = (t < f_len[b]) & (u <= y_len[b])
        has_label = inside & (u < y_len[b])
        own = F.pad(labels, (0, 1))[b, u].where(has_label, 0).long()
        values = wide(logits).where(inside[:, None], 0)
        return _Rows(values, (b, t, u), inside, has_label, own, (batch, frames, states))

    def to_lattice(self, values: Tensor, outside: float) -> Tensor:
        lattice = values.new_full(self.shape, outside)
        return lattice.index_put(self.cells, values.where(self.inside, outside))


def _shapes(logits: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    lattice = labels.shape[0], rest[3], labels.shape[1] + 1
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return tuple(logits.new_empty(shape, dtype=dtype) for shape in (lattice[:1], lattice, lattice))


@declare(
    "transducer_loss(Tensor logits, Tensor labels, Tensor f_len, Tensor y_len, Tensor? offsets, "
    "SymInt frames, int blank) -> (Tensor loss, Tensor alpha, Tensor beta)",
    shapes=_shapes,
    flops=4,
)
def lattices(
    logits: Tensor,
    labels: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    offsets: Tensor | None,
    frames: int,
    blank: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits are [rows, classes], offsets int64, the other integers int32. Outside cells get 0."""
    rows = _Rows.of(logits, labels, f_len, y_len, offsets, frames)
    lse = rows.logits.logsumexp(1)
    at_label = rows.logits.gather(1, rows.labels[:, None])[:, 0].where(rows.has_label, _NEVER)
    by_blank = rows.to_lattice(rows.logits[:, blank] - lse, _NEVER)
    by_label = rows.to_lattice(at_label - lse, _NEVER)
    alpha, beta = (x[rows.cells] for x in _sum_paths(by_blank, by_label, f_len, y_len))
    alpha, beta = rows.to_lattice(alpha - lse, 0), rows.to_lattice(beta, 0)
    return -beta[:, :1, :1].sum((1, 2)), alpha, beta


def _sum_paths(
    by_blank: Tensor, by_label: Tensor, f_len: Tensor, y_len: Tensor
) -> tuple[Tensor, Tensor]:
    """The usual alpha and beta. An anti-diagonal depends only on the last, so each is one step."""
    (batch, frames, states), device = by_blank.shape, by_blank.device
    if by_blank.numel() == 0:
        return by_blank, by_label
    u = torch.arange(states, device=device)
    t = torch.arange(frames + states - 1, device=device)[:, None] - u  # [diagonal, state]
    blanks, labels = (
        x[:, t.clamp(0, frames - 1), u].where((t >= 0) & (t < frames), _NEVER).unbind(1)
        for x in (by_blank, by_label)
    )
    never = by_blank.new_full((batch, states), _NEVER)

    alphas = [never.where(u > 0, 0)]
    for blank, label in zip(blanks[:-1], labels[:-1]):
        from_below = F.pad(alphas[-1] + label, (1, -1), value=_NEVER)
        alphas.append(torch.logaddexp(alphas[-1] + blank, from_below))

    is_last = ((t == f_len[:, None, None] - 1) & (u == y_len[:, None, None])).unbind(1)
    betas = [never]
    for blank, label, last in zip(blanks[::-1], labels[::-1], is_last[::-1]):
        from_above = F.pad(betas[-1], (-1, 1), value=_NEVER) + label
        betas.append(torch.logaddexp(betas[-1].masked_fill(last, 0) + blank, from_above))

    diagonal = torch.arange(frames, device=device)[:, None] + u
    return torch.stack(alphas, 1)[:, diagonal, u], torch.stack(betas[::-1], 1)[:, diagonal, u]


@declare(
    "transducer_loss_backward(Tensor dloss, Tensor alpha, Tensor beta, Tensor logits, "
    "Tensor labels, Tensor f_len, Tensor y_len, Tensor? offsets, int blank) -> Tensor dx",
    shapes=lambda dloss, alpha, beta, logits, *_: empty_like(logits),
    flops=4,
)
def transducer_loss_backward(
    dloss: Tensor,
    alpha: Tensor,
    beta: Tensor,
    logits: Tensor,
    labels: Tensor,
    f_len: Tensor,
    y_len: Tensor,
    offsets: Tensor | None,
    blank: int,
) -> Tensor:
    """The softmax, times the share of paths through the cell, less the share through each logit."""
    rows = _Rows.of(logits, labels, f_len, y_len, offsets, beta.shape[1])
    (b, t, u), x, padded = rows.cells, rows.logits, F.pad(beta, (0, 1, 0, 1))
    before = alpha[b, t, u] - padded[b, 0, 0]

    def share(logit: Tensor, after: Tensor, possible: Tensor) -> Tensor:
        return (logit + (before + after).where(possible, _NEVER)[:, None]).exp()

    # Past the last cell the lattice holds 0, which is the log-probability of having ended.
    may_move_on = rows.inside & ((t < f_len[b] - 1) | ~rows.has_label)
    columns = torch.stack([torch.full_like(rows.labels, blank), rows.labels], 1)
    at_blank, at_label = x.gather(1, columns).split(1, 1)
    by_blank = share(at_blank, padded[b, t + 1, u], may_move_on)
    by_label = share(at_label, padded[b, t, u + 1], rows.has_label)
    dx = share(x, beta[b, t, u], rows.inside)
    dx = dx.scatter_add(1, columns, -torch.cat([by_blank, by_label], 1))
    return (dx * dloss[b, None]).to(logits.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*output[1:], *inputs[:5])
    ctx.blank = inputs[6]


def _backward(ctx: Any, dloss: Tensor | None, dalpha: Tensor | None, dbeta: Tensor | None) -> Any:
    alpha, beta, *inputs = ctx.saved_tensors
    if dalpha is None and dbeta is None:
        return (transducer_loss_backward(dloss, alpha, beta, *inputs, ctx.blank),)
    # Only a double backward reaches the lattices.
    nested, grads = torch.is_grad_enabled(), (dloss, dalpha, dbeta)
    with torch.enable_grad():
        results = lattices.reference(*inputs, beta.shape[1], ctx.blank)
    reached, given = zip(*((y, dy) for y, dy in zip(results, grads) if dy is not None))
    return torch.autograd.grad(reached, inputs[0], given, create_graph=nested)


lattices.differentiate(_save, _backward)


def _oracle(x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, blank: int, *_: Any) -> Tensor:
    """The sum over all paths, one by one."""
    losses, cells = [], (f_len * (y_len + 1)).tolist()
    for b, (frames, labels) in enumerate(zip(f_len.tolist(), y_len.tolist())):
        own = x[b, :frames, : labels + 1] if x.dim() == 4 else x.split(cells)[b]
        paths, words = [], label[b].tolist()
        for label_steps in combinations(range(frames + labels - 1), labels):
            path, u = [], 0
            for step in range(frames + labels):
                is_label = step in label_steps
                path.append((step - u, u, words[u] if is_label else blank))
                u += is_label
            paths.append(path)
        log_p = own.reshape(frames, labels + 1, -1).log_softmax(2)
        losses.append(-log_p[torch.tensor(paths).unbind(2)].sum(1).logsumexp(0))
    return torch.stack(losses) if losses else x.sum((1, 2, 3) if x.dim() == 4 else 1)


def _compare(trial: Trial, x: Tensor, lengths: list[tuple[int, int]], packed: bool) -> None:
    """Labels include the blank and the last class. NaN fills the logits' padding."""
    batch, frames, states, classes = x.shape
    f_len, y_len = torch.tensor(lengths, dtype=torch.int32).reshape(batch, 2).unbind(1)
    label = (torch.arange(batch * (states - 1)) * 7919 - 1).view(batch, states - 1) % classes
    label = label.where(torch.arange(states - 1) < y_len[:, None], -7)
    within_frames = torch.arange(frames)[:, None] < f_len[:, None, None]
    inside = within_frames & (torch.arange(states) <= y_len[:, None, None])
    x = x[inside] if packed else x.where(inside[..., None], math.nan)
    packing = [(f_len * (y_len + 1)).cumsum(0), frames] if packed else []
    constants = [label, f_len, y_len, classes // 2, *packing]
    # A gradient is the exp of a sum of log-probabilities, each rounded at the size of the loss.
    rounding = (frames + states) * 4 * torch.finfo(torch.float32).eps * 8
    trial.compare(transducer_loss, _oracle, [x], constants, gradient_slack=rounding)


@check(FLOATS, ["padded", "packed"])
def _check_transducer_loss(trial: Trial, dtype: torch.dtype, form: str) -> None:
    ragged = [(5, 3), (1, 0), (4, 0), (1, 2), (3, 3)]
    for index, (lengths, frames, states, classes) in enumerate(
        [([], 2, 3, 4), ([(3, 0)], 3, 1, 2), (ragged, 6, 4, 7), (ragged[:2], 5, 5, 1031)]
    ):
        trial.restart("offset" if index % 2 else "aligned")
        x = trial.random(dtype, len(lengths), frames, states, classes, std=2)
        _compare(trial, x, lengths, form == "packed")


@check()
def _check_transducer_loss_of_more_labels_than_a_block_has_threads(trial: Trial) -> None:
    _compare(trial, trial.random(torch.float32, 1, 2, 261, 3), [(2, 260)], packed=False)


@check(needs_inf=True)
def _check_transducer_loss_of_extreme_logits(trial: Trial) -> None:
    """Far from zero, and with paths that -inf rules out."""
    x = trial.random(torch.float32, 2, 4, 3, 5, mean=30)
    x[0, 0, 0, 2] = x[1, 1, :, 0] = -math.inf
    _compare(trial, x, [(4, 2), (3, 2)], packed=False)


@check([math.inf, math.nan], needs_inf=True)
def _check_transducer_loss_passes_an_overflow_on(trial: Trial, value: float) -> None:
    label, ones = (trial.place(torch.ones(shape, dtype=torch.int32)) for shape in ([2, 1], [2]))
    trial.require_overflow_to_show(
        lambda x: transducer_loss(x.view(2, 1, 2, -1), label, ones, ones, 0), value
    )

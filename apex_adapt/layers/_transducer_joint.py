"""The joint of a transducer (RNN-T): every frame plus every state of the predictor."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ._arguments import check_floats, check_probability, check_rank
from ._indices import IndexChecks, check_integers, packed_positions


class TransducerJoint(nn.Module):
    """h[b, t, u] = f[b, t] + g[b, u], then a ReLU if `relu`, then dropout if `dropout`.

    Dropout has the probability `dropout_prob`, and applies in training mode. With `pack_output`
    only the cells within the lengths are made. With `probe_mask`, each call that has a ReLU or
    dropout appends what they kept to `mask_probe`. `opt` and `fwd_tile_size` tuned apex's kernels.
    """

    def __init__(
        self,
        pack_output: bool = False,
        relu: bool = False,
        dropout: bool = False,
        opt: int = 1,
        fwd_tile_size: int = 4,
        dropout_prob: float = 0,
        probe_mask: bool = False,
    ) -> None:
        super().__init__()
        check_probability("dropout_prob", dropout_prob)
        self.pack_output, self.relu = pack_output, relu
        self.dropout, self.dropout_prob = dropout, dropout_prob
        self.mask_probe: list[Tensor] | None = [] if probe_mask and (relu or dropout) else None

    def forward(
        self,
        f: Tensor,
        g: Tensor,
        f_len: Tensor,
        g_len: Tensor,
        batch_offset: Tensor | None = None,
        packed_batch: int = 0,
    ) -> Tensor:
        """Takes f [batch, frames, hidden] and g [batch, states, hidden], with their lengths.

        Returns [batch, frames, states, hidden], with -1 outside the lengths. Packed, it returns
        [packed_batch, hidden], and needs `batch_offset` = cumsum(f_len * g_len) and `packed_batch`,
        its last entry.
        """
        checks = IndexChecks()
        f_len, g_len = _checked_lengths(checks, f, g, f_len, g_len)
        if self.pack_output:
            h = _packed_sums(checks, f, g, f_len, g_len, batch_offset, packed_batch)
            return checks.spoil(self._activate(h))
        h = self._activate(f[:, :, None] + g[:, None])
        frames, states = (torch.arange(x.shape[1], device=f.device) for x in (f, g))
        inside = (frames < f_len[:, None])[:, :, None] & (states < g_len[:, None])[:, None]
        return checks.spoil(h.where(inside[..., None], -1))

    def _activate(self, h: Tensor) -> Tensor:
        kept = None
        if self.relu:
            h = h.relu_()
        if self.dropout and self.training:
            h, kept = torch.native_dropout(h, self.dropout_prob, True)
        if self.mask_probe is not None:
            kept = h > 0 if self.relu else kept
            if kept is not None:
                self.mask_probe.append(kept)
        return h


def _checked_lengths(
    checks: IndexChecks, f: Tensor, g: Tensor, f_len: Tensor, g_len: Tensor
) -> list[Tensor]:
    check_floats("f", f)
    check_floats("g", g, f)
    check_rank("f", f, "batch", "frames", "hidden")
    check_rank("g", g, "batch", "states", "hidden")
    if f.shape[::2] != g.shape[::2]:
        raise ValueError(
            f"f {tuple(f.shape)} and g {tuple(g.shape)} must have one batch size and one width"
        )
    checked = []
    for name, lengths, x in (("f_len", f_len, f), ("g_len", g_len, g)):
        check_integers(name, lengths, (len(x),), x)
        fit = (lengths >= 0) & (lengths <= x.shape[1])
        rule = f"from 0 to the size of {name[0]}'s dimension 1"
        checked.append(checks.values(name, lengths, fit, rule))
    return checked


def _packed_sums(
    checks: IndexChecks,
    f: Tensor,
    g: Tensor,
    f_len: Tensor,
    g_len: Tensor,
    batch_offset: Tensor | None,
    total: int,
) -> Tensor:
    if batch_offset is None:
        raise ValueError("pack_output needs batch_offset = cumsum(f_len * g_len), and packed_batch")
    checks.offsets(batch_offset, f_len.long() * g_len, total, "cumsum(f_len * g_len)")
    b, t, u = packed_positions(batch_offset, g_len, total)
    frames = f.flatten(0, 1).index_select(0, b * f.shape[1] + t.clamp(max=f.shape[1] - 1))
    return frames + g.flatten(0, 1).index_select(0, b * g.shape[1] + u)

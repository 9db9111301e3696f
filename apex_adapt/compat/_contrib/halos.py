"""The halo exchangers of `peer_memory` and `bottleneck` that new code has no use for."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ...parallel._halo import HaloExchanger, HaloExchangerSendRecv
from .peer_memory import PeerMemoryPool


class HaloExchangerNoComm(HaloExchanger):
    """For timing only: it hands back its own two halos, swapped."""

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return right.clone(), left.clone()


class HaloPadder:
    """Makes a copy of a slab that is padded with its neighbours' edges."""

    def __init__(self, halo_ex: HaloExchanger) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        dim = _split_dim(H_split, explicit_nhwc)
        edges = y.narrow(dim, 0, half_halo), y.narrow(dim, -half_halo, half_halo)
        halos = [torch.empty_like(edge) for edge in edges]
        self.halo_ex.left_right_halo_exchange(*edges, *halos)
        return torch.cat([halos[0], y, halos[1]], dim)

    def wait(self) -> None:
        """The copy was made on the caller's stream, so there is nothing to wait for."""


def _split_dim(along_height: bool, explicit_nhwc: bool) -> int:
    return (2 if along_height else 3) - bool(explicit_nhwc)


class HaloExchangerPeer(HaloExchangerSendRecv):
    """`HaloExchangerSendRecv`. The last three arguments served apex's transport."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank_in_group: int,
        peer_pool: PeerMemoryPool,
        explicit_nhwc: bool,
        numSM: int = 0,
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool = peer_pool


class PeerHaloExchanger1d:
    """Fills the padding of a slab, `half_halo` deep at each end, from the neighbours' slabs."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: PeerMemoryPool, half_halo: int
    ) -> None:
        self._exchanger = HaloExchangerSendRecv(ranks, rank_in_group)
        self.peer_pool, self.half_halo = peer_pool, half_halo

    def __call__(
        self,
        y: Tensor,
        H_split: bool = True,
        explicit_nhwc: bool = False,
        numSM: int = 0,
        diagnostics: bool = False,
    ) -> None:
        """Works in place on y, which is padded along H, or along W if not `H_split`."""
        dim, depth = _split_dim(H_split, explicit_nhwc), self.half_halo
        if y.dim() != 4 or y.shape[dim] < 3 * depth:
            raise ValueError(
                f"y must be 4-D, with two halos of {depth} and at least as much between them along "
                f"dimension {dim}, but has shape {tuple(y.shape)}"
            )
        starts = depth, y.shape[dim] - 2 * depth, 0, y.shape[dim] - depth
        self._exchanger.left_right_halo_exchange(*(y.narrow(dim, at, depth) for at in starts))

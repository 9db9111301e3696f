"""Halo exchange: ranks that each hold a slab of one tensor trade edges with their neighbours."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._overlap import stop_overlapping
from ..combine._ranks import Group, require_group, talking


class HaloExchanger:
    """The base of the exchangers. `ranks` are global ranks in spatial order, from left to right."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise ValueError(f"rank_in_group={rank_in_group} is no position in ranks={ranks}")
        self.ranks, self.rank_in_group, self.group_size = list(ranks), rank_in_group, len(ranks)
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else ranks[rank_in_group + 1]

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """Sends the outputs to the neighbours, and receives theirs. An end of the row gets zeros.

        It fills the inputs if they are given, and else returns them. Autograd does not see it.
        """
        inputs = [x for x in (left_input_halo, right_input_halo) if x is not None]
        shapes = [tuple(x.shape) for x in (left_output_halo, right_output_halo, *inputs)]
        if len(inputs) == 1 or len(set(shapes)) > 1:
            raise ValueError(f"pass two halos or four, all of one shape; got {shapes}")
        with torch.no_grad():
            received = self._exchange(left_output_halo.detach(), right_output_halo.detach())
            for halo, values in zip(inputs, received):
                halo.copy_(values)
        return None if inputs else received

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _require_own_rank(self) -> None:
        require_group(type(self).__name__)
        if self.ranks[self.rank_in_group] != dist.get_rank():
            raise ValueError(
                f"this is rank {dist.get_rank()}, but position {self.rank_in_group} of "
                f"ranks={self.ranks} is another's"
            )


class HaloExchangerSendRecv(HaloExchanger):
    """Exchanges halos point to point. It is the one to use."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        super().__init__(ranks, rank_in_group)
        if self.group_size > 1:
            self._require_own_rank()

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return swap_with_neighbours(self.left_rank, self.right_rank, left, right)


def swap_with_neighbours(
    left_rank: int, right_rank: int, left: Tensor, right: Tensor
) -> tuple[Tensor, Tensor]:
    """What those global ranks send back. A negative rank is no neighbour, and gives zeros."""
    from_left, from_right = left.new_zeros((2, *left.shape))
    if 0 <= left_rank == right_rank == dist.get_rank():  # a ring of one
        return from_left.copy_(right), from_right.copy_(left)
    # In a ring of two, both halos come from one rank, and pair up in this order.
    moves = [
        (dist.isend, left.contiguous(), left_rank),
        (dist.irecv, from_right, right_rank),
        (dist.isend, right.contiguous(), right_rank),
        (dist.irecv, from_left, left_rank),
    ]
    if transfers := [dist.P2POp(op, halo, peer) for op, halo, peer in moves if peer >= 0]:
        stop_overlapping()
        with talking("halos"):
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
    return from_left, from_right


class HaloExchangerAllGather(HaloExchanger):
    """Exchanges halos by an all-gather over `comm`, the process group of `ranks`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: Group) -> None:
        super().__init__(ranks, rank_in_group)
        self._require_own_rank()
        self.comm = comm
        self._members = dist.get_process_group_ranks(comm or dist.group.WORLD)
        if sorted(self._members) != sorted(ranks):
            raise ValueError(f"comm is the group of ranks {self._members}, not of {self.ranks}")

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.stack([left, right]).contiguous()
        edges = {rank: torch.empty_like(own) for rank in self._members}
        stop_overlapping()
        with talking("halos"):
            dist.all_gather(list(edges.values()), own, self.comm)
        return (
            torch.zeros_like(left) if self.left_zero else edges[self.left_rank][1],
            torch.zeros_like(right) if self.right_zero else edges[self.right_rank][0],
        )

"""`PeerMemoryPool`: memory that the ranks of one machine can all read and write."""

from __future__ import annotations

import math
import socket
import tempfile
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import reductions

from ...combine._ranks import has_group
from ...dispatch import device

_ALIGNMENT = 256


class PeerMemoryPool:
    """Every rank must build it. Sizes are in bytes, and the peers default to this machine's ranks.

    The halo exchangers take a pool, but send point to point, and use none of its memory.
    """

    def __init__(
        self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None
    ) -> None:
        rank, given = dist.get_rank() if has_group() else 0, peer_ranks and list(peer_ranks)
        hosts, wishes = zip(*_from_everyone((socket.gethostname(), given)))
        near = [[other for other, x in enumerate(hosts) if x == host] for host in hosts]
        peers = [wish or neighbours for wish, neighbours in zip(wishes, near)]
        self.static_size, self.dynamic_size = _aligned(static_size), _aligned(dynamic_size)
        self.static_offset = self.dynamic_offset = 0
        self.peer_ranks: list[int] = peers[rank]
        self._memories: list[Tensor] = []
        self._objection = ""
        if not all(set(wanted) <= set(neighbours) for wanted, neighbours in zip(peers, near)):
            self._objection = f"a rank's peers must be on its machine; got {peers} for {near}"
            return
        size = max(self.static_size + self.dynamic_size, _ALIGNMENT)
        takers = [other for other, wanted in enumerate(peers) if rank in wanted and other != rank]
        with _shareable(size) as (self._own, export):
            # A device that cannot share its memory can still serve the exchangers.
            offers = _from_everyone({other: self._attempt(export) for other in takers})
            self._memories = [
                self._own if peer == rank else self._attempt(offers[peer][rank])
                for peer in self.peer_ranks
            ]
            objections = _from_everyone(self._objection)  # It also waits for all to open the files.
        self._objection = next(filter(None, objections), "")

    def _attempt(self, step: Callable[[], Any] | None) -> Any:
        try:
            return step and step()
        except RuntimeError as error:
            self._objection = f"the ranks cannot share their devices' memory: {error}"
            return None

    def reset(self) -> None:
        """Hands the dynamic region out again."""
        self.dynamic_offset = 0

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """A view of each peer's memory, at one offset. It does not communicate.

        So all ranks make the same calls, and order their reads and writes themselves.
        """
        if self._objection:
            raise AssertionError(self._objection)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        strides = torch.empty(tuple(shape), device="meta", memory_format=layout).stride()
        region, nbytes = "dynamic" if dynamic else "static", math.prod(shape) * dtype.itemsize
        start, size = _aligned(getattr(self, f"{region}_offset")), getattr(self, f"{region}_size")
        if start + nbytes > size:
            raise AssertionError(
                f"the {region} region has {size - start} bytes left, and {nbytes} are wanted. "
                f"Raise {region}_size{', or call reset' if dynamic else ''}."
            )
        setattr(self, f"{region}_offset", start + nbytes)
        start += self.static_size if dynamic else 0
        blocks = (memory[start : start + nbytes].view(dtype) for memory in self._memories)
        return [block.as_strided(tuple(shape), strides) for block in blocks]


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _from_everyone(own: Any) -> list[Any]:
    if not has_group():
        return [own]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


@contextmanager
def _shareable(size: int) -> Iterator[tuple[Tensor, Callable[[], Callable[[], Tensor]]]]:
    """Zeroed bytes, and what makes an offer of them: a function that one other process can call."""
    if device().type == "cpu":
        with tempfile.NamedTemporaryFile(prefix="apex-peer-") as file:
            offer = partial(_map_file, file.name, size)
            yield offer(), lambda: offer
        return
    own = torch.zeros(size, dtype=torch.uint8, device=device())

    def export() -> Callable[[], Tensor]:
        rebuild, arguments = reductions.reduce_tensor(own)  # the device's own sharing of memory
        return partial(rebuild, *arguments)

    yield own, export


def _map_file(name: str, size: int) -> Tensor:
    return torch.from_file(name, shared=True, size=size, dtype=torch.uint8, device="cpu")

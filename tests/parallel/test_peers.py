"""apex's peer memory and its point-to-point extension."""

import pytest
import torch
import torch.distributed as dist

import apex_adapt
from apex_adapt.compat._contrib import halos, nccl_p2p
from apex_adapt.compat._contrib.peer_memory import PeerMemoryPool
from apex_adapt.parallel import HaloExchangerSendRecv
from tests.parallel.training import everyones, needs_peers

pytestmark = needs_peers


def test_a_write_to_a_peers_tensor_is_seen_by_that_peer(rank):
    pool = PeerMemoryPool(200, 512, [1, 0])
    static = pool.allocate_peer_tensors([64], torch.int32, False, False)
    pool.allocate_peer_tensors([1], torch.float16, False, True)
    images = pool.allocate_peer_tensors([1, 2, 2, 3], torch.float32, True, True)
    assert images[0].is_contiguous(memory_format=torch.channels_last)
    images[rank].fill_(rank + 1)  # That is the other rank's.
    assert images[rank].sum() == 12 * (rank + 1)  # which also waits for the write
    dist.barrier()
    assert images[1 - rank].unique().item() == 2 - rank
    assert not static[0].any()
    for dynamic in (False, True):
        with pytest.raises(AssertionError, match="has 0 bytes left"):
            pool.allocate_peer_tensors([1], torch.float32, False, dynamic)
    pool.reset()
    again = pool.allocate_peer_tensors([128], torch.float32, False, True)[1 - rank]
    assert again.tolist() == [0] * 64 + [2 - rank] * 12 + [0] * 52


def test_a_peer_that_is_not_there_is_an_error_on_every_rank(rank):
    pool = PeerMemoryPool(256, 256, [0, 1 + 8 * rank])
    with pytest.raises(AssertionError, match="must be on its machine"):
        pool.allocate_peer_tensors([1], torch.float32, False, False)


@pytest.mark.parametrize("size", [3])
def test_a_communicator_has_its_own_ranks_and_may_be_a_ring(rank):
    ids = everyones(nccl_p2p.get_unique_nccl_id(2))[0]
    assert (ids.dtype, len(ids.unique(dim=0))) == (torch.uint8, 2)
    left, right = torch.tensor([[rank + 0.25], [rank + 0.75]], device=apex_adapt.device())
    if rank == 1:
        alone = nccl_p2p.init_nccl_comm(ids[1], 0, 1)
        assert nccl_p2p.left_right_halo_exchange(alone, 0, 0, left, right) == [right, left]
        return
    own, other = (0, 0) if rank == 2 else (1, 2)  # its number in the pair, and the other's rank
    handle = nccl_p2p.init_nccl_comm(ids[0], own, 2)
    nccl_p2p.add_delay(10)
    ring = nccl_p2p.left_right_halo_exchange(handle, 1 - own, 1 - own, left, right)
    assert torch.cat(ring).tolist() == [other + 0.75, other + 0.25]
    neighbours = (0, -1) if own else (-1, 1)
    nccl_p2p.left_right_halo_exchange_inplace(handle, *neighbours, left, right, *ring)
    assert torch.cat(ring).tolist() == ([other + 0.75, 0] if own else [0, other + 0.25])


def test_a_padder_gives_each_slab_its_neighbours_edges(rank):
    whole = torch.arange(1.0, 13, device=apex_adapt.device()).view(1, 1, 2, 6)
    padder = halos.HaloPadder(HaloExchangerSendRecv([0, 1], rank))
    padded = padder(whole.chunk(2, 3)[rank], 2, False, False)
    padder.wait()
    assert padded.equal(torch.nn.functional.pad(whole, (2, 2)).narrow(3, 3 * rank, 7))

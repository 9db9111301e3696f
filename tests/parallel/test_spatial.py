"""Halo exchange, the split bottleneck and the group batch norms, against one process's result."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import apex_adapt
from apex_adapt import layers, parallel
from apex_adapt.compat._contrib import batch_norms, halos
from tests.layers.oracle import assert_near, doubles
from tests.layers.test_compositions import plain_bottleneck, trained
from tests.parallel.training import needs_peers

pytestmark = needs_peers


def on_host(*tensors):
    return [x.cpu() for x in tensors]


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile reads it at a graph break
@pytest.mark.parametrize("size", [2, 3])
def test_the_bands_of_a_split_bottleneck_join_into_the_whole(rank, size):
    device, ranks = apex_adapt.device(), list(range(dist.get_world_size()))[::-1]
    place, pool = ranks.index(rank), halos.PeerMemoryPool(0, 0)
    for exchanger, stride, nhwc in (
        (parallel.HaloExchangerSendRecv(ranks, place), 1, False),
        (parallel.HaloExchangerAllGather(ranks, place, dist.group.WORLD), 2, False),
        (halos.HaloExchangerPeer(ranks, place, pool, True), 2, True),
    ):
        split = len(ranks), place, None, exchanger, 1, False
        block = layers.SpatialBottleneck(
            5, 3, 6, stride, explicit_nhwc=nhwc, spatial_parallel_args=split
        )
        heights, dim = [4, 2, 3][-len(ranks) :], 1 if nhwc else 2
        x = torch.randn(2, 5, sum(heights), 5).movedim(2, dim)
        whole = doubles([x, *trained(block).w_conv])
        expected = plain_bottleneck(block, *whole)
        dy = torch.randn(expected.shape)
        dx, *dweights = torch.autograd.grad(expected, whole, dy.double())

        band = x.split(heights, dim)[place].to(device).requires_grad_()
        reduced = [-(-height // stride) for height in heights]
        run = block.to(device)
        if nhwc and size == 2:
            run = torch.compile(block, backend="eager")
        y = run(band)
        y.backward(dy.split(reduced, dim)[place].to(device))
        for weight in block.w_conv:
            dist.all_reduce(weight.grad)
        own = expected.split(reduced, dim)[place], dx.split(heights, dim)[place]
        assert_near(on_host(y, band.grad, *(w.grad for w in block.w_conv)), [*own, *dweights])

    if place == 0:
        with pytest.raises(ValueError, match=r"3 rows.*multiple of the stride"):
            block(torch.zeros(1, 3, 5, 5, device=device))
    with pytest.raises(ValueError, match=f"this is rank {rank}"):
        parallel.HaloExchangerSendRecv(ranks, (place + 1) % len(ranks))


@pytest.mark.parametrize("size", [3])
def test_the_peer_exchanger_fills_the_padding_from_the_neighbours(rank, size):
    ranks = list(range(dist.get_world_size()))
    exchange = halos.PeerHaloExchanger1d(ranks, rank, halos.PeerMemoryPool(256, 256), half_halo=2)
    for along_h, nhwc, dim in (
        (True, False, 2),
        (True, True, 1),
        (False, False, 3),
        (False, True, 2),
    ):
        whole = F.pad(torch.randn(2, 3, 4, 3 * len(ranks)).half(), (2, 2)).movedim(3, dim)
        expected = whole.narrow(dim, 3 * rank, 7)
        slab = torch.full_like(expected, 9).to(apex_adapt.device())
        slab.narrow(dim, 2, 3).copy_(expected.narrow(dim, 2, 3))
        exchange(slab, along_h, nhwc)
        assert slab.cpu().equal(expected)


@pytest.mark.parametrize("size", [2])
def test_a_group_batch_norm_spans_its_group_and_no_further(rank, size):
    device, world = apex_adapt.device(), dist.get_world_size()
    for group_size in (1, world):
        members = slice(rank, rank + 1) if group_size == 1 else slice(0, world)
        x, z, dy = torch.randn(3, world, 2, 5, 3, 4)
        for nhwc in (False, True):
            ours = batch_norms.GroupBatchNorm2d(5, group_size)
            if nhwc:
                ours = batch_norms.BatchNorm2d_NHWC(5, fuse_relu=True, bn_group=group_size)
            for param in ours.parameters():
                nn.init.uniform_(param, 0.5, 2)
            oracle = nn.BatchNorm2d(5).double()
            oracle.load_state_dict(ours.state_dict())
            (joined,) = doubles([x])
            expected = oracle(joined[members].flatten(0, 1)).unflatten(0, (group_size, -1))
            expected = (expected + z[members]).relu() if nhwc else expected
            expected.backward(dy[members].double())

            own = x[rank].to(device).requires_grad_()
            ours.to(device)
            if nhwc:
                y = ours(own.movedim(1, 3), z[rank].movedim(1, 3).to(device)).movedim(3, 1)
            else:
                y = ours(own)
            y.backward(dy[rank].to(device))
            grads = torch.stack([ours.weight.grad, ours.bias.grad])
            if nhwc and group_size > 1:  # each rank has its own part of these
                dist.all_reduce(grads)
            total = torch.stack([oracle.weight.grad, oracle.bias.grad])
            assert_near(
                on_host(y, own.grad, grads * (1 if nhwc else group_size), *ours.buffers()),
                [expected[rank % group_size], joined.grad[rank], total, *oracle.buffers()],
            )

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt.parallel import (
    DistributedDataParallel,
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)
from tests.parallel.training import assert_same_everywhere, needs_peers
from tests.training import backward, build, initialize

CHANNELS = 5


def compare(rank, rest, batches=(4, 1, 3), dtype=torch.float32, offset=2.0, group=None, **options):
    """Two training steps against BatchNorm in float64, on the batches of `group` joined."""
    device, members = apex_adapt.device(), dist.get_process_group_ranks(group or dist.group.WORLD)
    extras = {key: options.pop(key) for key in ("channel_last", "fuse_relu") if key in options}
    ours = SyncBatchNorm(CHANNELS, process_group=group, **options, **extras)
    for param in ours.parameters():
        nn.init.uniform_(param, 0.5, 2)
    oracle = nn.BatchNorm1d(CHANNELS, **options).double()
    oracle.load_state_dict(ours.state_dict())
    ours.to(device, torch.promote_types(dtype, torch.float32))
    tolerance = {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(dtype, 2e-5 * offset)

    def close(actual, expected):
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)

    def laid_out(x):
        x = x.movedim(1, -1).contiguous() if ours.channel_last else x
        return x.to(device, dtype)

    def restored(x):
        return x.movedim(-1, 1) if ours.channel_last else x

    sizes, mine = [batches[member] for member in members], members.index(rank)
    for _ in range(2):
        x, z, dy = torch.randn(3, sum(sizes), CHANNELS, *rest).to(dtype).double()
        x = (x + offset).to(dtype).double().requires_grad_()
        expected = oracle(x.view(len(x), CHANNELS, -1)).view_as(x)
        expected = (expected + z).relu() if ours.fuse_relu else expected
        oracle.zero_grad(), expected.backward(dy)

        part, z, dy = (laid_out(t.detach().split(sizes)[mine]) for t in (x, z, dy))
        y = ours(part.requires_grad_(), z if ours.fuse_relu else None)
        ours.zero_grad(), y.backward(dy)
        assert y.dtype == dtype
        close(restored(y), expected.detach().split(sizes)[mine])
        close(restored(part.grad), x.grad.split(sizes)[mine])
        for param, twin in zip(ours.parameters(), oracle.parameters()):
            dist.all_reduce(param.grad, group=group)
            close(param.grad, twin.grad)
        for buffer, twin in zip(ours.buffers(), oracle.buffers()):
            close(buffer, twin.double())
    return ours


@pytest.mark.parametrize(("size", "rest"), [(3, ()), (2, (2, 3)), (3, (2, 1, 3))], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"eps": 1e-2, "momentum": 0.3},
        {"momentum": None, "affine": False},
        {"track_running_stats": False},
        {"channel_last": True, "fuse_relu": True},
        {"fuse_relu": True, "dtype": torch.float64},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "channel_last": True},
    ],
    ids=str,
)
def test_uneven_batches_match_batchnorm_on_the_joined_batch(rank, rest, options):
    assert_same_everywhere(list(compare(rank, rest, **options).buffers()))


@needs_peers
@pytest.mark.parametrize("size", [3])
def test_a_rank_may_have_an_empty_batch(rank):
    compare(rank, (3,), batches=(0, 5, 1))


def test_a_large_mean_does_not_swamp_the_variance(rank):
    compare(rank, (7,), offset=1000.0)


@pytest.mark.parametrize("size", [3])
def test_statistics_stay_within_the_process_group(rank):
    world = dist.get_world_size()
    assert create_syncbn_process_group(0) is None
    assert dist.get_process_group_ranks(create_syncbn_process_group(1)) == [rank]
    assert dist.get_world_size(create_syncbn_process_group(world)) == world
    with pytest.raises(ValueError, match="must divide"):
        create_syncbn_process_group(world + 1)
    groups = [dist.new_group(ranks) for ranks in ([0], list(range(1, world)) or [0])]
    norm = compare(rank, (3,), group=groups[rank > 0])
    assert copy.deepcopy(norm).process_group is norm.process_group


@pytest.mark.parametrize("tracks", [True, False])
def test_evaluation_is_local(rank, tracks):
    ours = compare(rank, (3,), track_running_stats=tracks).eval()
    oracle = nn.BatchNorm1d(CHANNELS, track_running_stats=tracks).to(apex_adapt.device()).eval()
    oracle.load_state_dict(ours.state_dict())
    if rank == 0:
        x = torch.randn(4, CHANNELS, device=apex_adapt.device())
        torch.testing.assert_close(ours(x), oracle(x))


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("converts_first", [True, False])
def test_a_converted_network_trains_as_one_process_does(rank, converts_first, opt_level):
    def network():
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 1, 1)
        model = nn.Sequential(*layers).to(apex_adapt.device())
        if apex_adapt.device().type != "npu":  # which has no channels-last format
            model.to(memory_format=torch.channels_last)
        return model, build("FusedSGD", model.parameters())

    (model, optimizer), (whole, oracle) = network(), network()
    if converts_first:
        initialize(convert_syncbn_model(model), optimizer, opt_level=opt_level)
    else:
        convert_syncbn_model(initialize(model, optimizer, opt_level=opt_level)[0])
    ddp = DistributedDataParallel(model)
    for _ in range(3):
        x = torch.randn(dist.get_world_size(), 3, 2, 5, 5).to(apex_adapt.device())
        optimizer.zero_grad(), oracle.zero_grad()
        backward(ddp(x[rank]).float().square().mean(), optimizer)
        with amp.disable_casts():
            whole(x.flatten(0, 1)).square().mean().backward()
        optimizer.step(), oracle.step()
    tolerance = 1e-5 if opt_level == "O0" and apex_adapt.device().type == "cpu" else 2e-3
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=tolerance)
    assert_same_everywhere(dict(model.state_dict()))


def test_without_a_group_it_is_batchnorm():
    x, z = torch.randn(2, 4, 3, CHANNELS)
    expected = (nn.BatchNorm1d(CHANNELS)(x.transpose(1, 2)).transpose(1, 2) + z).relu()
    norm = SyncBatchNorm(CHANNELS, channel_last=True, fuse_relu=True)
    torch.testing.assert_close(norm(x, z), expected)
    with pytest.raises(ValueError, match="more than 1 value"):
        norm(x[0, :1])
    with pytest.raises(ValueError, match="expected 5 channels in dimension -1"):
        norm(x[..., :3])
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        norm(x[0, 0])


def test_converting_changes_only_batch_norms_and_keeps_all_they_have():
    shared, instance = nn.BatchNorm1d(3, eps=0.1, momentum=None), nn.InstanceNorm1d(3, affine=True)
    model = nn.Sequential(shared, instance, nn.Sequential(shared, nn.BatchNorm1d(3, affine=False)))
    x = torch.randn(4, 3, 2)
    model(x)
    shared.eval().weight.requires_grad_(False)
    before, state = copy.deepcopy(model), model.state_dict(keep_vars=True)

    assert convert_syncbn_model(model) is model
    assert [type(x) for x in (model[0], *model[2])] == [SyncBatchNorm] * 3
    assert model[0] is model[2][0]
    assert model[1] is instance
    assert [model[0].training, model[2][1].training, model[0].momentum] == [False, True, None]
    assert all(x is state[name] for name, x in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(model(x), before(x))
    assert convert_syncbn_model(nn.BatchNorm2d(3), channel_last=True).channel_last


def test_a_norm_that_converting_would_break_is_refused_before_any_is_converted():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    for norm, message in ((WithActivation(3), "of its own"), (nn.LazyBatchNorm1d(), "no size")):
        model = nn.Sequential(nn.BatchNorm1d(3), norm)
        with pytest.raises(ValueError, match=message):
            convert_syncbn_model(model)
        assert type(model[0]) is nn.BatchNorm1d

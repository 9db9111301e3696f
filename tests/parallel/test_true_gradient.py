"""One true gradient on several ranks, against fp32 torch under its own DDP."""

import copy
import tempfile
import weakref
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from tests.gradients import sequences
from tests.gradients.test_accumulation import inputs
from tests.parallel.training import Net, Whole, assert_same_everywhere, comes_and_goes, seed
from tests.training import backward, initialize

KINDS = "block step zero_grad model_zero_grad plain_backward fused_clip torch_clip edit look"
ODDS = {kind: sequences.ODDS[kind] for kind in [*KINDS.split(), "write_weight", "write_master"]}


class OnRanks:
    """Each rank has gradients of its own, and a block with `delay_unscale` keeps them to itself."""

    def initialize(self):
        super().initialize(**self.options())
        self.net = self.wrap()

    def loss(self, action, overflowing=None):
        slopes = {i: action.slopes.get(i, 0) + dist.get_rank() for i in range(4)}
        return self.net(slopes, overflowing)

    def block(self, action):
        if action.delay == "delay_unscale":
            with self.no_sync():
                super().block(action)
        (super().plain_backward if action.hidden else super().block)(action._replace(delay=""))


class Plain(OnRanks, sequences.Side):
    options = dict

    def make(self):
        super().make()
        self.model.parts[4:].requires_grad_(False)

    def wrap(self):
        return DistributedDataParallel(self.model)

    def no_sync(self):
        return self.net.no_sync()


class Ours(OnRanks, sequences.UnderAmp):
    def make(self):
        super().make()
        self.model.parts[4:].requires_grad_(False)

    def options(self):
        return {"combine_ddp": self.setup.ranks == "combine_ddp"}

    def wrap(self):
        if self.setup.ranks == "combine_ddp":
            return self.model
        if self.setup.ranks == "apex":
            return parallel.DistributedDataParallel(self.model)
        views = self.setup.ranks == "bucket views"
        return DistributedDataParallel(self.model, gradient_as_bucket_view=views)

    def no_sync(self):
        return getattr(self.net, "no_sync", nullcontext)()


@pytest.mark.parametrize("scheme", ["torch", "bucket views", "apex", "combine_ddp"])
def test_random_sequences_agree_with_fp32_torch_under_ddp(rank, scheme):
    if apex_adapt.device().type != "cpu":
        return
    with tempfile.TemporaryDirectory() as folder:
        for index in range(20):
            setup, actions = sequences.draw(index, 20, ODDS)
            setup = setup._replace(ranks=scheme, groups=[[0, 1, 2, 3]])
            # Assigning to a bucket view's `.data` would take the view from torch's own reducer.
            actions = [x._replace(optimizer=0, way=x.way % 3) for x in actions]
            failure = sequences.disagreement(setup, actions, folder, (Ours, Plain))
            assert failure is None, (index, setup, failure[0], [x.kind for x in failure[1]])


@contextmanager
def holding_back(holder, holds):
    with ExitStack() as stack:
        if holds and hasattr(holder, "no_sync"):
            stack.enter_context(holder.no_sync())
        yield


# The micro-batches that are held back: all but the last, or in each of 64 rounds the first three.
HOLDS = {"once": lambda index: index < 511, "in rounds": lambda index: index % 8 < 3}


@pytest.mark.parametrize("storage", ["fp32", "16bit"])
@pytest.mark.parametrize("scheme", ["torch", "bucket views", "apex", "combine_ddp", "sharded"])
@pytest.mark.parametrize(("sends", "in_blocks"), [("once", 1), ("in rounds", 1), ("in rounds", 0)])
def test_512_micro_batches_add_up(rank, sends, in_blocks, scheme, storage):
    model = net = nn.Linear(64, 1, bias=False).to(apex_adapt.device())
    kind = parallel.DistributedFusedAdam if scheme == "sharded" else optimizers.FusedAdam
    optimizer = kind(model.parameters(), storage=storage)
    options = {"half_dtype": torch.bfloat16, "combine_ddp": scheme == "combine_ddp"}
    initialize(model, optimizer, opt_level="O2", **options)
    if scheme == "apex":
        net = parallel.DistributedDataParallel(model)
    elif scheme in ("torch", "bucket views"):
        net = DistributedDataParallel(model, gradient_as_bucket_view=scheme != "torch")
    for index, x in enumerate(inputs(rank).to(apex_adapt.device())):
        holds = HOLDS[sends](index)
        with holding_back(optimizer if scheme == "sharded" else net, holds):
            if in_blocks:
                backward(net(x).sum(), optimizer, delay_unscale=holds and scheme == "combine_ddp")
            else:
                net(x).sum().backward()
    exact = torch.stack([inputs(each).double().sum(0) for each in range(dist.get_world_size())])
    exact = exact.mean(0)
    if scheme == "sharded":
        assert optimizer.grad_norm().item() == pytest.approx(exact.norm().item(), rel=0.003)
    else:
        assert (model.weight.grad.cpu().flatten() - exact).norm() / exact.norm() < 0.005
        assert_same_everywhere([model.weight.grad])


@pytest.mark.parametrize("storage", ["fp32", "16bit", "8bit"])
@pytest.mark.parametrize("scheme", ["wrapped first", "wrapped second", "combine_ddp"])
@pytest.mark.parametrize("in_a_block", [True, False])
def test_ranks_with_different_seeds_start_equal_low_bits_too(rank, in_a_block, scheme, storage):
    torch.manual_seed(rank)
    model = net = nn.Linear(64, 64).to(apex_adapt.device())
    optimizer = optimizers.FusedAdam(model.parameters(), storage=storage)
    if scheme == "wrapped first":
        net = DistributedDataParallel(model)
    initialize(model, optimizer, opt_level="O2", loss_scale=1, combine_ddp=scheme == "combine_ddp")
    if scheme == "wrapped second":
        net = DistributedDataParallel(model)
    loss = net(torch.randn(64).to(apex_adapt.device())).mean()
    backward(loss, optimizer) if in_a_block else loss.backward()
    optimizer.step()
    assert_same_everywhere([optimizer.fp32_weight(x) for x in model.parameters()])


def test_a_pass_that_only_returns_gradients_does_not_count_as_averaging(rank):
    model = nn.Linear(1, 1, bias=False).to(apex_adapt.device())
    optimizer = optimizers.FusedAdam(model.parameters())
    initialize(model, optimizer, opt_level="O2")
    net, x = DistributedDataParallel(model), torch.tensor([rank + 1.0]).to(apex_adapt.device())
    with net.no_sync():
        backward(net(x).sum(), optimizer)
    loss = net(x).sum()
    torch.autograd.grad(model(x).sum(), model.weight)
    backward(loss, optimizer)
    assert model.weight.grad.item() == dist.get_world_size() + 1


@pytest.mark.parametrize("fewest", [0, 2])
@pytest.mark.parametrize("storage", ["fp32", "16bit"])
def test_ranks_stay_equal_after_join(rank, storage, fewest):
    model = nn.Linear(8, 8).to(apex_adapt.device())
    optimizer = optimizers.FusedAdam(model.parameters(), storage=storage)
    initialize(model, optimizer, opt_level="O2")
    net = DistributedDataParallel(model)
    torch.manual_seed(rank)

    def step(factor=1.0):
        optimizer.zero_grad()
        backward(net(torch.randn(8).to(apex_adapt.device())).mean() * factor, optimizer)
        optimizer.step()

    with net.join():
        for index in range(4 if rank else fewest):
            step(torch.inf if index == 2 else 1.0)
    step()
    scale = torch.tensor([amp.get_loss_scale()], device=apex_adapt.device())
    assert_same_everywhere([scale, *(optimizer.fp32_weight(x) for x in model.parameters())])


def test_a_new_sharded_optimizer_trains_while_the_old_one_lives(rank):
    def weights(make):
        torch.manual_seed(0)
        model, alive = nn.Linear(4, 4).to(apex_adapt.device()), []
        for _ in range(2):
            alive.append(make(model.parameters(), lr=0.1, weight_decay=0))
            for _ in range(2):
                alive[-1].zero_grad()
                model(torch.ones(4).to(apex_adapt.device())).square().sum().backward()
                alive[-1].step()
        return model.state_dict()

    torch.testing.assert_close(weights(parallel.DistributedFusedAdam), weights(torch.optim.AdamW))


def test_a_wrapper_is_freed_at_once_and_can_be_copied(rank):
    """One that outlives its function keeps gloo's threads running while Python exits."""
    model = nn.Linear(4, 4).to(apex_adapt.device())
    optimizer = optimizers.FusedSGD(model.parameters(), lr=0.1)
    initialize(model, optimizer, opt_level="O2")
    net = DistributedDataParallel(model)
    backward(net(torch.ones(4).to(apex_adapt.device())).sum(), optimizer)
    optimizer.step()
    with copy.deepcopy(net).join():
        pass
    reference = weakref.ref(net)
    del net
    assert reference() is None


@pytest.mark.parametrize("storage", ["fp32", "16bit"])
def test_shards_keep_the_low_bits_of_weights_that_are_loaded_later(rank, storage):
    source, model = (nn.Linear(64, 64).to(apex_adapt.device()) for _ in range(2))
    optimizer = parallel.DistributedFusedAdam(model.parameters(), lr=0, storage=storage)
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    model.load_state_dict(source.state_dict())
    model.load_state_dict(model.state_dict())
    backward(model(torch.ones(64).to(apex_adapt.device())).sum(), optimizer)
    optimizer.step()
    assert torch.equal(optimizer.fp32_weight(model.weight), source.weight)
    amp.reset()
    assert torch.equal(optimizer.fp32_weight(model.weight), source.weight)
    optimizer.zero_grad()
    model(torch.ones(64).to(apex_adapt.device())).sum().backward()
    optimizer.step()
    assert torch.equal(model.weight, source.weight)


def test_a_narrow_sum_outlasts_a_plain_pass_that_apexs_wrapper_sends_at_its_end(rank):
    model = nn.Linear(1, 1, bias=False).to(apex_adapt.device())
    optimizer = optimizers.FusedAdam(model.parameters(), storage="16bit")
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    net = parallel.DistributedDataParallel(model, delay_allreduce=True)
    for value in (1.0, 2.0):
        net(torch.tensor([value]).to(apex_adapt.device())).sum().backward()
    assert model.weight.grad.item() == 3


def test_zeros_that_one_rank_keeps_from_a_held_back_block_reach_the_others(rank):
    model = Net()
    optimizer = optimizers.FusedAdamW(model.parameters(), weight_decay=0.5)
    initialize(model, optimizer, combine_ddp=True)
    backward(model(0, [rank]), optimizer, delay_unscale=True)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert_same_everywhere(list(model.parameters()))


@pytest.mark.parametrize("under_amp", [False, True])
def test_gradients_that_a_sharded_step_has_used_can_only_be_cleared(rank, under_amp):
    model = Net()
    optimizer = parallel.DistributedFusedAdam(model.parameters())
    initialize(model, optimizer, opt_level="O2", enabled=under_amp)
    for use in (
        optimizer.step,
        optimizer.grad_norm,
        lambda: backward(model(1), optimizer),
        lambda: model.weights[0].grad.norm(),
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda: optimizers.clip_grad_norm_(model.parameters(), 1),
    ):
        optimizer.zero_grad()
        backward(model(0, [4]), optimizer)
        optimizer.step()
        model.cpu().to(apex_adapt.device())
        assert [weight.grad is None for weight in model.parameters()] == [False] * 4 + [True]
        with pytest.raises(RuntimeError, match=r"used up the gradients.*zero_grad\(\)"):
            use()


@pytest.mark.parametrize("holder", ["model", "optimizer"])
def test_zeros_in_place_of_used_gradients_still_move_an_idle_sharded_weight(rank, holder):
    def trained(kind):
        model = Net()
        optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1)
        for step in range(2):
            model(step, [0] * step).backward()
            optimizer.step()
            (model if holder == "model" else optimizer).zero_grad(set_to_none=False)
        return model.state_dict()

    torch.testing.assert_close(trained(parallel.DistributedFusedAdam), trained(torch.optim.AdamW))


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, parallel.Reducer])
@pytest.mark.parametrize("has_optimizer", [True, False])
def test_ranks_are_equal_in_every_bit_as_soon_as_they_are_wrapped(rank, has_optimizer, wrapper):
    torch.manual_seed(rank)
    model = nn.Linear(64, 64).to(apex_adapt.device())
    model.bias.requires_grad_(False)
    optimizer = optimizers.FusedAdam([model.weight]) if has_optimizer else None
    initialize(model, optimizer, opt_level="O2")
    _alive = wrapper(model)
    assert_same_everywhere(dict(model.state_dict()))
    amp.reset()
    assert_same_everywhere(list(model.parameters()))


@pytest.mark.parametrize("in_a_block", [True, False])
def test_combine_ddp_averages_the_gradients_of_parameters_in_no_optimizer(rank, in_a_block):
    model, whole = Net(rank), Whole()
    optimizer = optimizers.FusedAdam(model.weights[:1].parameters())
    initialize(model, optimizer, opt_level="O2", combine_ddp=True)
    backward(model(seed(0, 0, rank), comes_and_goes(0, rank)), optimizer, delay_unscale=True)
    loss = model(seed(0, 1, rank), comes_and_goes(0, rank))
    backward(loss, optimizer) if in_a_block else loss.backward()
    whole.backward(0, micros=2, idle=comes_and_goes)
    ours, plain = ([weight.grad for weight in x.parameters()] for x in (model, whole.model))
    torch.testing.assert_close(ours, plain, check_dtype=False)


@pytest.mark.parametrize("owner", ["no optimizer", "another optimizer"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("scheme", ["torch", "apex"])
def test_a_block_unscales_what_a_wrapper_brings_from_other_ranks_alone(
    rank, scheme, opt_level, owner
):
    model, whole = Net(rank), Whole()
    parts = [model.weights[:1], model.weights[1:2]][: 1 + (owner == "another optimizer")]
    named, *_ = both = [optimizers.FusedAdam(part.parameters()) for part in parts]
    initialize(model, both, opt_level=opt_level)
    if scheme == "torch":
        net = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        net = parallel.DistributedDataParallel(model)
    for micro in range(2):
        backward(net(seed(0, micro, rank), comes_and_goes(0, rank)), named)
    whole.backward(0, micros=2, idle=comes_and_goes)
    ours, plain = ([weight.grad for weight in x.parameters()] for x in (model, whole.model))
    torch.testing.assert_close(ours, plain, check_dtype=False)


@pytest.mark.parametrize("scheme", ["torch", "combine_ddp"])
def test_a_nan_in_a_parameter_of_no_optimizer_does_not_reach_the_weights(rank, scheme):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(apex_adapt.device())
    optimizer = optimizers.FusedSGD(model[1].parameters(), lr=1)
    initialize(model, optimizer, opt_level="O2", combine_ddp=scheme == "combine_ddp")
    net = DistributedDataParallel(model) if scheme == "torch" else model
    model[0].weight.register_hook(lambda grad: grad * torch.nan)
    backward(net(torch.randn(8).to(apex_adapt.device())).mean(), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert_same_everywhere(dict(model.state_dict()))

"""`step_in_backward`, against the ordinary step and against the formula of its clip."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, optimizers
from tests.training import Dot, assert_identical, backward, initialize

RULES = {
    "FusedAdam": {"weight_decay": 0.1},
    "FusedAdamW": {"amsgrad": True},
    "FusedSGD": {"lr": 0.1, "momentum": 0.9},
    "FusedLion": {"weight_decay": 0.1},
    "FusedAdagrad": {},
    "NpuFusedRMSprop": {"momentum": 0.5},
}
BF16 = {"opt_level": "O2", "half_dtype": torch.bfloat16}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.spare = nn.Embedding(70, 64), nn.LayerNorm(64), nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))

    def forward(self, step):
        tokens = (torch.arange(8, device=self.embed.weight.device) * 7 + step) % 70
        logits = self.norm(self.layers(self.embed(tokens))) @ self.embed.weight.T
        return nn.functional.cross_entropy(logits.float(), tokens.flip(0))


def run(name="FusedAdam", storage="fp32", amp_options=None, clip=None, **in_backward):
    amp.reset()
    model = Tied()
    optimizer = getattr(optimizers, name)(model.parameters(), storage=storage, **RULES[name])
    initialize(model, optimizer, **amp_options or {"enabled": False})
    if in_backward:
        optimizer.step_in_backward(clip, **in_backward)
    scheduler, norms = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), []
    for step in range(4):
        backward(model(step), optimizer)
        if clip:
            norms.append(optimizer.clip_optimizer_grad_norm_fused(clip))
        optimizer.step(), scheduler.step(), model.zero_grad()
    return [optimizer.fp32_model_state_dict(model), optimizer.state_dict()["state"], norms]


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("storage", ["fp32", "16bit", "8bit"])
@pytest.mark.parametrize("amp_options", [None, BF16, {**BF16, "opt_level": "O1"}], ids=str)
@pytest.mark.parametrize("cap", [0, 0.01])
def test_it_equals_the_ordinary_step_bit_for_bit(name, storage, amp_options, cap):
    if name.startswith("Npu") and amp_options:
        pytest.skip("under amp it has flat buffers")
    expected = run(name, storage, amp_options)
    assert_identical(run(name, storage, amp_options, bucket_cap_mb=cap), expected)


@pytest.mark.parametrize("amp_options", [None, BF16], ids=str)
@pytest.mark.parametrize(("clip", "cap"), [(0.1, 64), (1e4, 0)])
def test_the_clip_is_exact_with_one_bucket_or_within_the_limit(amp_options, clip, cap):
    expected = run(amp_options=amp_options, clip=clip)
    torch.testing.assert_close(run(amp_options=amp_options, clip=clip, bucket_cap_mb=cap), expected)


def test_each_bucket_is_clipped_by_the_running_norm():
    model, arrived = Dot([(70,), (35,), (33,)]), []
    before = [weight.detach().double() for weight in model.weights]
    for index, weight in enumerate(model.weights):
        weight.register_hook(lambda _, index=index: arrived.append(index))
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0)
    optimizer.step_in_backward(4.0, bucket_cap_mb=0)
    model(0).backward()
    squares = 0
    for index in arrived:
        grad = model.coefficients(0)[index].double()
        squares += grad.square().sum()
        expected = before[index] - grad * min(1, 4 / squares.sqrt())
        torch.testing.assert_close(model.weights[index].detach(), expected.float())
    assert optimizer.clip_optimizer_grad_norm_fused(4.0) == pytest.approx(squares.sqrt().item())


def test_few_gradients_are_alive_at_once():
    model, alive = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))), []
    optimizer = optimizers.FusedAdam(model.parameters())
    optimizer.step_in_backward(bucket_cap_mb=2 * 64 * 64 * 4 / 2**20)
    for weight in model.parameters():
        weight.register_hook(
            lambda _: alive.append(sum(x._grad is not None for x in model.parameters()))
        )
    model(torch.ones(64)).sum().backward()
    assert alive == [0, 1] * 4


@pytest.mark.parametrize("bad", [0, 1, 2, "loss"])
def test_an_overflow_stops_its_bucket_and_the_later_ones(bad):
    model = Dot([(3,), (3,), (3,)])
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0)
    initialize(model, optimizer, **BF16)
    optimizer.step_in_backward(bucket_cap_mb=0)
    before = [weight.clone() for weight in model.weights]
    if bad != "loss":
        model.weights[bad].register_hook(lambda grad: grad * math.inf)
    backward(model(0) + (math.inf if bad == "loss" else 0), optimizer)
    optimizer.step()
    moved = [not torch.equal(*pair) for pair in zip(model.weights, before)]
    assert moved == [bad != "loss" and index > bad for index in range(3)]
    assert (amp.last_step_skipped(optimizer), amp.get_loss_scale()) == (True, 64)


def started(under_amp=False, **options):
    model = Dot()
    optimizer = optimizers.FusedAdam(model.parameters())
    handle = optimizer.step_in_backward(**options)
    initialize(model, optimizer, **BF16, enabled=under_amp)
    return model, optimizer, handle


@pytest.mark.parametrize("under_amp", [False, True])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, o: backward(model(1), o), "cannot accumulate"),
        (lambda model, o: nn.utils.clip_grad_norm_(model.parameters(), 1.0), "max_grad_norm="),
        (lambda model, o: o.clip_optimizer_grad_norm_fused(2.0), "max_grad_norm="),
        (lambda model, o: o.zero_grad(), "freed them"),
        (lambda model, o: (o.param_groups[0].update(lr=1), o.step()), "before backward"),
    ],
)
def test_what_comes_too_late_is_refused(under_amp, action, message):
    model, optimizer, _ = started(under_amp, max_grad_norm=1.0, bucket_cap_mb=0)
    backward(model(0), optimizer)
    after = [weight.clone() for weight in model.weights]
    with pytest.raises(RuntimeError, match=message):
        action(model, optimizer)
    assert_identical(list(map(torch.clone, model.weights)), after)


def test_a_weight_in_two_reentrant_checkpoints_is_refused():
    model, optimizer, _ = started(bucket_cap_mb=0)
    x = torch.ones((), requires_grad=True)
    for _ in range(2):
        x = checkpoint(lambda x: x * model.weights[2], x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        x.backward()
    optimizer.zero_grad()
    model(0).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (optimizers.FusedAdam, {"opt_level": "O2"}, "fp16's dynamic loss scale"),
        (optimizers.FusedAdam, {**BF16, "combine_grad": True}, "flat buffers"),
        (optimizers.FusedLAMB, BF16, "own max_grad_norm"),
        (lambda x: optimizers.FusedAdam(x, offload=True), BF16, "offloaded"),
    ],
)
def test_what_needs_all_gradients_at_once_is_refused_by_name(build, options, message):
    model = Dot()
    _, optimizer = initialize(model, build(model.parameters()), **options)
    with pytest.raises(ValueError, match=message):
        optimizer.step_in_backward()


def test_a_closure_is_refused():
    model, optimizer, _ = started()
    with pytest.raises(ValueError, match="closure"):
        optimizer.step(lambda: model(0).backward())


def test_only_the_optimizer_that_a_block_names_steps():
    model = Dot([(3,), (3,)])
    both = [optimizers.FusedSGD([weight], lr=1.0) for weight in model.weights]
    initialize(model, both, **BF16)
    for optimizer in both:
        optimizer.step_in_backward()
    before = [weight.clone() for weight in model.weights]
    backward(model(0), both[0])
    assert [torch.equal(*pair) for pair in zip(model.weights, before)] == [False, True]
    assert_identical(model.weights[1].grad, model.coefficients(0)[1])


@pytest.mark.parametrize("under_amp", [False, True])
def test_removing_the_handle_brings_the_ordinary_step_back(under_amp):
    model, optimizer, handle = started(under_amp)
    backward(model(0), optimizer)
    optimizer.step()
    handle.remove()
    backward(model(1), optimizer)
    assert_identical(model.weights[0].grad, model.coefficients(1)[0])

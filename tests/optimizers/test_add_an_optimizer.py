"""The optimizer of docs/add-an-optimizer.md, and the rest of what that page promises."""

import copy
import functools

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt.optimizers import FusedAdam, FusedOptimizer, Rule
from tests.optimizers.outside import NORMALIZED, OPTIONS, AdEMAMix, PlainAdEMAMix, optimizer_of
from tests.training import Dot, backward, initialize, snapshot


def with_grad(values, grad):
    param = nn.Parameter(torch.as_tensor(values, dtype=torch.float32))
    param.grad = torch.as_tensor(grad, dtype=torch.float32)
    return param


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_gets_amp_clipping_skipping_and_checkpoints(each_backend, combine_grad, level):
    def start():
        model = Dot()
        optimizer = AdEMAMix(model.parameters(), **OPTIONS)
        return initialize(model, optimizer, opt_level=level, combine_grad=combine_grad)

    (model, optimizer), plain = start(), Dot()
    oracle = PlainAdEMAMix(plain.parameters())
    for step in range(6):
        if step == 4:
            saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            model, optimizer = start()
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        backward(model(step) * (torch.inf if step == 2 else 1), optimizer)
        optimizer.clip_optimizer_grad_norm_fused(2.0)
        optimizer.step()
        if step != 2:
            oracle.zero_grad()
            plain(step).backward()
            nn.utils.clip_grad_norm_([p for p in plain.parameters() if p.numel()], 2.0)
            oracle.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_it_keeps_masters_without_amp():
    model, plain = Dot().bfloat16(), Dot().bfloat16().float()
    optimizer = AdEMAMix(model.parameters(), **OPTIONS, master_weights=True)
    oracle = PlainAdEMAMix(plain.parameters())
    for step in range(3):
        for net, each in ((model, optimizer), (plain, oracle)):
            each.zero_grad()
            net(step).backward()
            each.step()
    masters = [optimizer.state[param]["master_param"] for param in model.parameters()]
    torch.testing.assert_close(masters, list(plain.parameters()))


def test_a_strict_profile_allows_it_and_explain_names_it(profile_keys):
    profile_keys(strict=True)
    AdEMAMix([with_grad([1.0], [1.0])]).step()
    assert "ademamix       reference: it is written in torch" in apex_adapt.explain()


def test_a_namesake_of_a_built_in_rule_runs_its_own_maths():
    def halve(params, grads, state, step, group):
        torch._foreach_mul_(params, 0.5)

    param = with_grad([4.0], [1.0])
    optimizer_of(Rule("sgd", ("momentum_buffer",), update=halve), [param]).step()
    assert param.tolist() == [2.0]


def test_slots_start_at_their_initial_values_and_steps_are_counted():
    def update(params, grads, state, step, group):
        for param, start, level in zip(params, state["start"], state["level"]):
            param.copy_(start + level * step)

    rule = Rule("walk", ("start", "level"), update=update, initial={"start": torch.neg, "level": 3})
    param = with_grad([1.0, 2.0], [0.0, 0.0])
    optimizer = optimizer_of(rule, [param])
    optimizer.step()
    optimizer.step()
    assert param.tolist() == [5.0, 4.0]


def test_a_whole_tensor_is_never_cut_and_the_engine_maximizes():
    grads = [torch.randn(shape) for shape in [(600, 600), (3, 4), (600, 600)]]
    params = [with_grad(torch.zeros_like(grad), grad) for grad in grads]
    optimizer_of(NORMALIZED, params, lr=2.0, maximize=True).step()
    torch.testing.assert_close(params, [2 * grad / grad.norm() for grad in grads])


def test_groups_may_have_different_rules():
    class Hybrid(AdEMAMix):
        def rule_for(self, group):
            return NORMALIZED if group.get("normalized") else self.rule

    params = [with_grad([1.0, 1.0], [3.0, 4.0]) for _ in range(3)]
    groups = [{"params": params[:1], "normalized": True, "lr": 1.0}, {"params": params[1:2]}]
    Hybrid(groups, **OPTIONS).step()
    PlainAdEMAMix(params[2:]).step()
    torch.testing.assert_close(params[0], torch.tensor([0.4, 0.2]))
    torch.testing.assert_close(params[1], params[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(slots="exp_avg"), "tuple of distinct names"),
        (dict(slots=("m", "m")), "tuple of distinct names"),
        (dict(slots=("step",)), "uses the name 'step'"),
        (dict(slots=("m",), initial={"v": 1}), r"initial has \['v'\]"),
        (dict(slots=(), sums=1), "terms and scale"),
    ],
)
def test_an_impossible_rule_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Rule("mine", update=print, **arguments)


def test_a_class_without_a_rule_or_with_a_negative_rate_is_refused():
    with pytest.raises(TypeError, match="must set `rule`"):
        FusedOptimizer([with_grad([1.0], [1.0])], {})
    with pytest.raises(ValueError, match="lr must be"):
        AdEMAMix([with_grad([1.0], [1.0])], lr=-1)


def logged(step):
    @functools.wraps(step)
    def wrapper(self):
        self.seen = self.param_groups[0]["params"][0].grad.clone()
        return step(self)

    return wrapper


class Forwards(FusedAdam):
    def step(self, closure=None):
        return super().step(closure)


class Reads(FusedAdam):
    def step(self):
        self.seen = self.param_groups[0]["params"][0].grad.clone()
        super().step()


class Decorated(FusedAdam):
    @logged
    def step(self):
        super().step()


@pytest.mark.parametrize("kind", [Forwards, Reads, Decorated])
def test_a_subclass_with_a_step_of_its_own_finds_the_true_gradients(kind):
    results = []
    for each in (FusedAdam, kind):
        model = Dot()
        model, optimizer = initialize(model, each(model.parameters(), eps=1.0), opt_level="O2")
        backward(model(0), optimizer)
        norm = optimizer.clip_optimizer_grad_norm_fused(1.0)
        optimizer.step()
        results.append(snapshot(model))
    torch.testing.assert_close(*results)
    if kind is not Forwards:
        torch.testing.assert_close(optimizer.seen, model.coefficients(0)[0] / norm)

import copy
from functools import partial

import pytest
import torch
from torch import nn

from apex_adapt import optimizers as fused
from apex_adapt.optimizers import FusedAdam, FusedSGD
from tests.optimizers.pairs import KINDS, ONE_PER_RULE
from tests.training import assert_identical


def stepped(kind=FusedAdam, shapes=(3, 4), **options):
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = kind(params, **{"lr": 0.1, **options})
    optimizer.step()
    return params, optimizer


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"lr": -1}, "lr"),
        (FusedAdam, {"lr": float("nan")}, "lr"),
        (FusedAdam, {"lr": torch.ones(2)}, "lr must"),
        (FusedAdam, {"betas": (0.9, 1.0)}, "betas"),
        (FusedAdam, {"eps": -1}, "eps"),
        (FusedAdam, {"weight_decay": -1}, "weight_decay"),
        (FusedAdam, {"amsgrad": True}, "(?i)amsgrad"),
        (FusedSGD, {"lr": None}, "needs lr"),
        (FusedSGD, {"momentum": -1}, "momentum"),
        (FusedSGD, {"nesterov": True}, "nesterov"),
        (fused.NpuFusedSGD, {"dampening": float("inf")}, "dampening"),
        (fused.FusedLAMB, {"max_grad_norm": float("nan")}, "max_grad_norm"),
        (fused.FusedLAMB, {"amsgrad": True}, "(?i)amsgrad"),
        (fused.Lamb, {"betas": (0.9,)}, "betas"),
        (fused.FusedNovoGrad, {"norm_type": 1}, "norm_type"),
        (fused.FusedAdagrad, {"eps": -1}, "eps"),
        (fused.FusedAdadelta, {"rho": 1.5}, "rho"),
        (fused.FusedRMSpropTF, {"alpha": -0.1}, "alpha"),
        (fused.FusedAdamP, {"delta": -1}, "delta"),
        (fused.FusedAdamP, {"wd_ratio": -1}, "wd_ratio"),
        (fused.FusedBertAdam, {"b2": 1}, "b2"),
        (fused.FusedBertAdam, {"e": -1}, "e must"),
        (fused.FusedBertAdam, {"warmup": 1}, "warmup"),
        (fused.FusedBertAdam, {"t_total": 0}, "t_total"),
        (fused.FusedBertAdam, {"schedule": "cosine"}, "warmup_cosine"),
    ],
)
def test_a_bad_option_is_refused_as_an_argument_and_in_a_group(kind, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        stepped(kind, **options)
    _, optimizer = stepped(kind)
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], **options})
    assert len(optimizer.param_groups) == 1


def test_betas_in_torchs_position_are_refused():
    with pytest.raises(TypeError, match="pass betas by keyword"):
        FusedAdam([nn.Parameter(torch.ones(1))], 1e-3, (0.9, 0.99))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: setattr(p, "grad", p.grad.to_sparse()), "sparse gradients"),
        (lambda p: setattr(p.grad, "data", torch.ones(9)), r"shape \(9,\)"),
        (lambda p: setattr(p, "data", torch.ones(9)), r"shape \(9,\)"),
    ],
)
@pytest.mark.parametrize("rule", ONE_PER_RULE)
def test_a_step_that_cannot_be_made_changes_nothing(spoil, message, rule):
    params, optimizer = stepped(KINDS[rule].ours)
    before = copy.deepcopy((params[0].data, optimizer.state_dict()))
    spoil(params[1])
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_identical(params[0].data, before[0])
    assert_unchanged(optimizer, before[1])


def assert_unchanged(optimizer, before):
    now = optimizer.state_dict()
    assert_identical(now["state"], before["state"])
    assert now["param_groups"] == before["param_groups"]


def test_arguments_of_step_that_apex_has_retired_are_refused():
    _, optimizer = stepped()
    optimizer.step(grads=None)
    with pytest.raises(RuntimeError, match="no longer takes scale"):
        optimizer.step(scale=2.0)
    with pytest.raises(TypeError, match="unexpected keyword argument 'lr'"):
        optimizer.step(lr=None)


def test_a_clip_of_one_group_alone_is_refused():
    with pytest.raises(ValueError, match="clips all groups together"):
        fused.FusedLAMB([{"params": [nn.Parameter(torch.ones(1))], "max_grad_norm": 5.0}])


@pytest.mark.parametrize(
    "option", [{"master_weights": True}, {"max_grad_norm": 1.0}, {"storage": "8bit"}], ids=str
)
def test_a_group_that_sets_an_option_of_the_whole_optimizer_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        FusedAdam([{"params": [nn.Parameter(torch.ones(1))], **option}])


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (FusedAdam, {"adam_w_mode": False}),
        (fused.FusedLAMB, {"adam_w_mode": False}),
        (partial(fused.FusedLAMB, weight_decay=0), {"use_nvlamb": True}),
        (fused.Lamb, {"adam": True}),
        (partial(FusedSGD, momentum=0.5), {"wd_after_momentum": True}),
        (fused.FusedAdagrad, {"adagrad_w_mode": True}),
        (fused.FusedNovoGrad, {"reg_inside_moment": True}),
    ],
    ids=str,
)
def test_a_groups_own_option_acts_as_the_constructors(kind, option):
    def run(in_group, **options):
        param = nn.Parameter(torch.arange(1.0, 5.0))
        decay = {} if "use_nvlamb" in option else {"weight_decay": 0.3}
        optimizer = kind([{"params": [param], **in_group}], lr=0.1, **decay, **options)
        for _ in range(3):
            param.grad = torch.tensor([0.1, -0.2, 0.3, -0.1])
            optimizer.step()
        return param

    assert torch.equal(run(option), run({}, **option))
    assert not torch.allclose(run(option), run({}))


def test_two_names_for_the_decay_must_agree():
    group = {"adam_w_mode": True, "decoupled_weight_decay": False}
    with pytest.raises(ValueError, match="two names of one option"):
        FusedAdam([{"params": [nn.Parameter(torch.ones(1))], **group}])


def test_another_librarys_quantized_state_is_refused():
    class Quantized(torch.Tensor):
        __tensor_flatten__ = None

    _, optimizer = stepped()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].as_subclass(Quantized)
    with pytest.raises(ValueError, match="is a Quantized, which is another library's format"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("adam", [FusedAdam, fused.NpuFusedAdam, fused.FusedAdamW])
@pytest.mark.parametrize("lamb", [fused.Lamb, fused.NpuFusedLamb])
def test_adam_and_ascends_lamb_refuse_each_others_like_state(adam, lamb):
    for kind, other in [(adam, lamb), (lamb, adam)]:
        with pytest.raises(ValueError, match="another kind of optimizer"):
            stepped(kind)[1].load_state_dict(stepped(other)[1].state_dict())


@pytest.mark.parametrize("rule", ONE_PER_RULE)
def test_every_other_rules_checkpoint_is_refused_whole(rule):
    _, optimizer = stepped(KINDS[rule].ours)
    before = copy.deepcopy(optimizer.state_dict())
    for other in set(ONE_PER_RULE) - {rule, "adamw" if rule == "amsgrad" else rule}:
        with pytest.raises((ValueError, RuntimeError), match=r"another kind|amsgrad"):
            optimizer.load_state_dict(stepped(KINDS[other].ours)[1].state_dict())
    assert_unchanged(optimizer, before)


def test_an_adagrad_checkpoint_with_a_decaying_rate_is_refused():
    saved = stepped(torch.optim.Adagrad, lr_decay=0.1)[1].state_dict()
    with pytest.raises(RuntimeError, match=r"lr_decay=0\.1"):
        stepped(fused.FusedAdagrad)[1].load_state_dict(saved)


def test_state_under_keys_that_no_group_lists_is_refused_rather_than_dropped():
    _, optimizer = stepped()
    saved = optimizer.state_dict()
    saved["state"] = {str(key): entry for key, entry in saved["state"].items()}
    with pytest.raises(ValueError, match="under '0', which no group lists"):
        optimizer.load_state_dict(saved)


def test_complex_parameters_are_refused():
    param = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    param.grad = torch.ones_like(param)
    with pytest.raises(RuntimeError, match="complex"):
        FusedAdam([param]).step()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"shapes": (3, 5)}, r"exp_avg of parameter 1 has shape \(5,\)"),
        ({"shapes": (3,)}, r"groups of sizes \[1\]"),
        ({"kind": FusedSGD, "momentum": 0.9}, "another kind of optimizer"),
        ({"kind": torch.optim.Adam, "amsgrad": True}, "amsgrad"),
        ({"kind": torch.optim.Adam, "maximize": True}, "maximize"),
    ],
)
def test_a_foreign_checkpoint_is_refused_whole(other, message):
    _, optimizer = stepped()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.load_state_dict(stepped(**other)[1].state_dict())
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older checkpoints do not record the decay")
@pytest.mark.parametrize("kind", [FusedAdam, fused.FusedAdamW, fused.NpuFusedAdam])
@pytest.mark.parametrize("writer", [torch.optim.Adam, torch.optim.AdamW])
def test_a_checkpoint_carries_on_with_its_own_kind_of_weight_decay(writer, kind):
    (expected, theirs), (params, ours) = stepped(writer, weight_decay=0.5), stepped(kind)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for param, value in zip(params, expected):
        param.data.copy_(value)
    for _ in range(5):
        theirs.step(), ours.step()
    torch.testing.assert_close(params, expected)


def test_a_group_step_that_the_subclasss_own_step_passes_over_is_refused():
    class Overriding(fused.NpuFusedAdam):
        def step(self, closure=None):
            return super().step(closure)

        def _group_step(self, index):
            raise AssertionError

    with pytest.raises(TypeError, match="Overriding defines _group_step"):
        stepped(Overriding)

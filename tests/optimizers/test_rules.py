import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from tests.backends.cuda.training_run import iterate, regression
from tests.optimizers.pairs import (
    KINDS,
    ONE_PER_RULE,
    WITH_TORCH,
    Pair,
    step_half_parameters,
    train_beside_oracle,
)
from tests.training import assert_identical, initialize

pytestmark = pytest.mark.usefixtures("each_backend")

kinds = pytest.mark.parametrize("rule", KINDS)
rules = pytest.mark.parametrize("rule", ONE_PER_RULE)


@kinds
def test_it_matches_its_oracle_with_groups_a_schedule_and_idle_parameters(rule):
    pair = Pair(rule)
    schedules = [torch.optim.lr_scheduler.StepLR(o, 2, 0.7) for o in (pair.ours, pair.theirs)]
    for step in range(12):
        pair.step(idle=[1, 2] if step % 2 == 0 else [])
        for schedule in schedules:
            schedule.step()
    pair.check()


@kinds
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_are_rounded_once_per_step(rule, dtype):
    has_fp32_scalar = rule in ("capturable", "nvlamb", "lamb", "npu_lamb", "bert_adam")
    step_half_parameters(rule, dtype, tolerance=1e-7 if has_fp32_scalar else 1e-12)


@kinds
def test_it_matches_its_oracle_under_amp_across_overflows(rule):
    train_beside_oracle(rule, opt_level="O2")


@rules
@pytest.mark.parametrize(
    "options",
    [
        {"opt_level": "O1"},
        {"opt_level": "O2", "cast_model_type": torch.bfloat16, "defer_unscale": True},
    ],
    ids=["O1", "deferred_bf16"],
)
def test_it_matches_its_oracle_however_gradients_are_stored(rule, options, combine_grad):
    optimizer = train_beside_oracle(rule, combine_grad=combine_grad, **options)
    for entry in optimizer.state_dict()["state"].values():
        assert [x.untyped_storage().nbytes() for x in entry.values()] == [
            x.nbytes for x in entry.values()
        ]


@kinds
def test_a_small_model_converges(rule):
    model, loss_of = regression("cpu")
    rate = {"adadelta": 1.0, "no_momentum": 0.05, "novograd": 0.1, "novograd_max": 0.002}.get(
        rule, 0.01
    )
    rate = 0.002 if "rmsprop" in rule or rule == "centered" else rate
    schedule = {"t_total": 60} if "bert" in rule else {}
    optimizer = KINDS[rule].ours(model.parameters(), lr=rate, weight_decay=1e-4, **schedule)
    initialize(model, optimizer, opt_level="O0")
    losses = [iterate(model, optimizer, loss_of) for _ in range(50)]
    assert min(losses[-5:]) < losses[0] / 5


@rules
@pytest.mark.parametrize("seed", range(5))
def test_any_offsets_and_strides_match_the_oracle(rule, seed):
    choose = random.Random(seed)

    def scrambled(value):
        order = choose.sample(range(value.dim()), value.dim())
        gap, start = choose.choice([1, 1, 2]), choose.randrange(4)
        room = torch.zeros(start + value.numel() * gap)[start::gap]
        view = room.view([value.shape[dim] for dim in order])
        return view.permute([order.index(dim) for dim in range(value.dim())]).copy_(value)

    shapes = [[choose.randint(1, 6) for _ in range(choose.randint(0, 5))] for _ in range(12)]
    pair = Pair(rule, [scrambled(torch.randn(shape)) for shape in shapes])
    pair.step(3, layout=scrambled)
    pair.check()


def test_adam_without_bias_correction():
    param = nn.Parameter(torch.tensor([1.0, -2.0]))
    param.grad = torch.tensor([3.0, -4.0])
    FusedAdam([param], 0.1, False, (0.5, 0.75), eps=1.0).step()
    # m = g / 2 and sqrt(v) = |g| / 2
    torch.testing.assert_close(param.data, torch.tensor([1 - 0.15 / 2.5, -2 + 0.2 / 3]))


def test_sgd_with_weight_decay_after_momentum():
    param = nn.Parameter(torch.tensor(1.0))
    param.grad = torch.tensor(2.0)
    optimizer = FusedSGD([param], 0.1, 0.5, weight_decay=1.0, wd_after_momentum=True)
    optimizer.step()
    optimizer.step()
    assert param.item() == pytest.approx(0.7 - 0.1 * (3 + 0.7))


def test_momentum_may_be_switched_on_later():
    pair = Pair("no_momentum")
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer in (pair.ours, pair.theirs):
            optimizer.param_groups[1]["momentum"] = momentum
        pair.step(2)
    pair.check()


@rules
@pytest.mark.parametrize("unscale_first", [True, False])
def test_grad_scaler_unscales_once_and_skips(rule, unscale_first):
    pair, scaler = Pair(rule), torch.amp.GradScaler("cpu", init_scale=64)
    scaler.scale(torch.ones(()))
    for step in range(5):
        pair.fill()
        for param in pair.params:
            param.grad *= scaler.get_scale() * (torch.inf if step in (0, 3) else 1)
        if unscale_first:
            scaler.unscale_(pair.ours)
            pair.ours.clip_optimizer_grad_norm_fused(20)
            nn.utils.clip_grad_norm_(pair.exact, 20)
        scaler.step(pair.ours)
        scaler.update()
        if step not in (0, 3):
            pair.theirs.step()
    pair.check()
    assert scaler.get_scale() == 16


@rules
def test_the_fused_clip_applies_once(rule):
    pair = Pair(rule)
    pair.fill()
    norm = pair.ours.clip_optimizer_grad_norm_fused(3.0)
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(pair.exact, 3.0).item())
    norm.zero_()
    pair.ours.step()
    pair.theirs.step()
    pair.step()
    pair.check()


@rules
def test_a_clip_without_a_step_does_not_reach_the_next_gradients(rule):
    pair = Pair(rule)
    pair.fill()
    pair.ours.clip_optimizer_grad_norm_fused(1e-3)
    pair.fill()
    pair.step()
    pair.check()


@rules
@pytest.mark.parametrize("edit", ["clear", "replace", "replace_data", "data", "group"])
def test_state_and_parameters_may_be_replaced_between_steps(rule, edit):
    pair = Pair(rule)
    pair.step(2)
    for optimizer, params in [(pair.ours, pair.params), (pair.theirs, pair.exact)]:
        entry = optimizer.state[params[1]]
        slots = [key for key in entry if key != "step"]
        if edit == "clear":
            optimizer.state.clear()
        elif edit == "replace":
            entry.update({key: entry[key] / 4 for key in slots})
        elif edit == "replace_data":
            for key in slots:
                entry[key].data = entry[key] / 4
        elif edit == "data":
            params[1].data = params[1].data * 2
        else:
            params[1] = optimizer.param_groups[0]["params"][1] = nn.Parameter(params[1].data * 2)
    pair.step(2)
    pair.check()


@pytest.mark.parametrize("rule", WITH_TORCH)
def test_state_dicts_pass_between_ours_and_torchs(rule):
    pair = Pair(rule)
    pair.step(2, idle=[1])
    for _ in range(3):
        pair.step(2)
        buffer = io.BytesIO()
        torch.save([pair.ours.state_dict(), pair.theirs.state_dict()], buffer)
        from_ours, from_theirs = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
        pair.ours.load_state_dict(from_theirs)
        pair.theirs.load_state_dict(from_ours)
    pair.step(2)
    pair.check()


@kinds
def test_a_resumed_run_is_identical_to_an_unbroken_one(rule):
    pair = Pair(rule)
    pair.step(2, idle=[1])
    pair.step()
    buffer = io.BytesIO()
    torch.save(pair.ours.state_dict(), buffer)
    resumed = Pair(rule, [param.detach().clone() for param in pair.params])
    resumed.ours.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for run in (pair, resumed):
        torch.manual_seed(1)
        run.step(2)
    assert_identical(resumed.params, pair.params)


def test_a_skipped_first_step_exports_no_momentum():
    pair = Pair("sgd")
    pair.fill()
    pair.ours.found_inf = torch.ones(())
    pair.ours.step()
    assert pair.ours.state_dict()["state"] == {}


@kinds
def test_the_state_of_half_parameters_loads_unrounded_and_unshared(rule):
    source, target = (Pair(rule, dtype=torch.float16) for _ in range(2))
    source.step(2)
    saved = copy.deepcopy(source.ours.state_dict())
    target.ours.load_state_dict(source.ours.state_dict())
    source.step()
    loaded = target.ours.state_dict()
    assert_identical(loaded["state"], saved["state"])
    assert loaded["param_groups"] == saved["param_groups"]


@kinds
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_carries_on(rule, duplicate):
    pair = Pair(rule)
    pair.step(2, idle=[1])
    pair.step()
    pair.params, pair.ours = duplicate((pair.params, pair.ours))
    pair.step(2)
    pair.check()


def counts(optimizer):
    saved = optimizer.state_dict()
    steps = {index: int(entry["step"]) for index, entry in saved["state"].items()}
    return steps, [group["step"] for group in saved["param_groups"]]


def test_steps_are_counted_per_parameter_and_per_group_across_a_resume():
    params = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = FusedAdam([{"params": params}, {"params": []}])
    for step in range(4):
        params[0].grad, params[1].grad = torch.ones(3), torch.ones(3) if step % 2 else None
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert counts(optimizer) == ({0: 4, 1: 2}, [4, 4])
    assert optimizer.param_groups[1]["step"] == 4


@pytest.mark.parametrize("how", ["assign", "in_place", "load", "new_groups", "nvidia"])
def test_a_count_that_a_client_sets_on_the_group_holds_for_its_parameters(how):
    pair = Pair("adamw")
    pair.step(2, idle=[1])
    pair.step()
    saved = copy.deepcopy(pair.ours.state_dict())
    if how == "assign":
        pair.ours.param_groups[0]["step"] = 10
    elif how == "in_place":
        pair.ours.param_groups[0]["step"] += 7
    elif how == "new_groups":
        first, second = pair.ours.param_groups
        pair.ours.param_groups = [{**first, "step": 10}, second]
    else:
        saved["param_groups"][0]["step"] = 10
        if how == "nvidia":
            for entry in saved["state"].values():
                del entry["step"]
            for group in saved["param_groups"]:
                del group["step_as_saved"]
        pair.ours.load_state_dict(saved)
    assert counts(pair.ours)[0][1] == 10
    for param in pair.exact[:2]:
        pair.theirs.state[param]["step"].fill_(10)
    pair.step()
    pair.check()
    assert counts(pair.ours)[1] == [11, 4]


@rules
def test_a_step_invalidates_graphs_that_saved_the_weights(rule):
    pair = Pair(rule)
    loss = (pair.params[1] ** 2).sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_with_its_own_step_gets_unscaled_gradients_from_grad_scaler():
    class Clamping(FusedSGD):
        def step(self, closure=None):
            nn.utils.clip_grad_value_(self.param_groups[0]["params"], 5)
            return super().step(closure)

    param, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    scaler.scale(param).backward()
    scaler.step(Clamping([param], lr=0.25))
    assert param == 0.75


def test_state_of_no_parameter_is_kept_as_torch_keeps_it():
    pair = Pair("adamw")
    pair.ours.state["epoch"] = 3
    pair.step(2)
    saved = pair.ours.state_dict()
    del pair.ours.state["epoch"]
    pair.ours.load_state_dict(saved)
    pair.step()
    pair.check()
    assert pair.ours.state["epoch"] == 3


def test_a_subclass_with_its_own_step_gets_clipped_gradients():
    class Logging(FusedSGD):
        def step(self, closure=None):
            self.seen = self.param_groups[0]["params"][0].grad.clone()
            return super().step(closure)

    model = nn.Linear(1, 1, bias=False)
    optimizer = Logging(model.parameters(), lr=1.0)
    apex_adapt.amp.initialize(model, optimizer, opt_level="O2", loss_scale=8, verbosity=0)
    before = model.state_dict()["weight"].item()
    with apex_adapt.amp.scale_loss(model(torch.tensor([4.0])).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.clip_optimizer_grad_norm_fused(0.5)
    optimizer.step()
    assert optimizer.seen.item() == pytest.approx(0.5)
    assert model.state_dict()["weight"].item() == pytest.approx(before - 0.5)


@kinds
def test_zero_grad_takes_set_to_none(rule):
    pair = Pair(rule)
    pair.step()
    pair.ours.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in pair.params)
    pair.ours.zero_grad()
    assert all(param.grad is None for param in pair.params)


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD, FusedLAMB, FusedNovoGrad, FusedAdagrad])
def test_zero_grad_follows_its_argument_and_then_set_grad_none(kind):
    param = nn.Parameter(torch.ones(2))
    for default, argument, dropped in [(1, None, 1), (0, None, 0), (1, False, 0), (0, True, 1)]:
        param.grad = torch.ones(2)
        kind([param], lr=1, set_grad_none=bool(default)).zero_grad(argument)
        assert param.grad is None if dropped else not param.grad.any()


@pytest.mark.parametrize("rule", ["lamb", "novograd", "adamp"])
def test_sums_are_right_for_more_rows_than_a_cache_holds(rule):
    pair = Pair(rule, [torch.randn(shape) for shape in [(900, 300), (5,), (3, 90_000), (40, 9)]])
    pair.step(2)
    pair.check()

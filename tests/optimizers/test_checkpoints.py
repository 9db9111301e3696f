"""State dicts that pass through torch.distributed.checkpoint, or that are damaged."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as helpers

from apex_adapt import amp, optimizers
from apex_adapt.dispatch._patches import CHECKPOINT_FUNCTIONS
from tests.training import Dot, assert_identical, backward, initialize, snapshot


def start(kind=optimizers.FusedAdam, level=None, **options):
    model = Dot([(70,), (5, 7), (33,)])
    optimizer = kind(model.parameters(), lr=0.01)
    if level:
        initialize(model, optimizer, opt_level=level, loss_scale=8.0, **options)
    return model, optimizer


def train(model, optimizer, steps, mode=torch.enable_grad):
    """Weight 1 mostly sits idle, as an expert without tokens does."""
    for step in steps:
        optimizer.zero_grad()
        loss = model(step, idle=[1] if step % 3 else [])
        backward(loss, optimizer) if hasattr(optimizer, "_amp_stash") else loss.backward()
        with mode():
            optimizer.step()
    optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("level", [None, "O2"])
@pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedLion, torch.optim.AdamW])
def test_a_distributed_checkpoint_resumes_exactly(kind, level, flatten, tmp_path):
    options = helpers.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(run):
        return dict(zip(("model", "optimizer"), helpers.get_state_dict(*run, options=options)))

    saved, resumed = start(kind, level), start(kind, level)
    train(*saved, range(5))
    dcp.save(state_of(saved), checkpoint_id=tmp_path)
    state = state_of(resumed)
    assert "weights.1" in str(state["optimizer"])
    dcp.load(state, checkpoint_id=tmp_path)
    helpers.set_state_dict(
        *resumed,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )
    assert [int(resumed[1].state[x]["step"]) for x in resumed[0].parameters()] == [5, 2, 5]
    for run in (saved, resumed):
        train(*run, range(5, 8))
    assert_identical(snapshot(*resumed), snapshot(*saved))


def test_a_flattened_state_dict_may_lack_a_parameter_that_never_stepped():
    options = helpers.StateDictOptions(flatten_optimizer_state_dict=True)
    saved, resumed = start(), start()
    train(*saved, [1, 2])
    state = helpers.get_optimizer_state_dict(*saved, options=options)
    try:
        helpers.set_optimizer_state_dict(*resumed, optim_state_dict=state, options=options)
    except KeyError:
        pytest.skip("this torch cannot unflatten it for any optimizer")
    assert_identical(resumed[1].state_dict()["state"], saved[1].state_dict()["state"])


def test_reset_leaves_torchs_checkpoint_functions_as_they_were():
    before = [getattr(helpers, name) for name in CHECKPOINT_FUNCTIONS]
    start(level="O2")
    assert [getattr(helpers, name) for name in CHECKPOINT_FUNCTIONS] != before
    amp.reset()
    assert [getattr(helpers, name) for name in CHECKPOINT_FUNCTIONS] == before


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *(("step", x, "saved step of parameter 2") for x in (-5, 1.5, math.nan, 2**31, "7")),
        ("step", torch.ones(2), "saved step of parameter 2"),
        ("exp_avg_sq", torch.linspace(-1, 1, 33), "exp_avg_sq of parameter 2 holds -1"),
        ("exp_avg", torch.full((33,), math.nan), "exp_avg of parameter 2 holds nan"),
        ("exp_avg", [0.0] * 33, "exp_avg of parameter 2 is a list"),
        ("group", -1, "saved step of group 0"),
    ],
)
def test_impossible_state_is_refused_before_anything_changes(name, value, message):
    model, optimizer = start()
    train(model, optimizer, [0])
    damaged = copy.deepcopy(optimizer.state_dict())
    damaged["param_groups"][0]["lr"] = 0.5
    if name == "group":
        damaged["param_groups"][0]["step"] = value
    else:
        damaged["state"][2][name] = value
    train(model, optimizer, [3])
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(damaged)
    assert_identical(snapshot(model, optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("level", [None, "O2"])
def test_a_models_state_dict_is_refused(level):
    model, optimizer = start(level=level)
    with pytest.raises(ValueError, match="Is it the model's"):
        optimizer.load_state_dict(model.state_dict())


@pytest.mark.parametrize("level", [None, "O2"])
def test_the_first_step_and_a_load_may_run_under_inference_mode(level, each_backend):
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        model, optimizer = start(level=level)
        train(model, optimizer, [0, 1], mode)
        train(model, optimizer, [2])
        with mode():
            optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [3])
        results.append(snapshot(model, optimizer))
    assert_identical(*results)

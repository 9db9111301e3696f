"""A compiled training step leaves `scale_loss`, the clip and the optimizer's step to eager mode."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from apex_adapt import amp, optimizers
from tests.training import Dot, Twins, assert_identical, batch, build, initialize, snapshot

CLIPS = {
    "fused": lambda optimizer: optimizer.clip_optimizer_grad_norm_fused(0.1),
    "apex's": lambda optimizer: optimizers.clip_grad_norm_(amp.master_params(optimizer), 0.1),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 13), nn.Tanh(), nn.Linear(13, 3))


def compiled_run(step):
    """Returns the graph breaks of five steps, and the frames compiled after two and after five."""
    torch._dynamo.reset()
    counters.clear()
    compiled, frames = torch.compile(step, backend="aot_eager"), []
    for index in range(5):
        compiled(*batch(index))
        frames.append(counters["frames"]["total"])
    return sum(counters["graph_break"].values()), frames[1], frames[-1]


@pytest.fixture(scope="module")
def stock_breaks():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return compiled_run(step)[0]


def amp_step(name, level, clip):
    model = network()
    optimizer = build(name, model.parameters())
    initialize(model, optimizer, opt_level=level, half_dtype=torch.bfloat16)
    clip = CLIPS[clip]

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        clip(optimizer)
        optimizer.step()

    return step, model, optimizer


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize(
    ("name", "level", "clip"),
    [("FusedAdam", "O1", "fused"), ("FusedAdam", "O2", "apex's"), ("AdamW", "O2", "fused")],
)
def test_a_whole_step_compiles_like_one_with_torchs_adamw(name, level, clip, stock_breaks):
    step, *run = amp_step(name, level, clip)
    breaks, frames_after_two, frames = compiled_run(step)
    assert breaks <= stock_breaks + 2
    assert frames == frames_after_two
    trained = snapshot(*run)

    amp.reset()
    step, *run = amp_step(name, level, clip)
    for index in range(5):
        step(*batch(index))
    assert_identical(trained, snapshot(*run))


def halve(params):
    for param in params:
        if param.grad is not None:
            param.grad.mul_(0.5)


def replace(params):
    for param in params:
        param.grad = param.grad.clamp(max=0.1)


@torch.no_grad()
def decay(params):
    torch._foreach_mul_(params, 0.5)


EDITS = [halve, replace, lambda x: nn.utils.clip_grad_norm_(x, 0.5)]


@pytest.mark.parametrize("edit", [*EDITS, decay])
def test_a_compiled_edit_through_the_masters_counts(edit):
    torch._dynamo.reset()
    twins = Twins(make=lambda: Dot([(3,), (2, 4)]), opt_level="O2")
    compiled = torch.compile(edit, backend="aot_eager")
    for step in range(3):
        twins.zero_grad()
        twins.backward(step)
        compiled(twins.optimizer.param_groups[0]["params"]), edit(list(twins.plain.parameters()))
        twins.step()
    twins.check()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_compiled_edit_of_the_gradients_counts(level, edit):
    torch._dynamo.reset()
    twins = Twins(make=lambda: Dot([(3,), (2, 4)]), opt_level=level)
    compiled = torch.compile(lambda: edit(list(twins.model.parameters())), backend="aot_eager")
    for step in range(3):
        twins.zero_grad()
        twins.backward(step)
        compiled(), edit(list(twins.plain.parameters()))
        twins.step()
    twins.check()


@pytest.mark.skipif("2.5" <= torch.__version__ < "2.8", reason="it cannot trace a Weight")
@pytest.mark.parametrize("is_read", [False, True])
def test_a_model_recompiles_whole_between_micro_batches(is_read):
    torch._dynamo.reset()
    model = network()
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level="O2")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    for rows in (2, 3, 4):
        with amp.scale_loss(compiled(torch.ones(rows, 6)).sum(), optimizer) as scaled:
            scaled.backward()
        assert not is_read or model[2].bias.grad is not None
    assert model[2].bias.grad.tolist() == [9] * 3

"""FusedAdamW in the place of torch.optim.AdamW, with no other edit."""

import inspect
from functools import partial

import pytest
import torch

from apex_adapt.optimizers import FusedAdamW
from tests.optimizers.pairs import Kind, Pair
from tests.training import ADAM, Dot, backward, initialize


def test_it_takes_each_of_torchs_arguments_with_torchs_default():
    ours = inspect.signature(FusedAdamW).parameters
    for name, theirs in inspect.signature(torch.optim.AdamW).parameters.items():
        assert (ours[name].default, ours[name].kind) == (theirs.default, theirs.kind), name


@pytest.mark.parametrize("option", ["fused", "foreach", "capturable", "maximize"])
def test_each_keyword_gives_torchs_result(option, each_backend):
    theirs = partial(torch.optim.AdamW, **ADAM, maximize=option == "maximize")
    pair = Pair(Kind(partial(FusedAdamW, **ADAM, **{option: True}), theirs))
    pair.step(3)
    pair.check()


def test_one_group_may_maximize_under_amp_with_a_clip(each_backend):
    def build(kind, model):
        first, *rest = model.parameters()
        return kind([{"params": [first], "maximize": True}, {"params": rest}], **ADAM)

    model, plain = Dot([(70,), (5, 7)]), Dot([(70,), (5, 7)])
    ours, theirs = build(FusedAdamW, model), build(torch.optim.AdamW, plain)
    initialize(model, ours, opt_level="O2", defer_unscale=True)
    backward(model(0), ours)
    ours.clip_optimizer_grad_norm_fused(0.01)
    ours.step()
    plain(0).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.01)
    theirs.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_masters_keep_updates_too_small_for_bfloat16_through_a_checkpoint():
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    param.grad, saved = torch.ones_like(param), None
    for _ in range(10):
        optimizer = FusedAdamW([param], lr=1e-3, weight_decay=0, master_weights=True)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        optimizer.step()
        saved = optimizer.state_dict()
    torch.testing.assert_close(optimizer.state[param]["master_param"], torch.full((3,), 0.99))
    assert param.tolist() == [0.98828125] * 3


def test_differentiable_is_refused():
    with pytest.raises(RuntimeError, match="differentiable=True"):
        FusedAdamW(Dot().parameters(), differentiable=True)

"""8-bit state for channels-last weights, whose groups follow the order of their memory."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_adapt.optimizers import FusedAdamW, FusedLAMB, FusedMuon
from apex_adapt.parallel import DistributedFusedAdam
from tests.storage.narrow import random, through_a_file

SHAPE = (8, 70, 3, 3)
LAST, FIRST = torch.channels_last, torch.contiguous_format
# Each input channel has a size of its own, so a code under another group's scale is far off.
SIZES = 1.1 ** torch.arange(70.0).view(1, -1, 1, 1)


def start(layout, kind=FusedAdamW, storage="8bit"):
    param = nn.Parameter(random(SHAPE, 0).contiguous(memory_format=layout))
    return param, kind([param], lr=0.01, storage=storage)


def train(param, optimizer, steps, layout=None):
    for step in steps:
        grad = random(SHAPE, step + 1) * SIZES
        param.grad = (
            grad.to(memory_format=layout) if layout else torch.empty_like(param).copy_(grad)
        )
        optimizer.step()
    return param, optimizer


def assert_near(run, exact):
    (param, optimizer), (exact_param, oracle) = run, exact
    state, expected = (x.fp32_state_dict()["state"][0] for x in (optimizer, oracle))
    for slot in state.keys() - {"step"}:
        by_channel = (torch.stack([state[slot] - expected[slot], expected[slot]]) ** 2).sum(
            (1, 3, 4)
        )
        assert (by_channel[0] <= 0.15**2 * by_channel[1]).all()
    assert (param - exact_param).norm() <= 0.1 * (exact_param - random(SHAPE, 0)).norm()


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("grads", [LAST, FIRST], ids=["like_grads", "unlike_grads"])
@pytest.mark.parametrize("kind", [FusedAdamW, FusedLAMB, FusedMuon])
def test_they_get_8_bits_and_follow_fp32(kind, grads):
    param, optimizer = train(*start(LAST, kind), range(3), grads)
    assert any(name.endswith("_codes") for name in optimizer.state[param])
    assert_near((param, optimizer), train(*start(FIRST, kind, "fp32"), range(3)))


def test_a_resume_is_exact_even_from_a_file_that_keeps_no_strides():
    first, second = train(*start(LAST), range(2)), start(LAST)
    saved = through_a_file(first[1].state_dict())
    saved["state"][0] = {name: x.contiguous() for name, x in saved["state"][0].items()}
    second[0].data.copy_(first[0])
    second[1].load_state_dict(saved)
    assert torch.equal(train(*first, [2])[0], train(*second, [2])[0])


@pytest.mark.parametrize("through_file", [True, False])
@pytest.mark.parametrize(("before", "after"), [(LAST, FIRST), (FIRST, LAST)], ids=["from", "to"])
def test_the_state_follows_a_change_of_memory_format(before, after, through_file):
    param, optimizer = train(*start(before), range(2))
    param.data = param.data.contiguous(memory_format=after)
    if through_file:
        saved, optimizer = optimizer.state_dict(), FusedAdamW([param], storage="8bit")
        optimizer.load_state_dict(through_a_file(saved))
    assert_near(train(param, optimizer, [2]), train(*start(FIRST, storage="fp32"), range(3)))


def test_a_sharded_optimizer_keeps_the_same_groups(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        whole = train(*start(LAST), range(2))
        param, optimizer = start(LAST, partial(DistributedFusedAdam, weight_decay=0.01))
        param.data.copy_(whole[0])
        optimizer.load_state_dict(through_a_file(whole[1].state_dict()))
        for each, own in ((param, optimizer), whole):
            own.zero_grad()
            (each * random(SHAPE, 3) * SIZES).sum().backward()
            own.step()
        states = [x.state_dict()["state"] for x in (optimizer, whole[1])]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    finally:
        dist.destroy_process_group()

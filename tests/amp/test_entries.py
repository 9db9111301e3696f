"""A state dict's entries show the masters, and otherwise behave as plain tensors do."""

import copy
import gc

import pytest
import torch
import torch.multiprocessing as mp
from torch import nn

from apex_adapt import amp
from tests.training import assert_identical, backward, batch, build, initialize, train


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 3), nn.LayerNorm(3))


def prepared(kind="FusedAdam"):
    model = layers()
    return initialize(model, build(kind, model.parameters()), opt_level="O2")


def test_training_goes_on_after_a_queue_has_moved_them_to_shared_memory():
    def trained(sends):
        model, optimizer = prepared()
        train(model, optimizer, range(1))
        if sends:
            queue = mp.SimpleQueue()
            queue.put(model.state_dict())
            queue.get()
        train(model, optimizer, range(1, 3))
        return copy.deepcopy(model.state_dict())

    assert_identical(trained(sends=True), trained(sends=False))


def test_they_take_gradients_in_a_functional_call():
    def gradients(model):
        entries = {name: x.requires_grad_() for name, x in model.state_dict().items()}
        torch.func.functional_call(layers(), entries, batch(0)[0]).square().sum().backward()
        return [x.grad for x in entries.values()]

    model, _optimizer = prepared()
    assert_identical(gradients(model), gradients(layers()))


@pytest.mark.parametrize("is_alive", [True, False])
def test_they_are_plain_once_their_model_is_gone_or_reset(is_alive):
    kept = prepared()
    entries = kept[0].state_dict()
    if not is_alive:
        del kept
        gc.collect()
    amp.reset()
    other = layers()
    other.load_state_dict(entries, assign=True)
    assert {type(x) for x in other.parameters()} == {nn.Parameter}


def test_a_row_shows_the_weights_writes_and_a_write_to_it_keeps_the_rest():
    model, _optimizer = prepared()
    weight, entry = model[0].weight, model.state_dict()["0.weight"]
    first, last = entry[0], entry[2]
    model(batch(0)[0])
    weight.data[1:] = 2
    assert last.tolist() == [2] * 6
    weight.data[1] = 3
    first.fill_(1)
    assert weight[:, 0].tolist() == entry[:, 0].tolist() == [1, 3, 2]


def test_a_reset_follows_a_weight_that_was_resized_after_its_backward():
    model, optimizer = prepared()
    backward(model(batch(0)[0]).sum(), optimizer)
    del optimizer
    gc.collect()
    model[0].weight.data = torch.ones(4, 6, dtype=torch.float16)
    amp.reset()
    assert_identical(model[0].weight.detach(), torch.ones(4, 6))

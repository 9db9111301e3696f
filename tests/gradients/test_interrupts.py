"""Ctrl-C at every point of an iteration leaves a run that `zero_grad` makes usable again."""

import opcode
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers
from tests.training import backward, initialize

SOURCE = str(Path(apex_adapt.__file__).parent.parent / "apex_adapt"), "backends"


class Net(nn.Module):
    clears_itself = False

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))
        self.norm = nn.BatchNorm1d(2)  # O2 keeps it in fp32.

    def forward(self):
        return self.weight.float().sum() + self.norm.bias.sum()


def iterate(model, optimizer):
    (model if model.clears_itself else optimizer).zero_grad()
    backward(model(), optimizer)
    optimizer.clip_optimizer_grad_norm_fused(1.0)
    optimizer.step()


def interrupt(action, seen):
    """Raises KeyboardInterrupt before the first of our lines that is not in `seen`, and adds it.

    Returns that line, or None if there is none.
    """
    place = None

    def trace(frame, event, _):
        nonlocal place
        if not any(part in frame.f_code.co_filename for part in SOURCE):
            return None
        if frame.f_code.co_name == "__del__":  # Python swallows what it raises.
            return None
        here = frame.f_code.co_filename, frame.f_lineno
        # No signal is handled at the NOP of a `try:`, which Python leaves outside any handler.
        is_nop = frame.f_code.co_code[frame.f_lasti] == opcode.opmap["NOP"]
        if event == "line" and here not in seen and not is_nop:
            seen.add(here)
            place = here
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return place


def assert_learns(model, optimizer, place):
    """Each of the four gradients is clipped to 0.5, so a step takes 2 off the loss."""
    for _ in range(2):
        before = model().item()
        iterate(model, optimizer)
        assert model().item() == pytest.approx(before - 2, abs=0.01), place


def start(make, options):
    amp.reset()
    model = Net()
    # This momentum gives the optimizer state, and changes no step.
    return initialize(model, make(model.parameters(), lr=1.0, momentum=1e-9), **options)


FLAT = {"combine_grad": True}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (optimizers.FusedSGD, {"opt_level": "O2"}),
        (optimizers.FusedSGD, {"opt_level": "O2", "defer_unscale": True, **FLAT}),
        (torch.optim.SGD, {"opt_level": "O2", **FLAT}),
    ],
)
def test_training_goes_on_after_an_interrupt_in_the_first_iteration(make, options, profile_keys):
    profile_keys(combine={"persistent": True})
    seen = set()
    while place := interrupt(partial(iterate, *(run := start(make, options))), seen):
        assert_learns(*run, place)
    assert len(seen) > 300


@pytest.mark.parametrize("make", [optimizers.FusedSGD, torch.optim.SGD])
@pytest.mark.parametrize("options", [{"opt_level": "O1", **FLAT}, {"opt_level": "O2"}])
@pytest.mark.parametrize("clears", ["optimizer", "model"])
def test_training_goes_on_after_an_interrupt_in_a_later_iteration(make, options, clears):
    model, optimizer = start(make, options)
    model.clears_itself = clears == "model"
    zeros, seen = Net().state_dict(), set()
    assert_learns(model, optimizer, None)
    while place := interrupt(partial(iterate, model, optimizer), seen):
        model.load_state_dict(zeros)
        assert_learns(model, optimizer, place)
        assert torch.is_autocast_enabled("cpu") == (options["opt_level"] == "O1"), place
        model.zero_grad()
        (model() * torch.inf).backward()
        optimizer.step()
        assert amp.last_step_skipped(optimizer), "a plain backward went unseen"
    assert len(seen) > 200


def test_training_goes_on_after_an_interrupt_of_a_step_in_backward():
    def iterate(model, optimizer):
        backward(model(), optimizer)
        optimizer.step()

    options = {"opt_level": "O2", "half_dtype": torch.bfloat16}
    model, optimizer = start(optimizers.FusedSGD, options)
    optimizer.step_in_backward(bucket_cap_mb=0)
    zeros, seen = Net().state_dict(), set()
    iterate(model, optimizer)
    while place := interrupt(partial(iterate, model, optimizer), seen):
        with suppress(RuntimeError):  # It says so if the update was complete.
            optimizer.zero_grad()
        model.load_state_dict(zeros)
        iterate(model, optimizer)
        assert model().item() == pytest.approx(-4, abs=0.05), place
    assert len(seen) > 200

"""On which stream gradients arrive, and what a bucket of several streams' gradients waits for."""

from unittest import mock

import pytest
import torch
from torch import nn

from apex_adapt.combine._overlap import GradHooks
from tests.combine.test_overlap import SCHEMES, one_rank, training  # noqa: F401


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_after_a_move_to_a_side_stream_no_gradient_arrives_on_the_first(scheme, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_gather", lambda outs, x, group: outs[0].copy_(x))
    model, x, streams = nn.Linear(3, 2).npu(), torch.ones(1, 3).npu(), []
    iterate = training(scheme, model)
    model.weight.register_hook(lambda _: streams.append(torch.npu.current_stream()))
    first, side = torch.npu.current_stream(), torch.npu.Stream()
    for stream in (first, side):
        torch.npu.synchronize()
        with torch.npu.stream(stream):
            iterate(x)
    assert streams == [first, side]


class Listener:
    def __init__(self):
        self.events = []

    def arrived(self, row):
        self.events.append(row)


def test_work_on_a_gradient_is_ordered_with_the_streams_of_those_before_it():
    weights, listener = [nn.Parameter(torch.ones(2).npu()) for _ in range(2)], Listener()
    hooks, streams = GradHooks(weights, listener.arrived), [torch.npu.Stream() for _ in weights]

    def waits(stream, other):
        listener.events.append((streams.index(stream), "waits for", streams.index(other)))

    for used in ([0, 1], [0, 0]):
        x = torch.ones(2).npu()
        for weight, index in zip(weights, used):
            torch.npu.synchronize()
            with torch.npu.stream(streams[index]):
                x = x * weight
        torch.npu.synchronize()
        with mock.patch.object(torch.npu.Stream, "wait_stream", waits):
            x.sum().backward()
        del x
    hooks.remove()
    assert listener.events == [1, (0, "waits for", 1), 0, (1, "waits for", 0), 1, 0]

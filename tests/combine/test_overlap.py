import torch
from torch import nn

from apex_adapt.combine._overlap import GradHooks


class Listener:
    def __init__(self):
        self.rows = []

    def arrived(self, row):
        self.rows.append(row)


def test_every_forward_finds_the_same_accumulator():
    """A node that a forward made afresh would run on that forward's stream."""
    weight, listener = nn.Parameter(torch.ones(2)), Listener()
    hooks = GradHooks([weight], listener.arrived)
    (weight * 2).grad_fn.next_functions[0][0].metadata["seen"] = True
    assert (weight * 3).grad_fn.next_functions[0][0].metadata == {"seen": True}
    weight.sum().backward()
    assert listener.rows == [0]
    hooks.remove()

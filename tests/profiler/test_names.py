import torch
from torch import nn

from apex_adapt import profiler


def test_a_module_outside_the_model_is_charged_to_each_layer_that_calls_it():
    shared = nn.Sequential(nn.Tanh())

    class Layer(nn.Module):
        def forward(self, x):
            return shared(x)

    model = nn.Sequential(Layer(), Layer())
    with profiler.profile(model) as report:
        model(model(torch.ones(3)))
    charged = [op.module for op in report.ops if op.name == "aten::tanh"]
    assert charged == ["0.Sequential.0", "1.Sequential.0"] * 2

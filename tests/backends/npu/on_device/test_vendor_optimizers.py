"""torch_npu's own fused optimizers, which take over the storage of each gradient, under amp."""

from functools import partial

import pytest
import torch
import torch_npu

from apex_adapt import amp
from tests import training
from tests.backends.npu.on_device.twins import Dot, later_generations_only, on_host

pytestmark = [later_generations_only, pytest.mark.filterwarnings("ignore::UserWarning")]

SHAPES = [(3, 5), (7,), (2, 2, 2)]


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("name", "options", "how"),
    [
        ("NpuFusedAdamW", training.ADAM, "plain"),
        ("NpuFusedSGD", {"lr": 0.1, "momentum": 0.5}, "clipped"),
        ("NpuFusedSGD", {"lr": 0.1}, "zeroed in place"),
        ("NpuFusedSGD", {"lr": 0.1}, "zeroed by the model"),
        ("NpuFusedSGD", {"lr": 0.1}, "closure"),
    ],
)
def test_it_steps_as_torchs_does(name, options, how, opt_level):
    model, plain = Dot(SHAPES).to("npu"), Dot(SHAPES)
    optimizer = getattr(torch_npu.optim, name)(model.parameters(), **options)
    oracle = getattr(torch.optim, name[len("NpuFused") :])(plain.parameters(), **options)
    training.initialize(model, optimizer, opt_level=opt_level, dynamic_init_scale=256)
    zero = {
        "zeroed in place": partial(optimizer.zero_grad, False),
        "zeroed by the model": model.zero_grad,
    }

    def evaluate(step, overflows):
        zero.get(how, optimizer.zero_grad)()
        with torch.enable_grad():
            training.backward(model(step) * (1e38 if overflows else 1), optimizer)
        if how == "clipped":
            optimizer.clip_grad_norm_fused_(0.5)

    for step, overflows in enumerate([True, False, False, True, False]):
        if how == "closure":
            optimizer.step(partial(evaluate, step, overflows))
        else:
            evaluate(step, overflows)
            optimizer.step()
        if not overflows:
            oracle.zero_grad()
            plain(step).backward()
            if how == "clipped":
                torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            oracle.step()
    torch.testing.assert_close(on_host(model.state_dict()), dict(plain.state_dict()))
    amp.reset()  # The gradients' memory goes with this optimizer, so they must go first.

"""The sum of many micro-batches, against float64."""

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import backward, initialize

COUNT = 512


def inputs(seed=0):
    """Each is the gradient of one micro-batch, and exact in either 16-bit dtype."""
    return torch.randint(1, 128, (COUNT, 64), generator=torch.Generator().manual_seed(seed)) / 128


def assert_precise(weight, rows):
    exact = rows.double().sum(0)
    assert (weight.grad.double().flatten() - exact).norm() / exact.norm() < 0.003


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize(
    ("level", "storage"), [("O2", "fp32"), ("O2", "16bit"), ("O2", "8bit"), ("O3", "fp32")]
)
def test_512_micro_batches_add_up(level, storage, delay, dtype, combine_grad):
    model = nn.Linear(64, 1, bias=False)
    optimizer = optimizers.FusedAdamW(model.parameters(), storage=storage)
    initialize(model, optimizer, opt_level=level, half_dtype=dtype, combine_grad=combine_grad)
    for x in inputs():
        backward(model(x).sum(), optimizer, delay_unscale=delay)
    assert_precise(model.weight, inputs())


@pytest.mark.parametrize("storage", ["fp32", "16bit", "8bit"])
def test_plain_backward_passes_add_up(storage, combine_grad):
    model = nn.Linear(64, 1, bias=False)
    optimizer = optimizers.FusedAdamW(model.parameters(), storage=storage)
    initialize(model, optimizer, opt_level="O2", half_dtype="bf16", combine_grad=combine_grad)
    for x in inputs():
        model(x).sum().backward()
    assert_precise(model.weight, inputs())


def test_a_narrow_sum_outlasts_passes_that_add_nothing_to_it():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    optimizer = optimizers.FusedAdamW(model.parameters(), storage="16bit")
    initialize(model, optimizer, opt_level="O2", half_dtype="bf16")
    model(torch.ones(1)).sum().backward()
    first = model[0].weight.grad.clone()
    torch.autograd.grad(model(torch.ones(1)).sum(), model.parameters())
    hidden = model[0](torch.ones(1))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1](hidden).sum().backward()
    assert (model[0].weight.grad, model[1].bias.grad.item()) == (first, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("blocks", "most"), [(1, 2.5), (4, 3.5)])
def test_narrow_state_takes_one_more_byte_and_only_to_accumulate(dtype, blocks, most):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(16)))
    optimizer = optimizers.FusedAdamW(model.parameters(), storage="8bit")
    amp.initialize(model, optimizer, opt_level="O2", half_dtype=dtype, verbosity=0)
    with torch.profiler.profile(profile_memory=True) as trace:
        for _ in range(blocks):
            backward(model(torch.ones(1, 128)).sum() / 1024, optimizer)
    events = trace.profiler.kineto_results.events()
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
    assert 2 < peak / (16 * 128 * 128) < most

"""The sum of many micro-batches, against float64."""

from functools import partial

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from apex_adapt.gradients._narrow_sums import NarrowSums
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


def linear_in_bf16(make, level="O2", **options):
    model = nn.Linear(64, 1, bias=False)
    return initialize(
        model, make(model.parameters()), opt_level=level, half_dtype="bf16", **options
    )


OPTIMIZERS = {
    "fused": optimizers.FusedAdamW,
    "stock": torch.optim.AdamW,
    "narrow": partial(optimizers.FusedAdamW, storage="16bit"),
    "offloaded": partial(optimizers.FusedAdamW, offload=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_512_micro_batches_add_up_in_one_block(name, level, combine_grad):
    model, optimizer = linear_in_bf16(OPTIMIZERS[name], level, combine_grad=combine_grad)
    for _ in range(2):  # Flat buffers are attached from the second iteration on.
        optimizer.zero_grad()
        with amp.scale_loss(torch.ones(()), optimizer) as scale:
            for x in inputs():
                (model(x).sum() * scale).backward()
        assert_precise(model.weight, inputs())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize("is_guest", [False, True])
def test_512_passes_over_a_retained_graph_add_up(name, blocks, is_guest, combine_grad):
    model, optimizer = linear_in_bf16(OPTIMIZERS[name], combine_grad=combine_grad)
    named = torch.optim.SGD([nn.Parameter(torch.ones(1))]) if is_guest else optimizer
    plain = nn.Linear(64, 1, bias=False)
    for rows in inputs().chunk(blocks):
        plain(rows).sum().backward()
        with amp.scale_loss(model(rows), named) as scaled:
            for row in range(len(rows)):
                scaled[row].backward(retain_graph=True)
    torch.testing.assert_close(model.weight.grad.float(), plain.weight.grad, rtol=0.005, atol=0)


def test_a_block_of_several_passes_shows_its_sum_between_them():
    model, optimizer = linear_in_bf16(optimizers.FusedAdamW, loss_scale=4)
    with amp.scale_loss(model(torch.ones(64)).sum(), optimizer) as scaled:
        for passes in (1, 2, 3):
            scaled.backward(retain_graph=True)
            torch.autograd.grad(scaled, model.weight, retain_graph=True)
            assert (model.weight.grad == 4 * passes).all()
        torch.autograd.grad(scaled, model.weight, retain_graph=True)
        model.weight.grad = torch.full_like(model.weight, 20)
    assert (model.weight.grad == 5).all()


def test_an_overflow_in_a_later_pass_of_a_block_skips_the_step():
    model = nn.Linear(64, 1, bias=False)
    optimizer = initialize(model, optimizers.FusedAdamW(model.parameters()), opt_level="O2")[1]
    with amp.scale_loss(model(torch.ones(64)).sum(), optimizer) as scaled:
        for weight in (200, 200, 200, -200):  # At a scale of 128 each fits in fp16, but not three.
            (scaled * weight).backward(retain_graph=True)
    optimizer.step()
    assert amp.last_step_skipped(optimizer)


@pytest.mark.parametrize("is_guest", [False, True])
def test_a_block_of_one_pass_keeps_no_low_bits(is_guest, combine_grad, monkeypatch):
    monkeypatch.delattr(NarrowSums, "_add_precisely")
    model, optimizer = linear_in_bf16(optimizers.FusedAdamW, combine_grad=combine_grad)
    named = torch.optim.SGD([nn.Parameter(torch.ones(1))]) if is_guest else optimizer
    for _ in range(2):
        optimizer.zero_grad()
        backward(model(torch.ones(64)).sum(), named)
        assert (model.weight.grad == 1).all()

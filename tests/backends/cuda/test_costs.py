"""The launches and host syncs of an update, from the end of backward to the end of `zero_grad`."""

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt._bench.update import gpt2_shapes, parameters
from apex_adapt.optimizers import FusedAdam
from tests.backends.cuda.emulator.torch_ops import Costs
from tests.backends.cuda.training_run import iterate, regression
from tests.training import backward, build, initialize


def each_path(test):
    test = pytest.mark.parametrize("level", ["O1", "O2"])(test)
    variants = [[], ["combine_grad"], ["defer_unscale"]]
    options = [dict.fromkeys(names, True) for names in variants]
    return pytest.mark.parametrize("options", options, ids=["default", "combined", "deferred"])(
        test
    )


def gpt2(width, level, options):
    model = parameters(gpt2_shapes(layers=12, width=width))
    assert len(model) == 148
    return initialize(model, FusedAdam(model.parameters()), opt_level=level, **options)


def update(model, optimizer, after_backward=lambda: None):
    with amp.scale_loss(torch.ones((), device=apex_adapt.device()), optimizer):
        for param in model.parameters():
            param.grad = torch.full_like(param, 0.01)
        after_backward()
    optimizer.clip_optimizer_grad_norm_fused(1.0)
    optimizer.step()
    optimizer.zero_grad()


def costs_of_an_update(emulation, model, optimizer):
    costs = Costs(emulation)
    with costs.counted():
        update(model, optimizer)
        update(model, optimizer, costs.reset)
    return costs


@each_path
def test_gpt2_takes_five_launches_and_no_sync(emulated_gpu, level, options):
    """Widths do not change the count, so the tensors are narrower than GPT-2's."""
    costs = costs_of_an_update(emulated_gpu.emulation, *gpt2(4, level, options))
    assert costs.launches == 5, costs.torch_launches
    assert costs.host_syncs == 0, costs.syncs
    assert len(costs.copies) == 1  # the 12 bytes behind the overflow line


def test_mixed_dtypes_and_a_group_per_tensor_add_no_launch(emulated_gpu):
    model = nn.Sequential(*(kind(4, 4) for kind in [nn.Linear, nn.BatchNorm1d] * 40))
    groups = [{"params": [p], "lr": 0.99**i} for i, p in enumerate(model.parameters())]
    optimizer = FusedAdam(groups)
    initialize(model, optimizer, opt_level="O2")
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert costs_of_an_update(emulated_gpu.emulation, model, optimizer).launches == 5


@each_path
@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD"])
def test_no_iteration_syncs_not_even_with_accumulation_or_an_overflow(gpu, name, level, options):
    model, loss_of = regression(gpu.device)
    optimizer = build(name, model.parameters())
    initialize(model, optimizer, opt_level=level, **options)

    with gpu.without_syncs():
        for factor in (1, 1e38, 1):
            optimizer.zero_grad()
            backward(loss_of(model) * factor, optimizer)
            backward(loss_of(model), optimizer)
            optimizer.clip_optimizer_grad_norm_fused(1.0)
            optimizer.step()


@pytest.mark.parametrize(
    "read",
    [
        amp.get_loss_scale,
        amp.last_step_skipped,
        lambda optimizer: optimizer.param_groups[0]["step"].tolist(),
        lambda optimizer: optimizer.param_groups[0]["step"].to("cpu"),
        lambda optimizer: int(optimizer.param_groups[0]["step"]),
    ],
)
def test_the_count_sees_a_sync(emulated_gpu, read):
    model, loss_of = regression("cpu")
    model, optimizer = initialize(model, FusedAdam(model.parameters()))
    costs = Costs(emulated_gpu.emulation)
    with costs.counted():
        iterate(model, optimizer, loss_of)
        assert costs.host_syncs == 0
        read(optimizer)
    assert costs.host_syncs == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:::torch")
@each_path
def test_the_profiler_counts_five_launches_for_gpt2(real_gpu, level, options):
    model, optimizer = gpt2(768, level, options)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    update(model, optimizer)
    update(model, optimizer, lambda: (torch.cuda.synchronize(), profiler.start()))
    torch.cuda.synchronize()
    profiler.stop()
    events = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    launches = [name for name in events if not name.startswith(("Memcpy DtoH", "Optimizer."))]
    assert len(launches) == 5, events

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import apex_adapt
from apex_adapt import amp, optimizers
from tests.optimizers.test_in_backward import BF16, Tied
from tests.parallel.training import assert_same_everywhere
from tests.training import assert_identical, backward, initialize


@pytest.mark.parametrize("storage", ["fp32", "8bit"])
@pytest.mark.parametrize("cap", [0, 0.01])
def test_with_combine_ddp_it_equals_the_ordinary_step(rank, storage, cap):
    results = []
    for in_backward in (False, True):
        amp.reset()
        model = Tied().to(apex_adapt.device())
        groups = [[x for x in model.parameters() if x.dim() == dim] for dim in (2, 1)]
        optimizer = optimizers.FusedAdamW([{"params": x} for x in groups], storage=storage)
        initialize(model, optimizer, combine_ddp=True, **BF16)
        if in_backward:
            optimizer.step_in_backward(bucket_cap_mb=cap)
        for step in range(3):
            loss = model(step + 5 * rank)
            if (step, rank) == (1, 0):  # Only this rank has a gradient for it.
                loss = loss + model.spare.bias.float().sum()
            backward(loss, optimizer)
            optimizer.step(), optimizer.zero_grad()
        results.append(optimizer.fp32_model_state_dict(model))
    assert_identical(*results)
    assert_same_everywhere(list(model.parameters()))


@pytest.mark.parametrize("offload", [False, True])
def test_torchs_wrapper_is_refused_before_any_update(rank, offload):
    model = Tied().to(apex_adapt.device())
    optimizer = optimizers.FusedAdamW(model.parameters(), offload=offload)
    if not offload:
        optimizer.step_in_backward()
    wrapped, before = DistributedDataParallel(model), model.layers[2].bias.clone()
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        wrapped(0).backward()
    assert torch.equal(model.layers[2].bias, before)

"""The dtypes, buffers and clips that apex's sharded optimizers offer, against plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from apex_adapt import optimizers
from tests.parallel.test_sharded import LAMB, adam, lamb
from tests.parallel.training import Net, Whole, assert_same_everywhere, seed
from tests.training import backward, initialize


def train(model, optimizer, rank, steps):
    for step in steps:
        model(seed(step, 0, rank)).backward()
        optimizer.step()
        model.zero_grad()


def assert_weights(model, whole, tolerance=1e-6):
    ours = [x.detach().float() for x in model.parameters()]
    assert_close(ours, list(whole.model.parameters()), rtol=0, atol=tolerance)


def dtypes_of(optimizer, slot):
    return [entry[slot].dtype for entry in optimizer.state_dict()["state"].values()]


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (torch.float16, dict(dtype=torch.float16)),
        (torch.bfloat16, dict(dtype=torch.bfloat16, store_params=False)),
        (torch.bfloat16, dict(dtype=torch.float16, with_scaled_states=True)),
        (torch.float32, dict(dtype=torch.bfloat16, param_sync_dtype=torch.int32)),
    ],
)
def test_16_bit_state_follows_adamw(rank, weights, options):
    model = Net().to(weights)
    optimizer = adam(model.parameters(), **options)
    train(model, optimizer, rank, range(3))
    assert set(dtypes_of(optimizer, "exp_avg_sq")) == {torch.bfloat16}
    assert_same_everywhere(list(model.parameters()))
    assert_weights(model, Whole().train(range(3)), max(6 * torch.finfo(weights).eps, 5e-3))


def high_byte(x):
    return (x.detach().view(torch.int32) & -(1 << 24)).view(torch.float32)


@pytest.mark.parametrize("sent", [torch.bfloat16, torch.uint8])
def test_weights_travel_rounded_and_their_masters_stay_exact(rank, sent):
    model = Net()
    optimizer = adam(model.parameters(), param_sync_dtype=sent)
    train(model, optimizer, rank, range(2))
    optimizer.param_sync()
    whole = Whole().train(range(2))  # Its gradients do not depend on the weights.
    for each in (model, whole.model):
        each.weights[0].data[::9] = 3

    resumed = Net(rank)
    second = adam(resumed.parameters(), param_sync_dtype=sent)
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.load_state_dict(model.state_dict())
    second.add_param_group({"params": [nn.Parameter(torch.ones_like(model.weights[0]))]})
    train(resumed, second, rank, [2])
    exact = second.state_dict()["unrounded_params"]
    for row, expected in enumerate(whole.train([2]).model.parameters()):
        assert_close(exact[row], expected.cpu(), rtol=0, atol=1e-6)
        rounded = high_byte(exact[row]) if sent is torch.uint8 else exact[row].to(sent).float()
        assert resumed.weights[row].cpu().equal(rounded)


def test_laying_out_changes_no_result_but_for_the_dtypes_given(rank):
    model = Net()
    weights, optimizer = list(model.parameters()), adam(model.parameters())
    optimizer.init_params_bucket([weights[0], weights[4]])
    optimizer.init_params(weights[1], torch.bfloat16, param_sync_dtype=torch.float16)
    optimizer.init_params(reversed(weights[:2]), torch.float16, torch.float16)  # too late for them
    optimizer.init_params()
    optimizer.init_param_buffer()
    assert len({x.untyped_storage().data_ptr() for x in weights}) == 1
    assert optimizer.parameter(0, 4) is weights[4]
    train(model, optimizer, rank, range(2))
    assert [4, 0] in [bucket.rows for bucket in optimizer._exchange.shards._buckets]
    assert dtypes_of(optimizer, "exp_avg")[:3] == [torch.float32, torch.bfloat16, torch.float32]
    whole = Whole().train(range(2))
    assert_weights(model, whole, 5e-3)
    assert weights[1].equal(weights[1].half().float())
    assert_close(weights[0], whole.model.weights[0], rtol=0, atol=1e-6)


def test_what_is_added_to_the_gradient_buffer_counts_once(rank):
    model, whole = Net(), Whole()
    with pytest.raises(RuntimeError, match="needs contiguous_grad_buffer"):
        adam(Net().parameters()).grad_buffer_view(model.weights[0])
    optimizer = adam(model.parameters(), contiguous_grad_buffer=True)
    views = list(map(optimizer.grad_buffer_view, model.parameters()))
    views[0] += 100
    optimizer.zero_grad()
    for step in range(2):
        with optimizer.no_sync(greedy_grad_copy=True):
            model(seed(step, 0, rank)).backward()
        assert_close(views, model.coefficients(seed(step, 0, rank)))
        model(seed(step, 1, rank)).backward()
        for view, late in zip(views, model.coefficients(seed(step, 2, rank))):
            view.data += late
        whole.backward(step, micros=3)
        assert_close(optimizer.clip_grad_norm(1.0), whole.clip(1.0))
        optimizer.step(), optimizer.zero_grad()
        whole.optimizer.step()
    assert_weights(model, whole)
    initialize(model, optimizer)
    with pytest.raises(RuntimeError, match="cannot know the scale"):
        optimizer.grad_buffer_view(model.weights[0])


@pytest.mark.parametrize("order", [2, torch.inf])
def test_a_subsets_norm_clips_all(rank, order):
    model, whole = Net(), Whole()
    optimizer, subset = adam(model.parameters()), [model.weights[1], model.weights[4]]
    model(seed(0, 0, rank)).backward()
    whole.backward(0)
    grads = [x.grad.flatten() for x in whole.model.parameters()]
    norm = torch.cat([grads[1], grads[4]]).norm(order)
    assert_close(optimizer.clip_grad_norm(0.5, iter(subset), order), norm)
    assert_close(optimizer.grad_norm(), torch.cat(grads).norm() * 0.5 / norm)
    assert optimizer.grad_norm([]) == 0
    with pytest.raises(ValueError, match="none of the optimizer's groups"):
        optimizer.grad_norm(whole.model.parameters())


@pytest.mark.parametrize("scaling", ["none", "global", "amp"])
def test_lamb_may_clip_each_ranks_gradients_before_they_are_averaged(rank, scaling):
    model, whole = Net(), Whole(optimizer=lambda params: optimizers.FusedLAMB(params, **LAMB))
    optimizer, ranks = (
        lamb(model.parameters(), clip_after_ar=False),
        torch.distributed.get_world_size(),
    )
    if scaling == "global":
        optimizer.set_global_scale(torch.full([1], 8.0))
    elif scaling == "amp":
        initialize(model, optimizer, opt_level="O1")
    for step in range(2):
        optimizer._lazy_init_stage1()
        loss = model(seed(step, 0, rank)) * (1 + 4 * rank)
        backward(loss, optimizer) if scaling == "amp" else (
            loss * (1 + 7 * (scaling == "global"))
        ).backward()
        optimizer._lazy_init_stage2()
        optimizer.complete_reductions()
        optimizer.step(), optimizer.zero_grad()
        for weight in whole.model.parameters():
            weight.grad = torch.zeros_like(weight)
        for other in range(ranks):
            grads = whole.model.coefficients(seed(step, 0, other))
            norm = nn.utils.parameters_to_vector(grads).norm()
            assert norm > LAMB["max_grad_norm"]
            for weight, grad in zip(whole.model.parameters(), grads):
                weight.grad += grad * LAMB["max_grad_norm"] / norm / ranks
        whole.optimizer.step()
    assert_weights(model, whole, 1e-5)


def test_lamb_may_send_its_weights_in_8_bits(rank):
    model, whole = Net(), Whole(optimizer=lambda params: optimizers.FusedLAMB(params, **LAMB))
    train(model, lamb(model.parameters(), e5m2_allgather=True), rank, range(2))
    for ours, exact in zip(model.parameters(), whole.train(range(2)).model.parameters()):
        assert ours.equal(exact.to(torch.float8_e5m2).float())

import copy

import pytest
import torch

from apex_adapt import amp
from apex_adapt.combine import combine_npu, is_combined_tensor_valid
from apex_adapt.dispatch._runtime import runtime
from tests.training import (
    OPTIMIZERS,
    Twins,
    assert_identical,
    backward,
    build,
    initialize,
    mlp,
    mlp_loss,
    snapshot,
    train,
)


@pytest.fixture(params=[False, True], ids=["gathered", "persistent"], autouse=True)
def _both_ways(request, profile_keys):
    profile_keys(combine={"persistent": request.param})


def after_backward(opt_level, name="FusedAdam", **options):
    model = mlp()
    optimizer = build(name, model.parameters())
    initialize(model, optimizer, opt_level=opt_level, combine_grad=True, **options)
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    backward(mlp_loss(model, 2), optimizer)
    return model, optimizer


def buffers_by_dtype(params):
    found = {}
    for param in params:
        found.setdefault(param.grad.dtype, set()).add(param.grad.untyped_storage().data_ptr())
    return [len(addresses) for addresses in found.values()]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("max_norm", [None, 0.3])
def test_results_are_the_same_bit_for_bit(opt_level, name, max_norm):
    results = []
    for combine_grad in (False, True):
        model = mlp()
        optimizer = build(name, model.parameters())
        initialize(model, optimizer, opt_level=opt_level, combine_grad=combine_grad)
        train(model, optimizer, range(6), max_norm=max_norm)
        results.append(snapshot(model, optimizer))
    if max_norm and opt_level == "O2" and runtime().profile.combine["persistent"]:
        # The norm is taken over one fp32 buffer, and otherwise over each dtype in turn.
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)
    else:
        assert_identical(*results)
    assert buffers_by_dtype(amp.master_params(after_backward(opt_level, name)[1])) == [1]


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_deferred_gradients_are_combined_too(opt_level):
    model, _ = after_backward(opt_level, defer_unscale=True)
    assert buffers_by_dtype(model.parameters()) == [1]


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_the_getters_alias_the_real_tensors(opt_level, defer):
    model, optimizer = after_backward(opt_level, defer_unscale=defer)
    grads, masks = (
        optimizer.get_optimizer_combined_grads(),
        optimizer.get_optimizer_combined_grad_masks(),
    )
    flat_params, params = (
        optimizer.get_optimizer_combined_params(),
        list(amp.master_params(optimizer)),
    )
    kinds = [params] if opt_level == "O1" else [params[:2] + params[4:], params[2:4]]
    assert len(grads) == len(masks) == len(flat_params) == len(kinds)
    for kind, flat_grad, mask, flat_param in zip(kinds, grads, masks, flat_params):
        assert is_combined_tensor_valid(flat_grad, [param.grad for param in kind])
        assert is_combined_tensor_valid(flat_param, kind)
        assert_identical(flat_grad[mask == 1], torch.cat([param.grad.flatten() for param in kind]))
        assert not flat_grad[mask == 0].any()
        # An EMA copy that is combined by hand has the same layout.
        assert_identical(combine_npu([param.detach().clone() for param in kind]), flat_param)

    of_model = optimizer.get_model_combined_grads()
    assert [m.shape for m in optimizer.get_model_combined_grad_masks()] == [g.shape for g in grads]
    assert of_model[-1].data_ptr() == grads[-1].data_ptr()
    if opt_level == "O2":
        assert_identical(of_model[0].float() / 128, grads[0])
        assert is_combined_tensor_valid(grads[0], [model[0].weight.grad])
        assert optimizer.get_model_combined_params()[0] is None
    optimizer.step()
    optimizer.zero_grad()
    assert not any(flat.any() for flat in grads)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_writes_to_the_buffers_count(opt_level, name):
    twins = Twins(name, opt_level=opt_level, combine_grad=True)
    for step in range(3):
        twins.model.zero_grad()
        twins.plain.zero_grad()
        twins.backward(step, idle=[0] if step == 1 else [])
        flat = twins.optimizer.get_optimizer_combined_grads()[0]
        present = [param.grad for param in twins.plain.parameters() if param.grad is not None]
        torch.testing.assert_close(flat.sum(), sum(grad.sum() for grad in present))
        flat.mul_(0.5)
        torch._foreach_mul_(present, 0.5)
        twins.step()
        twins.optimizer.get_optimizer_combined_params()[0].data.mul_(0.9)
        torch._foreach_mul_([param.data for param in twins.plain.parameters()], 0.9)
    twins.check()


def test_the_getters_say_why_nothing_is_combined():
    for combine_grad, reason in [(False, "without combine_grad"), (True, "before the first")]:
        with pytest.warns(UserWarning, match=reason):
            assert Twins(combine_grad=combine_grad).optimizer.get_model_combined_grads() == []


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_clipping_the_model_clips_what_the_optimizer_reads(opt_level, name):
    _, optimizer = after_backward(opt_level, name)
    optimizer.clip_model_grad_norm_fused(0.1)
    norm = torch.cat(optimizer.get_optimizer_combined_grads()).norm()
    torch.testing.assert_close(norm, torch.tensor(0.1))


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_buffers_that_a_script_keeps_hold_the_true_gradients_of_later_steps(opt_level):
    twins = Twins(opt_level=opt_level, combine_grad=True)
    twins.backward(0)
    flat = twins.optimizer.get_optimizer_combined_grads()[0]
    twins.iterate(1)
    assert flat.sum() == sum(param.grad.sum() for param in twins.plain.parameters())


@pytest.mark.parametrize("kind", ["grad", "param"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_check_combined_tensors_reports_and_repairs(opt_level, kind):
    twins = Twins(opt_level=opt_level, combine_grad=True, check_combined_tensors=True)
    twins.iterate(0)
    twins.optimizer.get_optimizer_combined_params()
    twins.zero_grad()
    twins.backward(1)
    param = next(amp.master_params(twins.optimizer))
    stray = param.grad if kind == "grad" else param
    stray.data = stray.detach().clone()
    twins.clip(1.0)
    with pytest.warns(UserWarning, match=f"Combined {kind} has been destroyed"):
        twins.step()
    assert is_combined_tensor_valid(twins.optimizer.get_optimizer_combined_params()[0], [param])
    twins.iterate(2)
    twins.check()


def test_a_copy_of_the_model_does_not_share_the_buffers():
    model, optimizer = after_backward("O1")
    optimizer.get_model_combined_params()
    twin = copy.deepcopy(model)
    before = snapshot(twin)
    optimizer.step()
    assert_identical(snapshot(twin), before)

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp
from tests.training import (
    OPTIMIZERS,
    Dot,
    Twins,
    assert_identical,
    backward,
    build,
    build_oracle,
    initialize,
    snapshot,
)

INF, NAN = float("inf"), float("nan")

levels = pytest.mark.parametrize("opt_level", ["O1", "O2"])
setups = pytest.mark.parametrize(
    ("name", "defer"), [*((name, False) for name in OPTIMIZERS), ("FusedAdam", True)]
)


def overflow(twins, bad=INF, **kwargs):
    backward(twins.model(0) * bad, twins.optimizer, **kwargs)


@levels
@setups
@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_training_matches_fp32(opt_level, name, defer, half_dtype, combine_grad, each_backend):
    options = {"combine_grad": combine_grad, "defer_unscale": defer, "half_dtype": half_dtype}
    twins = Twins(name, opt_level=opt_level, scale_window=2, **options)
    for step, norm_type in enumerate([2, 2, 1, INF, 3]):
        twins.zero_grad()
        twins.backward(step, idle=[1] if step % 2 else [])
        twins.clip(0.5 if step else 1000, norm_type)
        twins.step()
    twins.check()
    assert amp.get_loss_scale() == 512


@levels
def test_gradients_are_unscaled_on_leaving_the_block(opt_level, combine_grad):
    twins = Twins(opt_level=opt_level, combine_grad=combine_grad)
    with amp.scale_loss(twins.model(0), twins.optimizer) as scaled:
        torch.testing.assert_close(scaled, twins.model(0) * 128)
        scaled.backward()
    grads = [p.grad for p in twins.optimizer.param_groups[0]["params"]]
    assert_identical(grads, twins.model.coefficients(0))


@levels
@setups
@pytest.mark.parametrize("delay", [False, True])
def test_accumulation_is_exact_while_the_scale_moves(opt_level, name, defer, delay, combine_grad):
    options = {"combine_grad": combine_grad, "defer_unscale": defer, "dynamic_init_scale": 2}
    twins = Twins(name, opt_level=opt_level, scale_window=1, **options)
    for step in range(0, 9, 3):
        twins.zero_grad()
        twins.backward(step, idle=[0], delay_unscale=delay)
        twins.backward(step + 1, delay_unscale=delay)
        twins.backward(step + 2, idle=[1])
        twins.clip(3.0)
        twins.step()
    twins.check()
    assert amp.get_loss_scale() == (16 if delay else 1024)


@levels
@setups
def test_delayed_and_plain_blocks_mix_with_two_losses(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, num_losses=2, defer_unscale=defer)
    amp._amp_state.loss_scalers[1]._loss_scale = 8
    twins.backward(0, loss_id=1)
    twins.backward(1, loss_id=0, delay_unscale=True)
    twins.backward(2, loss_id=1)
    twins.step()
    twins.check()


@levels
def test_a_step_on_delayed_gradients_is_right(opt_level):
    twins = Twins(opt_level=opt_level)
    twins.backward(0, delay_unscale=True)
    twins.step()
    twins.check()


@levels
@setups
@pytest.mark.parametrize("loss_scale", ["dynamic", 128.0])
def test_an_overflow_changes_nothing(opt_level, name, defer, loss_scale, combine_grad):
    options = {"combine_grad": combine_grad, "defer_unscale": defer, "loss_scale": loss_scale}
    twins = Twins(name, opt_level=opt_level, **options)
    for bad in (INF, NAN):
        before = snapshot(twins.model, twins.optimizer)
        twins.zero_grad()
        overflow(twins, bad)
        twins.optimizer.clip_optimizer_grad_norm_fused(1.0)
        twins.optimizer.step()
        assert amp.last_step_skipped(twins.optimizer)
        after = snapshot(twins.model, twins.optimizer)
        assert_identical({key: after.pop(key) for key in before}, before)
        assert not any(created.any() for created in after.values())

        twins.iterate(1, 2)
        assert not amp.last_step_skipped(twins.optimizer)
        twins.check()
    assert amp.get_loss_scale() == (32 if loss_scale == "dynamic" else 128)


@levels
@setups
@pytest.mark.parametrize("option", [None, "delay_unscale", "delay_overflow_check"])
def test_one_overflow_among_micro_batches_skips_that_step_only(opt_level, name, defer, option):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    early = {option: True} if option else {}
    backward(twins.model(0), twins.optimizer, **early)
    overflow(twins, **early)
    backward(twins.model(2), twins.optimizer, **early)
    backward(twins.model(3), twins.optimizer)
    twins.optimizer.step()
    assert amp.last_step_skipped(twins.optimizer)
    assert amp.get_loss_scale() == 64
    twins.model.zero_grad()
    twins.backward(4)
    twins.step()
    twins.check()


@levels
def test_two_overflowing_micro_batches_halve_the_scale_twice(opt_level):
    twins = Twins(opt_level=opt_level)
    for factor in (INF, 1, NAN, 1, 1):
        overflow(twins, factor)
    assert amp.get_loss_scale() == 32


@pytest.mark.parametrize("another_block", [True, False])
def test_a_delayed_check_still_protects_its_own_optimizer(another_block):
    models = Dot(), Dot()
    first, second = (build("FusedAdam", model.parameters()) for model in models)
    initialize(list(models), [first, second])
    backward(models[0](0) * INF, first, delay_overflow_check=True)
    if another_block:
        backward(models[1](0), second)
    first.step()
    assert_identical(snapshot(models[0]), snapshot(Dot()))
    assert amp.get_loss_scale() == 64


@levels
@setups
def test_inside_the_block_the_gradients_can_be_seen_but_not_stepped_on(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    with amp.scale_loss(twins.model(0), twins.optimizer) as scaled:
        twins.optimizer.zero_grad()
        scaled.backward()
        list(amp.master_params(twins.optimizer))
        with pytest.raises(RuntimeError, match=r"inside an amp\.scale_loss block"):
            twins.optimizer.step()
    twins.plain(0).backward()
    twins.step()
    twins.check()


@levels
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_counts_once(opt_level, combine_grad):
    twins = Twins("FusedSGD")
    amp.reset()
    twins.optimizer = build("FusedSGD", [*twins.model.parameters(), twins.model.weights[0]])
    initialize(twins.model, twins.optimizer, opt_level=opt_level, combine_grad=combine_grad)
    for step in (0, 2):
        twins.zero_grad()
        twins.backward(step)
        twins.backward(step + 1)
        twins.clip(1.0)
        twins.step()
    twins.check()


def test_with_delay_overflow_check_the_caller_updates_the_scale():
    twins = Twins()
    overflow(twins, delay_overflow_check=True)
    assert amp.get_loss_scale() == 128
    assert amp._amp_state.loss_scalers[0].update_scale()
    assert amp.get_loss_scale() == 64


@pytest.mark.parametrize("opt_level", ["O0", "O3"])
def test_the_baselines_do_not_hide_a_nan(opt_level):
    twins = Twins(opt_level=opt_level)
    overflow(twins, NAN)
    twins.optimizer.step()
    assert twins.model.weights[0].isnan().all()


def test_the_scale_follows_its_options(each_backend):
    twins = Twins(
        dynamic_init_scale=10,
        scale_growth_factor=3,
        scale_backoff_factor=0.25,
        scale_window=2,
        min_loss_scale=4,
        max_loss_scale=50,
    )
    scales = []
    for factor in [1, 1, 1, 1, 1, INF, 1, INF, 1, 1]:
        twins.zero_grad()
        overflow(twins, factor)
        scales.append(amp.get_loss_scale())
    assert scales == [10, 30, 30, 50, 50, 12.5, 12.5, 4, 4, 12]


def test_the_overflow_line_keeps_its_wording(capsys):
    model = Dot()
    optimizer = build("FusedAdam", model.parameters())
    amp.initialize(model, optimizer, num_losses=2)
    capsys.readouterr()
    backward(model(0) * INF, optimizer, loss_id=1)
    optimizer.step()
    line = "Gradient overflow.  Skipping step, loss scaler 1 reducing loss scale to 32768.0\n"
    assert capsys.readouterr().out == line


@levels
@pytest.mark.parametrize("loss_scale", ["dynamic", 128])
def test_a_nan_loss_warns_once_and_training_recovers(opt_level, loss_scale, capsys):
    twins = Twins(opt_level=opt_level, loss_scale=loss_scale)
    amp._amp_state.verbosity = 1
    with pytest.warns(RuntimeWarning, match="loss scaling cannot cure") as caught:  # noqa: PT031
        for _ in range(1200):
            twins.zero_grad()
            overflow(twins, NAN)
            twins.optimizer.step()
    assert len(caught) == 1
    assert capsys.readouterr().out.count("Gradient overflow") <= 10
    assert amp.get_loss_scale() >= 1
    twins.iterate(1, 2)
    twins.check()


def test_a_finite_loss_may_take_the_scale_below_one():
    model = nn.Linear(1, 1, bias=False)
    optimizer = build("FusedSGD", model.parameters())
    initialize(model, optimizer, opt_level="O2", dynamic_init_scale=2)
    for _ in range(6):
        optimizer.zero_grad()
        backward(model(torch.ones(1)).sum() * 4e5, optimizer)
        optimizer.clip_optimizer_grad_norm_fused(1e-3)
        optimizer.step()
    assert amp.get_loss_scale() == 0.125
    assert not amp.last_step_skipped(optimizer)


@levels
@setups
@pytest.mark.parametrize("clear", ["model", "optimizer", None])
def test_an_exception_in_the_block_loses_nothing(opt_level, name, defer, clear, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad, defer_unscale=defer)
    twins.iterate(0)
    twins.zero_grad()
    twins.backward(1)

    def fail():
        with amp.scale_loss(twins.model(2) * INF, twins.optimizer) as scaled:
            if clear:
                scaled.backward()
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    assert torch.is_autocast_enabled("cpu") == (opt_level == "O1")
    if clear:
        getattr(twins, clear).zero_grad()
        twins.plain.zero_grad()
    twins.backward(3)
    twins.step()
    twins.check()
    assert amp.get_loss_scale() == 128


@levels
@pytest.mark.parametrize("container", [list, tuple])
def test_one_loss_serves_two_optimizers(opt_level, container, combine_grad):
    pairs = [Twins(name, opt_level=opt_level, combine_grad=combine_grad) for name in OPTIMIZERS]
    both = container(twins.optimizer for twins in pairs)
    for step in (0, 1):
        backward(sum(twins.model(step) for twins in pairs), both)
        for twins in pairs:
            twins.plain(step).backward()
    for twins in pairs:
        twins.step()
    backward(pairs[0].model(0) * INF + pairs[1].model(0), both)
    for twins in pairs:
        twins.optimizer.step()
        twins.check()
    assert [amp.get_loss_scale(optimizer) for optimizer in both] == [128, 128, 64]


@levels
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("clear_model", [True, False])
def test_a_parameter_of_two_optimizers_is_unscaled_once(
    opt_level, together, clear_model, combine_grad
):
    model, plain = Dot(), Dot()
    ours = [build("FusedSGD", model.weights[:2]), build("AdamW", model.weights[1:])]
    theirs = [build_oracle("FusedSGD", plain.weights[:2]), build_oracle("AdamW", plain.weights[1:])]
    initialize(model, ours, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(3):
        for clearer in [model, plain] if clear_model else ours + theirs:
            clearer.zero_grad()
        for index, idle in enumerate([[2, 3, 4], [0]]):
            backward(model(step + index, idle), ours if together else ours[index])
            plain(step + index, idle).backward()
        for optimizer in ours + theirs:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@levels
@pytest.mark.parametrize("owner", ["no one", "another optimizer"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_block_covers_every_parameter_that_its_loss_reaches(opt_level, owner, hidden):
    model, foreign = Dot(), torch.nn.Parameter(torch.ones(()))
    optimizer = build("AdamW", model.weights[1:])
    other = [] if owner == "no one" else [build("AdamW", model.weights[:1])]
    initialize(model, [optimizer, *other], opt_level=opt_level)
    for step in range(2):
        start = torch.zeros((), requires_grad=True)
        loss = checkpoint(lambda x, step=step: model(step) + x, start, use_reentrant=hidden)
        backward(loss + 3 * foreign, optimizer)
    assert_identical(model.weights[0].grad, model.coefficients(0)[0] + model.coefficients(1)[0])
    assert (foreign.grad, start.grad) == (6, 128)  # An input's gradient stays scaled.


def test_an_overflow_skips_an_optimizer_that_the_block_did_not_name():
    model, foreign = Dot(), torch.nn.Parameter(torch.ones(()))
    named, other = build("FusedAdam", model.weights[1:]), build("FusedAdam", model.weights[:1])
    initialize(model, [named, other], opt_level="O2")
    backward(model(0) + (model.weights[0].float().sum() + foreign) * INF, named)
    other.step()
    assert amp.last_step_skipped(other)
    assert (amp.get_loss_scale(), foreign.grad) == (64, 0)


@levels
def test_a_loss_may_have_any_shape(opt_level):
    twins = Twins(opt_level=opt_level)
    with amp.scale_loss(torch.stack([twins.model(0), twins.model(1)]), twins.optimizer) as scaled:
        scaled.backward(torch.ones(2))
    (twins.plain(0) + twins.plain(1)).backward()
    twins.step()
    twins.check()


def test_bad_arguments_are_named():
    twins = Twins()
    with pytest.raises(ValueError, match=r"loss_id is 1.*num_losses=1"):
        twins.backward(0, loss_id=1)
    with pytest.raises(TypeError, match="must be a tensor"):
        backward(1.0, twins.optimizer)
    with pytest.raises(TypeError, match="Optimizer"):
        backward(twins.model(0), twins.model)
    with pytest.raises(ValueError, match="max_norm"):
        twins.optimizer.clip_optimizer_grad_norm_fused(-1)


@levels
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_sees_a_skipped_step_as_a_step(opt_level, name, scheduler_first):
    model = Dot()
    optimizer = build(name, model.parameters())
    lr = optimizer.param_groups[0]["lr"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if not scheduler_first:
            initialize(model, optimizer, opt_level=opt_level)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        initialize(model, optimizer, opt_level=opt_level)
        for factor in (INF, 1):
            optimizer.zero_grad()
            backward(model(0) * factor, optimizer)
            optimizer.step()
            scheduler.step()
    assert optimizer.param_groups[0]["lr"] == lr / 4


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_a_second_step_on_overflowed_gradients_is_skipped_unless_they_were_mended(name):
    twins = Twins(name)
    backward(twins.model(0) * torch.inf, twins.optimizer)
    for _ in range(3):
        twins.optimizer.step()
        assert amp.last_step_skipped(twins.optimizer)
    for model in (twins.model, twins.plain):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
    twins.step()
    twins.check()


@pytest.mark.parametrize("blocks", [1, 2])
def test_gradients_that_share_memory_are_unscaled_once(blocks):
    model = torch.nn.ParameterList([torch.ones(4), torch.ones(2, 2)])
    _, optimizer = initialize(model, build("FusedSGD", model.parameters()))
    for _ in range(blocks):
        total = model[0].view(1, 4) + model[1].view(1, 4)
        with amp.scale_loss((total * 3).sum(), optimizer) as scaled:
            scaled.backward()
            shared = model[0].grad.data_ptr() == model[1].grad.data_ptr()
    assert shared == (blocks == 1)
    assert [weight.grad.unique().item() for weight in model] == [3 * blocks] * 2

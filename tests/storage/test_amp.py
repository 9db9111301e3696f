"""Narrow state under amp, where the optimizer keeps the masters in place of amp."""

import copy
import itertools
import math

import pytest
import torch

from apex_adapt import amp
from apex_adapt.optimizers import FusedAdamW, FusedMuon, Storage, WeightEMA
from tests.optimizers.exact_muon import OPTIONS, ExactMuon
from tests.storage.narrow import HALVES, check_under_amp, name_of, through_a_file
from tests.training import ADAM, Dot, assert_identical, backward, initialize, snapshot

SHAPES = [(40, 300), (70,), ()]
each_half = pytest.mark.parametrize("dtype", HALVES, ids=str)


def start(storage="8bit", dtype=torch.bfloat16, **options):
    model = Dot(SHAPES)
    optimizer = FusedAdamW(model.parameters(), **ADAM, storage=storage)
    return initialize(model, optimizer, opt_level="O2", half_dtype=dtype, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model(step), optimizer)
        optimizer.clip_optimizer_grad_norm_fused(3.0)
        optimizer.step()


@each_half
@pytest.mark.parametrize("storage", [Storage(32, 32), "16bit", "8bit"], ids=name_of)
def test_o2_follows_fp32_through_accumulation_a_clip_and_an_overflow(each_backend, storage, dtype):
    check_under_amp(storage, dtype)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_each_level_and_layout_of_gradients_takes_it(level, combine_grad):
    check_under_amp("8bit", torch.bfloat16, opt_level=level, combine_grad=combine_grad)


@each_half
def test_the_low_bits_come_from_before_the_cast_and_return_at_reset(dtype):
    (model, optimizer), exact = start("16bit", dtype), Dot(SHAPES).state_dict()
    assert {x.dtype for x in model.state_dict().values()} == {dtype}
    torch.testing.assert_close(optimizer.fp32_model_state_dict(model), exact, rtol=0, atol=1e-9)
    amp.reset()
    torch.testing.assert_close(model.state_dict(), exact, rtol=0, atol=1e-9)


@each_half
def test_nothing_the_size_of_a_weight_is_held_in_fp32(dtype):
    model, optimizer = start("8bit", dtype)
    train(model, optimizer, range(2))
    weight = model.weights[0]
    assert optimizer.param_groups[0]["params"][0] is weight is amp.master_of(weight)
    held = [weight, *optimizer.state[weight].values()]
    assert sum(x.nbytes for x in held) / weight.numel() <= 5.2


def test_master_params_shows_unscaled_gradients():
    (model, optimizer), plain = start(dtype=torch.float16), Dot(SHAPES)
    backward(model(0), optimizer)
    plain(0).backward()
    shown = [x.grad.float() for x in amp.master_params(optimizer)]
    assert_identical(shown, [x.grad for x in plain.parameters()])


def test_an_fp32_checkpoint_gives_its_low_bits_to_the_optimizer():
    model, optimizer = start("16bit")
    saved = {name: torch.randn_like(x) for name, x in Dot(SHAPES).state_dict().items()}
    model.load_state_dict(saved)
    assert_identical(optimizer.fp32_model_state_dict(model), saved)


@each_half
@pytest.mark.parametrize(
    "order", itertools.permutations(["model", "optimizer", "amp"]), ids="-".join
)
def test_a_resume_is_exact_in_any_order(order, dtype):
    model, optimizer = start(dtype=dtype)
    train(model, optimizer, range(3))
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    train(model, optimizer, range(3, 6))
    expected = snapshot(model, optimizer)
    amp.reset()

    model = Dot(SHAPES)
    optimizer = FusedAdamW(model.parameters(), storage="8bit")
    actions = {
        "model": lambda: model.load_state_dict(saved[0]),
        "optimizer": lambda: optimizer.load_state_dict(saved[1]),
        "amp": lambda: initialize(model, optimizer, opt_level="O2", half_dtype=dtype),
    }
    amp.load_state_dict(saved[2])
    for name in order:
        actions[name]()
    train(model, optimizer, range(3, 6))
    assert_identical(snapshot(model, optimizer), expected)


def test_a_group_that_is_added_later_keeps_its_low_bits():
    model, exact = Dot(SHAPES), Dot(SHAPES).state_dict()
    optimizer = FusedAdamW(model.weights[1:], storage="16bit")
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    optimizer.add_param_group({"params": [model.weights[0]]})
    assert_identical(optimizer.fp32_model_state_dict(model), exact)


@pytest.mark.parametrize(("storage", "allowed"), [("16bit", 0.02), ("8bit", 0.1)])
def test_muon_takes_it(each_backend, storage, allowed):
    model, plain = Dot([(40, 300)] * 2), Dot([(40, 300)] * 2)
    before = torch.cat(list(plain.parameters())).detach()
    optimizer = FusedMuon(model.parameters(), **OPTIONS, ns_dtype=torch.float32, storage=storage)
    oracle = ExactMuon(plain.parameters())
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    for step in range(3):
        for each in (optimizer, oracle):
            each.zero_grad()
        backward(model(step), optimizer)
        plain(step).backward()
        for each in (optimizer, oracle):
            each.step()
    actual = torch.cat([optimizer.fp32_weight(x) for x in model.parameters()])
    expected = torch.cat(list(plain.parameters()))
    assert (actual - expected).norm() < allowed * (expected - before).norm()


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_the_weight_average_reads_the_low_bits_and_restores_them(storage):
    model, optimizer = start(storage)
    ema, expected = WeightEMA(model, 0.75), optimizer.fp32_model_state_dict(model)
    for step in range(4):
        optimizer.zero_grad()
        backward(model(step) * (math.inf if step == 2 else 1), optimizer)
        optimizer.step()
        ema.update()
        for name, master in optimizer.fp32_model_state_dict(model).items():
            expected[name].lerp_(master, 0 if step == 2 else 0.25)
    torch.testing.assert_close(ema.state_dict()["averages"], dict(expected), rtol=1e-6, atol=1e-6)

    before = copy.deepcopy(snapshot(model, optimizer))
    with ema.applied():
        exported = optimizer.fp32_model_state_dict(model)
    torch.testing.assert_close(exported, expected, rtol=2e-5, atol=1e-6)
    assert_identical(snapshot(model, optimizer), before)


@each_half
@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_a_reset_and_another_initialize_change_no_bit(storage, dtype):
    model, optimizer = start(storage, dtype)
    train(model, optimizer, range(2))
    before = snapshot(model, optimizer)
    amp.reset()
    initialize(model, optimizer, opt_level="O2", half_dtype=dtype)
    assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize("case", ["a bf16 model", "the model first", "a second optimizer"])
def test_the_optimizer_keeps_the_low_bits_however_it_came_to_the_weights(case):
    model = Dot(SHAPES).bfloat16() if case == "a bf16 model" else Dot(SHAPES)
    options = {"opt_level": "O2", "half_dtype": torch.bfloat16}
    first = FusedAdamW(model.parameters(), storage="16bit")
    if case != "a bf16 model":
        initialize(model, first if case == "a second optimizer" else None, **options)
    optimizer = FusedAdamW(model.parameters(), storage="16bit")
    initialize(model, optimizer, **options)
    if case == "a second optimizer":
        assert_identical(optimizer.fp32_model_state_dict(model), Dot(SHAPES).state_dict())
    saved = {name: torch.randn(x.shape) for name, x in model.state_dict().items()}
    model.load_state_dict(saved)
    assert_identical(optimizer.fp32_model_state_dict(model), saved)
    assert {x.dtype for x in model.state_dict().values()} == {torch.bfloat16}


def test_after_a_reset_no_old_low_bits_are_left():
    model, optimizer = start("16bit")
    ema = WeightEMA(model, 0.0)
    train(model, optimizer, range(2))
    ema.update()
    amp.reset()
    with ema.applied():
        assert_identical(dict(model.state_dict()), ema.state_dict()["averages"])
    model.load_state_dict(Dot(SHAPES).state_dict())
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    assert_identical(optimizer.fp32_model_state_dict(model), Dot(SHAPES).state_dict())


def test_a_frozen_weights_low_bits_are_in_the_models_state_until_it_is_unfrozen():
    model, exact = Dot(SHAPES), Dot(SHAPES).weights[0].detach()
    weight = model.weights[0].requires_grad_(False)
    optimizer = FusedAdamW(model.parameters(), lr=0.0, storage="16bit")
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    train(model, optimizer, range(1))
    assert_identical(model.state_dict()["weights.0"], exact)
    weight.requires_grad_(True)
    train(model, optimizer, range(1))
    assert amp.master_of(weight) is weight
    assert_identical(optimizer.fp32_weight(weight), exact)

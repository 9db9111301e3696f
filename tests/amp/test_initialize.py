import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import apex_adapt
from apex_adapt import amp
from tests.training import (
    Twins,
    assert_identical,
    backward,
    batch,
    build,
    initialize,
    mlp,
    mlp_loss,
    snapshot,
    train,
)

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("options", "linear", "norm", "output", "updated", "scale"),
    [
        ({"opt_level": "O0"}, F32, F32, F32, F32, 1),
        ({"opt_level": "O1"}, F32, F32, F16, F32, 2**16),
        ({"opt_level": "O2"}, F16, F32, F32, F32, 2**16),
        ({"opt_level": "O3"}, F16, F16, F32, F16, 1),
        ({"opt_level": "O1", "half_dtype": BF16}, F32, F32, BF16, F32, 2**16),
        ({"opt_level": "O2", "half_dtype": "bf16"}, BF16, F32, F32, F32, 2**16),
        ({"opt_level": "O2", "cast_model_type": BF16}, BF16, F32, F32, F32, 2**16),
        ({"opt_level": "O2", "cast_model_type": False}, F32, F32, F32, F32, 2**16),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "False"}, F16, F16, F32, F32, 2**16),
        ({"opt_level": "O2", "master_weights": False}, F16, F32, F32, F16, 2**16),
        ({"opt_level": "O2", "cast_model_outputs": F16}, F16, F32, F16, F32, 2**16),
        ({"opt_level": "O1", "cast_model_outputs": F32}, F32, F32, F32, F32, 2**16),
        ({"opt_level": "O1", "patch_torch_functions": False}, F32, F32, F32, F32, 2**16),
        ({"opt_level": "O1", "loss_scale": "19"}, F32, F32, F16, F32, 19),
        ({"opt_level": "O3", "keep_batchnorm_fp32": True}, F16, F32, F32, F16, 1),
        ({"opt_level": "O3", "master_weights": True}, F16, F16, F32, F32, 1),
        ({"opt_level": "O0", "loss_scale": "dynamic"}, F32, F32, F32, F32, 2**16),
    ],
)
def test_levels_and_overrides(options, linear, norm, output, updated, scale):
    model = mlp()
    optimizer = build("FusedSGD", model.parameters())
    amp.initialize(model, optimizer, verbosity=0, **options)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (linear, norm)
    assert model(batch(0)[0]).dtype == output
    assert next(amp.master_params(optimizer)).dtype == updated
    assert amp.get_loss_scale() == scale

    losses = train(model, optimizer, [0] * 20, lambda m, s: (m(batch(s)[0]).float() ** 2).mean())
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("enabled", [True, False])
def test_the_result_has_the_shape_of_the_arguments(enabled):
    model, other = mlp(), mlp()
    optimizer = build("AdamW", model.parameters())
    assert initialize(model, enabled=enabled) is model
    assert initialize([model, other], enabled=enabled) == [model, other]
    assert initialize(model, [], enabled=enabled) == (model, [])
    assert initialize(model, optimizer, enabled=enabled) == (model, optimizer)
    assert initialize([model], [optimizer], enabled=enabled) == ([model], [optimizer])


def test_disabled_amp_changes_nothing():
    model = mlp()
    optimizer = build("AdamW", model.parameters())
    initialize(model, optimizer, enabled=False, opt_level="O2")
    loss = mlp_loss(model, 0)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    assert model[0].weight.dtype == F32
    assert not hasattr(optimizer, "_amp_stash")
    assert (amp.state_dict(), amp.get_loss_scale()) == ({}, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "02"}, RuntimeError, "Unexpected optimization level 02.*letter O"),
        ({"opt_level": "O1", "master_weights": False}, RuntimeError, "does not apply at O1"),
        ({"opt_level": "O1", "cast_model_type": F16}, RuntimeError, "does not apply at O1"),
        ({"opt_level": "O1", "keep_batchnorm_fp32": True}, RuntimeError, "does not apply at O1"),
        ({"patch_torch_functions": True}, RuntimeError, "only at O1"),
        ({"user_cast_preferred": True}, RuntimeError, "only at O1"),
        ({"keep_batchnorm_fp32": "yes"}, ValueError, "True or False"),
        ({"loss_scale": "dinamic"}, ValueError, "'dynamic' or a number"),
        ({"loss_scale": 0}, ValueError, "loss_scale"),
        ({"loss_scale": float("nan")}, ValueError, "loss_scale"),
        ({"dynamic_init_scale": -1}, ValueError, "dynamic_init_scale"),
        ({"scale_growth_factor": 0.5}, ValueError, "scale_growth_factor"),
        ({"scale_backoff_factor": 2}, ValueError, "scale_backoff_factor"),
        ({"scale_window": 1.5}, ValueError, "scale_window"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, ValueError, "above max_loss_scale"),
        ({"num_losses": 0}, ValueError, "num_losses"),
        ({"verbosity": "loud"}, ValueError, "verbosity"),
        ({"half_dtype": F32}, ValueError, "half_dtype"),
        ({"half_dtype": F16, "cast_model_type": BF16}, ValueError, "contradicts"),
        ({"cast_model_type": torch.int8}, ValueError, "floating dtype"),
        ({"combine_ddp": True}, RuntimeError, "needs a process group"),
        ({"combine_ddp": True, "combine_grad": False}, RuntimeError, "Leave one of them out"),
        ({"ddp_replica_count": 0}, ValueError, "ddp_replica_count"),
        ({"profile": "cpuu"}, ValueError, "Did you mean 'cpu'"),
        ({"optimizers": "adam"}, TypeError, "Optimizer"),
        ({"models": [mlp(), 3]}, TypeError, "Module"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_changes(options, error, message):
    model = mlp()
    optimizer = build("AdamW", model.parameters())
    before, attributes = snapshot(model), set(vars(optimizer))
    given = {"models": model, "optimizers": optimizer, "opt_level": "O2", "profile": "reference"}
    with pytest.raises(error, match=message):
        amp.initialize(**{**given, **options})
    assert_identical(dict(model.named_parameters()), before)
    assert set(vars(optimizer)) == attributes
    assert not hasattr(amp._amp_state, "opt_properties")
    assert "reference (" not in apex_adapt.explain()


def test_a_lazy_module_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"1\.weight has no values yet"):
        initialize(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)), opt_level="O2")


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_a_lazy_module_trains_at_o1(name, combine_grad):
    def make():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3))
        return model, build(name, model.parameters())

    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model, optimizer = initialize(*make(), enabled=enabled, combine_grad=combine_grad)
        results.append(train(model, optimizer, [0] * 6))
    assert results[1] == pytest.approx(results[0], rel=0.01)
    assert results[1][-1] < 0.9 * results[1][0]


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_weights_that_come_in_16_bits_get_masters_at_o1(name):
    model, x = nn.Linear(6, 3).bfloat16(), batch(0)[0]
    optimizer = build(name, model.parameters())
    optimizer.param_groups[0].update(lr=1e-5, eps=1e-8, weight_decay=0)
    initialize(model, optimizer, opt_level="O1")
    expected = model.bias.detach().float() - 5e-5
    train(model, optimizer, range(5), lambda model, _: model(x).sum())
    state = copy.deepcopy(model.state_dict())
    torch.testing.assert_close(state["bias"], expected, rtol=0, atol=1e-6)

    twin, before = copy.deepcopy(model), model(x)
    model.state_dict()["bias"].fill_(100)
    assert model(x).min() > 90
    model.load_state_dict(state)
    assert_identical((model.state_dict(), twin.state_dict(), twin(x)), (state, state, before))


def test_arguments_after_verbosity_are_keywords():
    with pytest.raises(TypeError):
        amp.initialize(mlp(), None, True, "O1", None, None, None, None, None, None, 1, 0, 1.0)


def test_the_summary_follows_verbosity(capsys):
    amp.initialize(mlp(), opt_level="O2", combine_grad=True)
    assert "Selected optimization level O2: float16" in capsys.readouterr().out
    amp.initialize(mlp(), verbosity=0)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_the_same_pair_may_be_initialized_again(name, opt_level):
    twins = Twins(name, opt_level=opt_level, scale_window=1)
    twins.iterate(0)
    initialize(twins.model, [twins.optimizer] * 2, opt_level=opt_level, scale_window=1)
    assert amp.get_loss_scale() == 256
    twins.iterate(1, 2)
    twins.check()
    with pytest.raises(RuntimeError, match=r"initialized with .*amp\.reset"):
        initialize(twins.model, twins.optimizer, opt_level="O3")


def test_a_second_optimizer_for_a_cast_model_finds_its_masters():
    twins = Twins("FusedSGD", opt_level="O2")
    twins.iterate(0)
    twins.zero_grad()
    twins.optimizer = build("FusedSGD", twins.model.parameters())
    twins.oracle.state.clear()
    initialize(twins.model, twins.optimizer, opt_level="O2")
    twins.iterate(1, 2)
    twins.check()


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_later_call_leaves_earlier_optimizers_their_own_scale(opt_level):
    first = Twins(opt_level=opt_level)
    backward(first.model(0) * float("inf"), first.optimizer)
    first.optimizer.step()
    initialize(mlp(), opt_level="O2")  # a frozen teacher
    second = Twins(opt_level=opt_level)
    assert [amp.get_loss_scale(t.optimizer) for t in (first, second)] == [64, 128]
    for twins in (first, second):
        twins.iterate(1, 2)
        twins.check()


def test_an_fp32_baseline_stays_fp32_beside_an_o1_model():
    mixed, baseline, x = mlp(), mlp(), batch(0)[0]
    expected = baseline(x)
    initialize(mixed, opt_level="O1")
    initialize(baseline, opt_level="O0")
    assert_identical(baseline(x), expected)
    assert mixed(x).dtype == F16

    del mixed
    initialize(mlp(), opt_level="O0")
    assert (x.requires_grad_() @ x.T).dtype == F32


def test_an_optimizer_that_initialize_never_saw_joins_the_newest_call():
    model = mlp()
    initialize(model, [], opt_level="O2")
    optimizer = build("AdamW", model.parameters())
    losses = train(model, optimizer, [0] * 30)
    assert losses[-1] < losses[0] / 2
    assert {p.dtype for p in amp.master_params(optimizer)} == {F32}


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_reset_returns_to_plain_torch(name, opt_level, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad)
    twins.iterate(0, 1)
    amp.reset()

    assert not torch.is_autocast_enabled("cpu")
    assert not {"step", "zero_grad", "_amp_stash"} & set(vars(twins.optimizer))
    assert "forward" not in vars(twins.model)
    assert not any(m._forward_pre_hooks or m._state_dict_hooks for m in twins.model.modules())
    twins.zero_grad()
    for model in (twins.model, twins.plain):
        model(2).backward()
    twins.step()
    torch.testing.assert_close(list(twins.model.parameters()), list(twins.plain.parameters()))
    with pytest.raises(RuntimeError, match="not initialized"):
        backward(twins.model(0), twins.optimizer)


def test_reset_finds_shared_and_renamed_weights():
    shared = nn.Linear(6, 6)
    models = [nn.Sequential(shared), nn.Sequential(shared, nn.Linear(6, 2))]
    initialize(models, opt_level="O2")
    prune.identity(models[1][1], "weight")
    amp.reset()
    assert {value.dtype for value in models[1].state_dict().values()} == {F32}


def test_a_layer_whose_weight_fp16_cannot_hold_stays_in_fp32():
    model, x = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 3)), batch(0)[0]
    model[0].bias.data[0] = 1e5
    expected = model(x)
    initialize(model, opt_level="O2")
    assert [layer.weight.dtype for layer in model] == [F32, F16, F16]
    torch.testing.assert_close(model(x), expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("opt_level", ["O1", "O2", "O3"])
def test_a_bf16_model_stays_bf16_where_the_device_has_it(opt_level, write_profile):
    def dtype(**options):
        model = initialize(mlp().bfloat16(), opt_level=opt_level, **options)
        result = model[0](batch(0)[0]).dtype
        amp.reset()
        return result

    without = write_profile("extends: cpu\nsupports_bfloat16: false")
    assert [dtype(), dtype(half_dtype=F16), dtype(profile=without)] == [BF16, F16, F16]


def test_reset_restores_the_profile_and_torchs_own_autocast():
    apex_adapt.use_profile("cpu")
    initialize(mlp(), profile="reference")
    assert "profile      reference" in apex_adapt.explain()
    amp.reset()
    assert "profile      cpu" in apex_adapt.explain()
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=BF16).softmax(0).dtype == BF16


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_amp_keeps_nothing_alive(name):
    build(name, mlp().parameters())  # torch's first optimizer stays in the frames of an import
    twins = Twins(name, opt_level="O2", combine_grad=True)
    twins.iterate(0)
    master = next(amp.master_params(twins.optimizer))
    optimizer, *rest = map(weakref.ref, (twins.optimizer, twins.model, master))
    gc.disable()
    try:
        del twins, master
        assert optimizer() is None
    finally:
        gc.enable()
    gc.collect()
    assert [ref() for ref in rest] == [None, None]


def test_hard_override_leaves_a_contradiction_out():
    amp._amp_state.hard_override = True
    with pytest.warns(UserWarning, match="cast_model_type=torch.float16 does not apply.*left it"):
        model = initialize(mlp(), opt_level="O1", cast_model_type=torch.float16)
    assert model[0].weight.dtype is torch.float32

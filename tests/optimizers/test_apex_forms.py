"""What apex's users rely on beyond the maths: signatures, checkpoints and master weights."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn

from apex_adapt import optimizers as fused
from tests.optimizers.pairs import KINDS, Kind, Pair
from tests.training import ADAM, Dot, assert_identical, backward, initialize

_LAMB = "bias_correction=True betas=(0.9,0.999) eps=1e-06 weight_decay=0.01 amsgrad=False "
_ADAM = "lr=0.001 betas=(0.9,0.999) eps=1e-08 "
_ASCEND_LAMB = "lr=0.001 betas=(0.9,0.999) eps=1e-06 weight_decay=0.0 adam=False"
_SGD = "lr=None momentum=0.0 dampening=0.0 weight_decay=0.0 nesterov=False"
_NVIDIA = "lr=0.001 bias_correction=True betas=(0.9,0.999) eps=1e-08 "

SIGNATURES = {
    "FusedAdam": _NVIDIA + "adam_w_mode=True weight_decay=0.0 amsgrad=False set_grad_none=True "
    "capturable=False master_weights=False",
    "FusedSGD": _SGD + " wd_after_momentum=False materialize_master_grads=True set_grad_none=True",
    "FusedLAMB": f"lr=0.001 {_LAMB}adam_w_mode=True grad_averaging=True set_grad_none=True "
    "max_grad_norm=1.0 use_nvlamb=False",
    "FusedMixedPrecisionLamb": f"lr=0.001 step=0 {_LAMB}adam_w_mode=True grad_averaging=True "
    "max_grad_norm=1.0 use_nvlamb=False reduced_precision_dtype=None",
    "FusedNovoGrad": _NVIDIA + "weight_decay=0.0 amsgrad=False reg_inside_moment=False "
    "grad_averaging=True norm_type=2 init_zero=False set_grad_none=True",
    "FusedAdagrad": "lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False",
    "NpuFusedSGD": _SGD,
    "NpuFusedAdam": _ADAM + "weight_decay=0.0 amsgrad=False",
    "NpuFusedAdamW": _ADAM + "weight_decay=0.01 amsgrad=False",
    "NpuFusedAdamP": _ADAM + "weight_decay=0.0 delta=0.1 wd_ratio=0.1 nesterov=False",
    "NpuFusedBertAdam": "lr=None warmup=-1 t_total=-1 schedule=warmup_linear b1=0.9 b2=0.99 "
    "e=1e-06 weight_decay=0.01 max_grad_norm=-1",
    "NpuFusedAdadelta": "lr=1.0 rho=0.9 eps=1e-06 weight_decay=0.0",
    "NpuFusedLamb": _ASCEND_LAMB + " use_global_grad_norm=False",
    "Lamb": _ASCEND_LAMB,
    "NpuFusedRMSprop": "lr=0.01 alpha=0.99 eps=1e-08 weight_decay=0.0 momentum=0.0 centered=False",
    "NpuFusedRMSpropTF": "lr=0.01 alpha=0.9 eps=1e-10 weight_decay=0.0 momentum=0.0 "
    "centered=False decoupled_decay=False lr_in_momentum=True",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_have_apexs_order_and_defaults(name):
    kind = getattr(fused, name)
    _, *options = inspect.signature(kind).parameters.values()
    options = [option for option in options if option.kind is not option.KEYWORD_ONLY]
    found = [f"{option.name}={option.default}".replace(" ", "") for option in options]
    assert found == SIGNATURES[name].split()
    assert getattr(kind, "is_npu_fused_optimizer", False) == name.startswith("Npu")


def carry_on_from(pair, kind, saved):
    pair.ours = KINDS[kind].ours([{"params": g["params"]} for g in pair.ours.param_groups])
    pair.ours.load_state_dict(saved)
    pair.step(2)


@pytest.mark.parametrize("kind", ["adamw", "sgd", "adagrad", "lamb", "nvlamb", "novograd"])
def test_nvidias_checkpoints_load(kind):
    """It counts steps in the group, and keeps NovoGrad's norms there too."""
    pair = Pair(kind)
    pair.step(3)
    saved = pair.ours.state_dict()
    for group in saved["param_groups"]:
        entries = [saved["state"][key] for key in group["params"]]
        for entry in entries:
            del entry["step"]
        for key in ("step_as_saved", "lr_decay"):
            group.pop(key, None)
        if kind == "novograd":
            norms = torch.stack([entry.pop("grad_norm") for entry in entries])
            group["exp_avg_sq"] = [torch.empty(0), norms]
        if kind == "nvlamb":
            group.update(lr=torch.tensor(group["lr"]), step=torch.tensor([3], dtype=torch.int32))
    carry_on_from(pair, kind, saved)
    pair.check()


def test_nvidias_novograd_norms_find_their_parameters_by_dtype():
    dtypes = torch.float32, torch.float16, torch.float32, torch.float16
    params = [nn.Parameter(torch.ones(2, dtype=dtype)) for dtype in dtypes]
    optimizer = fused.FusedNovoGrad(params)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)  # from before the first step
    saved["state"] = {key: {"exp_avg": params[key].detach()} for key in (0, 1, 2)}
    saved["param_groups"][0].update(
        step=4, exp_avg_sq=[torch.tensor([5.0]), torch.tensor([6.0, 7])]
    )
    optimizer.load_state_dict(saved)
    assert [optimizer.state[param]["grad_norm"] for param in params[:3]] == [6, 5, 7]
    del saved["state"][2]
    with pytest.raises(ValueError, match=r"2 norms for 1 torch\.float32 parameters"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize(
    "kind",
    [
        "npu_adam",
        "npu_adamw",
        "nesterov",
        "adadelta",
        "centered",
        "rmsprop_tf",
        "adamp",
        "npu_lamb",
        "lamb_as_adam",
    ],
)
def test_ascends_checkpoints_load(kind):
    """Its counts are ints, and its state tensors are views of one buffer."""
    pair = Pair(kind)
    pair.step(3)
    saved = pair.ours.state_dict()
    for entry in saved["state"].values():
        step = int(entry.pop("step"))
        for name, x in entry.items():
            entry[name] = torch.cat([torch.ones(3), x.flatten()])[3:].view(x.shape)
        entry.update({} if kind == "nesterov" else {"step": step})
        entry.update({"trust_ratio": 1} if kind == "lamb_as_adam" else {})
    carry_on_from(pair, kind, saved)
    pair.check()


def mastered(name, half):
    if name == "adamw":
        ours = partial(KINDS[name].ours, capturable=True, master_weights=True)
    else:
        ours = partial(KINDS[name].ours, reduced_precision_dtype=half)
    values = [torch.randn(70).to(half), torch.randn(5), torch.randn(9, 3).to(half)]
    return Pair(Kind(ours, KINDS[name].oracle), values), ours


def masters_of(optimizer):
    groups = getattr(optimizer, "param_groups_master", None)
    groups = groups or optimizer.param_groups_full_precision
    return [master for group in groups for master in group["params"]]


def check_masters(pair):
    for param, master, exact in zip(pair.params, masters_of(pair.ours), pair.exact):
        assert (master is None) == (param.dtype is torch.float32)
        master = param if master is None else master
        torch.testing.assert_close(master.double(), exact, rtol=5e-6, atol=5e-6)
        assert torch.equal(param, master.to(param.dtype))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["adamw", "nvlamb"])
def test_masters_keep_full_precision_through_edits_a_resume_and_a_late_group(name, half):
    pair, build = mastered(name, half)
    check_masters(pair)
    pair.step(3)
    for params in (pair.params, pair.exact):
        params[0].data[:9] = 0.5
    saved = copy.deepcopy(pair.ours.state_dict())
    pair.ours = build([{"params": group["params"]} for group in pair.ours.param_groups])
    pair.ours.load_state_dict(saved)
    pair.step(2)
    for optimizer, params in [(pair.ours, pair.params), (pair.theirs, pair.exact)]:
        params.append(nn.Parameter(torch.ones(4, dtype=params[0].dtype)))
        optimizer.add_param_group({"params": params[-1:], "lr": 0.02})
    pair.step(2)
    check_masters(pair)


def test_master_weights_add_nothing_to_amps():
    models = Dot(), Dot()
    for model, own_masters in zip(models, (True, False)):
        optimizer = fused.FusedAdam(model.parameters(), master_weights=own_masters, **ADAM)
        initialize(model, optimizer, opt_level="O2")
        backward(model(0), optimizer)
        optimizer.step()
        assert not any("master_param" in entry for entry in optimizer.state.values())
    assert_identical(*(model.state_dict() for model in models))


@pytest.mark.parametrize(
    "build",
    [
        partial(fused.FusedAdam, lr=0.5, capturable=True),
        partial(fused.FusedSGD, lr=torch.tensor(0.5)),
    ],
)
def test_a_rate_on_the_device_is_saved_as_a_number_and_loaded_as_a_tensor(build):
    optimizer = build([nn.Parameter(torch.ones(1))])
    saved = optimizer.state_dict()
    assert type(saved["param_groups"][0]["lr"]) is float
    saved["param_groups"][0]["lr"] /= 2
    optimizer.load_state_dict(saved)
    assert_identical(optimizer.param_groups[0]["lr"], torch.tensor(0.25))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("rmsprop", {"momentum": 0.5, "centered": True}), ("npu_adamw", {"amsgrad": True})],
)
def test_a_checkpoint_from_just_after_an_option_was_switched_on_loads(kind, options):
    pair = Pair(kind)
    pair.step(2)
    pair.ours.param_groups[0].update(options)
    pair.ours.load_state_dict(pair.ours.state_dict())
    pair.step()
    assert pair.ours.state[pair.params[1]]["step"] == 3


@pytest.mark.parametrize("reloads", [0, 2])
def test_mixed_precision_lamb_starts_at_its_step(reloads):
    pair = Pair(Kind(partial(fused.FusedMixedPrecisionLamb, step=7), KINDS["lamb"].oracle))
    for _ in range(reloads):
        pair.ours.load_state_dict(pair.ours.state_dict())
    pair.step()
    assert [pair.ours.param_groups[1]["step"], pair.ours.state[pair.params[1]]["step"]] == [8, 8]


def test_bert_adam_reports_the_norm_of_the_gradients():
    pair = Pair("bert_adam")
    pair.fill()
    expected = nn.utils.clip_grad_norm_(pair.exact, torch.inf).item()
    assert pair.ours.get_global_grad_norm().item() == pytest.approx(expected)
    assert pair.ours.global_grad_norm.item() == pytest.approx(expected)
    pair.step()
    pair.check()


def test_a_norm_that_overflows_is_reported_with_the_gradients_left_alone():
    pair = Pair("bert_adam")
    pair.fill()
    pair.params[1].grad[0] = 1e30
    before = [param.grad.clone() for param in pair.params]
    assert pair.ours.get_global_grad_norm() == torch.inf
    assert_identical([param.grad for param in pair.params], before)


def test_the_models_gradients_can_be_clipped_without_amp():
    pair = Pair("adadelta")
    pair.fill()
    pair.ours.clip_model_grad_norm_fused(2.0, 1)
    nn.utils.clip_grad_norm_(pair.exact, 2.0, 1)
    pair.ours.step()
    pair.theirs.step()
    pair.check()


def test_amsgrad_may_differ_between_groups_and_be_switched_on_later():
    pair = Pair("npu_adamw")
    pair.step(2)
    for optimizer in (pair.ours, pair.theirs):
        optimizer.param_groups[1]["amsgrad"] = True
    for exact in pair.exact[2:]:
        pair.theirs.state[exact]["max_exp_avg_sq"] = torch.zeros_like(exact)
    pair.step(4)
    pair.check()
    assert "max_exp_avg_sq" not in pair.ours.state[pair.params[1]]

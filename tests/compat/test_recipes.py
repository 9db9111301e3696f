"""What Ascend's model zoo, BERT's recipes, fairseq and DeepSpeed do with apex, restated.

Each is compared with plain torch in fp32. tests/parallel has the patterns that need several ranks.
"""

import copy
import math

import pytest
import torch
from torch import nn

from apex_adapt import amp
from tests.training import (
    ADAM,
    SGD,
    Dot,
    Twins,
    assert_identical,
    backward,
    initialize,
    mlp,
    snapshot,
)


@pytest.fixture(autouse=True)
def with_private_names(apex):
    return apex.amp


class ZooTwins(Twins):
    def __init__(self, apex, groups=lambda model: model.parameters(), **options):
        self.model, self.plain = Dot(), Dot()
        self.optimizer = apex.optimizers.NpuFusedSGD(groups(self.model), **SGD)
        self.oracle = torch.optim.SGD(groups(self.plain), **SGD)
        initialize(self.model, self.optimizer, **{"opt_level": "O2", "loss_scale": 128, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"opt_level": "O1", "loss_scale": 19, "combine_grad": True, "user_cast_preferred": True},
        {"opt_level": "O1", "loss_scale": "dynamic", "scale_window": 1},
        {"loss_scale": "128.0", "combine_grad": True, "check_combined_tensors": True},
        {"loss_scale": 19, "keep_batchnorm_fp32": "True", "master_weights": True},
        {"loss_scale": 1024, "combine_grad": True, "ddp_replica_count": 8},
    ],
)
def test_the_zoos_options_with_model_zero_grad(options, apex):
    twins = ZooTwins(apex, **options)
    for step in range(3):
        twins.model.zero_grad()
        twins.plain.zero_grad()
        twins.backward(step, delay_overflow_check=True)
        twins.backward(step + 5)
        twins.step()
    twins.check()


@pytest.mark.parametrize(
    "name",
    ["SGD", "Adam", "AdamW", "Lamb", "RMSprop", "BertAdam", "Adadelta", "AdamP", "RMSpropTF"],
)
def test_each_optimizer_is_an_attribute_of_apex_and_has_flat_buffers_unasked(name, apex):
    model = Dot()
    optimizer = getattr(apex.optimizers, f"NpuFused{name}")(model.parameters(), lr=0.1)
    initialize(model, optimizer, opt_level="O1", loss_scale=128)
    before = model(0).item()
    backward(model(0), optimizer)
    (flat,) = optimizer.get_optimizer_combined_grads()
    torch.testing.assert_close(flat.norm(), optimizer.clip_model_grad_norm_fused(math.inf))
    optimizer.step()
    assert model(0) < before


def test_weights_loaded_after_initialize_are_trained(apex):
    twins = ZooTwins(apex, combine_grad=True)
    twins.iterate(0)
    pretrained = {name: value + 0.1234567 for name, value in Dot().state_dict().items()}
    for model in (twins.model, twins.plain):
        model.load_state_dict(pretrained)
    twins.iterate(1)
    twins.check()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_clipping_the_models_parameters_works(level, apex):
    twins = ZooTwins(apex, opt_level=level, combine_grad=True)
    twins.backward(0)
    apex.contrib.clip_grad.clip_grad_norm_(twins.model.parameters(), 0.5)
    nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.5)
    twins.step()
    twins.check()


def test_a_gans_networks_are_initialized_apart_with_their_own_loss_ids(apex):
    critic = ZooTwins(apex, num_losses=2, combine_grad=True)
    generator = ZooTwins(apex, opt_level="O1", loss_scale=32)
    for step in range(2):
        critic.zero_grad()
        critic.backward(step, loss_id=0)
        critic.backward(step + 5, loss_id=1)
        critic.step()
        generator.iterate(step)
    critic.check()
    generator.check()


def test_a_model_without_an_optimizer_is_only_cast():
    assert initialize(mlp(), opt_level="O2", combine_grad=True)[0].weight.dtype is torch.float16


def test_an_ema_is_blended_through_flat_buffers(apex):
    def groups(model):
        return [{"params": model.weights[1:]}, {"params": model.weights[:1], "weight_decay": 0}]

    twins, ema, expected = ZooTwins(apex, groups, opt_level="O1", combine_grad=True), Dot(), Dot()
    in_order = [param for group in groups(ema) for param in group["params"]]
    flat_ema = apex.contrib.combine_tensors.combine_npu(in_order)
    for step in range(3):
        twins.iterate(step)
        flat_ema.lerp_(twins.optimizer.get_model_combined_params()[0], 0.25)
        for mean, param in zip(expected.parameters(), twins.plain.parameters()):
            mean.data.lerp_(param.data, 0.25)
    torch.testing.assert_close(ema.state_dict(), expected.state_dict())


@pytest.mark.parametrize("scale", [2**-7, 2**10])
def test_the_scale_and_its_window_are_assigned(scale, apex):
    twins = ZooTwins(apex, loss_scale="dynamic")
    scaler = apex.amp._amp_state.loss_scalers[0]
    scaler._loss_scale, scaler._scale_seq_len = scale, 2
    twins.iterate(0, 1)
    twins.check()
    assert (scaler.loss_scale(), scaler._has_overflow) == (2 * scale, False)


def test_bert_resumes_by_copying_into_the_masters(apex):
    first, second = ZooTwins(apex), ZooTwins(apex)
    first.iterate(0, 1)
    weights = {name: value.half() for name, value in first.model.state_dict().items()}
    state = copy.deepcopy(first.optimizer.state_dict())
    masters = [master.detach().clone() for master in amp.master_params(first.optimizer)]

    second.model.load_state_dict(weights)
    second.optimizer._lazy_init_maybe_master_weights()
    second.optimizer._amp_stash.lazy_init_called = True
    second.optimizer.load_state_dict(state)
    for param, saved in zip(amp.master_params(second.optimizer), masters):
        param.data.copy_(saved.data)
    first.iterate(2)
    second.iterate(2)
    assert_identical(
        snapshot(second.model, second.optimizer), snapshot(first.model, first.optimizer)
    )


def test_bert_reduces_after_accumulating_and_judges_the_overflow_itself(apex):
    import amp_C
    import apex_C

    twins = ZooTwins(apex, loss_scale="dynamic")
    (scaler,), flag = apex.amp._amp_state.loss_scalers, torch.zeros(1, dtype=torch.int32)
    verdicts = []
    for step, from_other_ranks in enumerate([0, math.inf, 0]):
        twins.backward(step, delay_overflow_check=True)
        twins.backward(step + 5, delay_overflow_check=True)
        grads = [param.grad for param in amp.master_params(twins.optimizer)]
        flat = torch.empty(sum(grad.numel() for grad in grads), dtype=torch.float16)
        parts = apex_C.unflatten(flat, grads)
        flag.zero_()
        amp_C.multi_tensor_scale(65536, flag, [grads, parts], scaler.loss_scale())
        flat += from_other_ranks
        amp_C.multi_tensor_scale(65536, flag, [parts, grads], 1 / scaler.loss_scale())
        scaler._overflow_buf = flag
        verdicts.append((scaler.update_scale(), scaler.loss_scale()))
        if verdicts[-1][0] == 0:
            twins.step()
        else:
            for param in twins.optimizer._amp_stash.all_fp32_from_fp16_params:
                param.grad = None
        for param in (*twins.model.parameters(), *twins.plain.parameters()):
            param.grad = None
    assert verdicts == [(False, 128), (True, 64), (False, 64)]
    twins.check()


def test_arcface_swaps_a_parameter_and_its_momentum_at_each_step(apex):
    def train(make, under_amp):
        model, centers, momenta = Dot(), torch.ones(6, 4), torch.zeros(6, 4)
        optimizer = make([{"params": model.parameters()}, {"params": [torch.empty(0)]}], 0.1, 0.9)
        if under_amp:
            initialize(model, optimizer, opt_level="O1", loss_scale=128, combine_grad=True)
        for step, rows in enumerate([[0, 1], [1, 2, 5], [0, 5]]):
            sampled, group = nn.Parameter(centers[rows]), optimizer.param_groups[-1]
            optimizer.state.pop(group["params"][0], None)
            group["params"][0] = sampled
            optimizer.state[sampled]["momentum_buffer"] = momenta[rows]
            optimizer.zero_grad()
            loss = model(step) + sampled.square().sum()
            if under_amp:
                optimizer._amp_stash.all_fp32_params[-1] = sampled
                backward(loss, optimizer)
            else:
                loss.backward()
            optimizer.step()
            centers[rows], momenta[rows] = sampled.data, optimizer.state[sampled]["momentum_buffer"]
        return snapshot(model), centers

    expected = train(torch.optim.SGD, False)
    for make in (torch.optim.SGD, apex.optimizers.NpuFusedSGD):
        torch.testing.assert_close(train(make, True), expected)


def test_functions_are_registered_before_initialize(apex):
    apex.amp.register_half_function(torch, "softmax")
    apex.amp.register_float_function(torch, "sigmoid")
    initialize(mlp(), opt_level="O1", user_cast_preferred=True)
    x = torch.ones(2)
    assert (torch.softmax(x, 0).dtype, torch.sigmoid(x.half()).dtype) == (torch.half, torch.float)
    with apex.amp.disable_casts():
        assert torch.softmax(x, 0).dtype is torch.float


def test_the_zoos_other_imports_work(apex):
    scope = {}
    exec("from apex.fp16_utils import *", scope)
    assert {"FP16_Optimizer", "network_to_half", "to_python_float"} <= set(scope)
    from apex.parallel.LARC import LARC

    model = apex.parallel.convert_syncbn_model(mlp())
    optimizer = LARC(torch.optim.SGD(model.parameters(), 0.1))
    initialize(model, optimizer, opt_level="O2")
    before = snapshot(model)
    backward(model(torch.randn(4, 6)).square().mean(), optimizer)
    optimizer.step()
    assert not snapshot(model)["0.weight"].equal(before["0.weight"])


def test_a_subclass_steps_through_the_inherited_kernel_as_fairseqs_does(apex, kernels):
    applier = apex.multi_tensor_apply.multi_tensor_applier

    class OwnStep(apex.optimizers.FusedAdam):
        def step(self, closure=None, scale=None):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                params = [param.data for param in group["params"]]
                for param in group["params"]:
                    for slot in ("exp_avg", "exp_avg_sq"):
                        self.state[param].setdefault(slot, torch.zeros_like(param.data))
                lists = [[param.grad.data for param in group["params"]], params]
                lists += [
                    [self.state[p][k] for p in group["params"]] for k in ("exp_avg", "exp_avg_sq")
                ]
                rule = group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode
                rest = int(group["bias_correction"]), group["weight_decay"]
                applier(self.multi_tensor_adam, self._dummy_overflow_buf, lists, *rule, *rest)

    assert applier.available
    twins = Twins(enabled=False)
    twins.optimizer = OwnStep(twins.model.parameters(), **ADAM)
    twins.iterate(0, 1)
    saved, twins.optimizer = twins.optimizer.state_dict(), OwnStep(twins.model.parameters())
    twins.optimizer.load_state_dict(saved)
    twins.iterate(2)
    twins.check()
    assert kernels["adam"] == 3


def test_an_fp16_wrapper_replaces_each_groups_parameters_as_deepspeeds_does(apex):
    import apex_C

    model, plain = Dot().half(), Dot().half().float()
    optimizer = apex.optimizers.FusedAdam(model.parameters(), **ADAM)
    oracle = torch.optim.AdamW(plain.parameters(), **ADAM)
    flat = apex_C.flatten(list(model.parameters())).detach().float().requires_grad_()
    optimizer.param_groups[0]["params"] = [flat]
    for step in range(2):
        flat.grad = apex_C.flatten(model.coefficients(step))
        oracle.zero_grad()
        plain(step).backward()
        optimizer.step()
        oracle.step()
    torch.testing.assert_close(flat, apex_C.flatten(list(plain.parameters())))
    assert apex.amp.__path__ == []


def test_an_override_of_group_step_that_would_never_run_is_refused(apex):
    class Overriding(apex.optimizers.NpuFusedAdam):
        def _group_step(self, group_index):
            pass

    with pytest.raises(TypeError, match="Overriding defines _group_step"):
        Overriding(Dot().parameters())

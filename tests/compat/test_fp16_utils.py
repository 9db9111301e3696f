import copy
import io
import pickle

import pytest
import torch
from torch import nn

from tests.training import (
    ROOT,
    Dot,
    assert_identical,
    build,
    build_oracle,
    mlp,
    mlp_loss,
    snapshot,
)


@pytest.fixture
def fp16_utils(apex):
    return apex.fp16_utils


class Pair:
    """A half `Dot` under `FP16_Optimizer`, beside an fp32 one that starts from the same values."""

    def __init__(self, fp16_utils, name="FusedAdam", **options):
        self.model, self.plain = Dot().half(), Dot().half().float()
        inner = build(name, self.model.parameters())
        self.optimizer = fp16_utils.FP16_Optimizer(inner, verbose=False, **options)
        self.oracle = build_oracle(name, self.plain.parameters())

    def iterate(self, *steps):
        for step in steps:
            self.optimizer.zero_grad()
            self.oracle.zero_grad()
            self.optimizer.backward(self.model(step))
            self.plain(step).backward()
            self.step()

    def step(self):
        self.optimizer.step()
        self.oracle.step()

    def check(self):
        masters = [master.detach() for master in self.optimizer.all_fp32_from_fp16_params]
        torch.testing.assert_close(masters, [p.detach() for p in self.plain.parameters()])
        assert_identical(list(self.model.state_dict().values()), [x.half() for x in masters])


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_fp16_optimizer_trains_the_masters_as_fp32_would(name, fp16_utils):
    pair = Pair(fp16_utils, name, static_loss_scale=64)
    pair.iterate(0, 1, 2)
    pair.check()
    assert pair.optimizer.loss_scale == 64
    assert pair.model.weights[0].grad.equal(pair.plain.weights[0].grad)


@pytest.mark.parametrize("each_time", [False, True])
def test_it_accumulates_and_clips(each_time, fp16_utils):
    pair = Pair(fp16_utils, static_loss_scale=64)
    for step in range(3):
        pair.optimizer.backward(pair.model(step), update_master_grads=each_time)
        pair.plain(step).backward()
    pair.optimizer.update_master_grads()
    norm = nn.utils.clip_grad_norm_(pair.plain.parameters(), 0.5)
    torch.testing.assert_close(pair.optimizer.clip_master_grads(0.5), norm)
    expected = [[param.grad for param in pair.plain.parameters()]]
    torch.testing.assert_close(pair.optimizer.inspect_master_grad_data(), expected)
    pair.step()
    pair.check()


def test_an_overflow_skips_the_step_and_lowers_the_scale(fp16_utils):
    arguments = {"init_scale": 2.0**17, "scale_factor": 4, "scale_window": 2}
    pair = Pair(fp16_utils, dynamic_loss_scale=True, dynamic_loss_args=arguments)
    optimizer = pair.optimizer
    optimizer.backward(pair.model(0))
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 2**15)
    assert (optimizer.clip_master_grads(1), optimizer.inspect_master_grad_data()) == (-1, None)
    optimizer.step()
    pair.check()
    pair.iterate(1, 2)
    pair.check()
    assert (optimizer.overflow, optimizer.loss_scale) == (False, 2**17)


def test_a_closure_runs_through_the_wrapper(fp16_utils):
    pair = Pair(fp16_utils, "AdamW", static_loss_scale=8)

    def closure():
        pair.optimizer.zero_grad()
        pair.optimizer.backward(pair.model(0))
        return "loss"

    assert pair.optimizer.step(closure) == "loss"
    pair.plain(0).backward()
    pair.oracle.step()
    pair.check()


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_a_closure_is_repeated_until_it_does_not_overflow(name, fp16_utils):
    arguments = {"init_scale": 2.0**20, "min_loss_scale": 4}
    pair = Pair(fp16_utils, name, dynamic_loss_scale=True, dynamic_loss_args=arguments)
    optimizer = pair.optimizer
    optimizer.step(lambda: optimizer.backward(pair.model(0)))
    pair.plain(0).backward()
    pair.oracle.step()
    pair.check()
    assert not optimizer.overflow
    with pytest.warns(RuntimeWarning, match="is its floor"):
        optimizer.step(lambda: optimizer.backward(pair.model(1) * 1e30))
    pair.check()
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 4)


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW", "flat"])
@pytest.mark.parametrize("cleared_by", ["model", "optimizer"])
def test_it_unscales_a_backward_on_a_loss_scaled_by_hand(name, cleared_by, apex, monkeypatch):
    if name == "flat":  # as with Ascend's optimizers, the gradients lie in one buffer
        name = "FusedAdam"
        monkeypatch.setattr(apex.optimizers.FusedAdam, "is_npu_fused_optimizer", True, False)
    options = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64}}
    pair = Pair(apex.fp16_utils, name, **options)
    optimizer = pair.optimizer
    for step, size in enumerate([1, 1e30, 1, 1]):
        getattr(pair, cleared_by).zero_grad()
        (pair.model(step).float() * size * optimizer.loss_scale).backward()
        optimizer.update_master_grads()
        assert optimizer.overflow == (size > 1)
        if not optimizer.overflow:
            pair.oracle.zero_grad()
            pair.plain(step).backward()
            expected = [[param.grad for param in pair.plain.parameters()]]
            torch.testing.assert_close(optimizer.inspect_master_grad_data(), expected)
            pair.step()
    pair.check()
    assert optimizer.loss_scale == 32


def test_its_checkpoint_resumes_exactly(fp16_utils):
    options = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 32}}
    first, second = Pair(fp16_utils, **options), Pair(fp16_utils)
    first.iterate(0, 1)
    file = io.BytesIO()
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file)
    model_state, optimizer_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.model.load_state_dict(model_state)
    second.optimizer.load_state_dict(optimizer_state)
    first.iterate(2, 3)
    second.iterate(2, 3)
    assert_identical(
        second.optimizer.state_dict()["fp32_from_fp16"], first.optimizer.fp32_from_fp16_groups
    )
    assert second.optimizer.loss_scaler.state_dict() == {"loss_scale": 32, "unskipped": 4}
    assert second.optimizer.loss_scaler.dynamic


def test_a_checkpoint_of_the_first_format_still_loads(fp16_utils):
    pair = Pair(fp16_utils)
    pair.optimizer.load_state_dict(torch.load(ROOT / "tests/fixtures/fp16_optimizer_v1.pt"))
    for step in (0, 1):
        pair.oracle.zero_grad()
        pair.plain(step).backward()
        pair.oracle.step()
    pair.iterate(2)
    pair.check()


def test_it_loads_apexs_checkpoint_with_the_pickled_scaler(fp16_utils):
    state = {"dynamic": True, "_loss_scale": 512.0, "_unskipped": 7, "_min_loss_scale": None}
    instance = b"\x80\x02capex.amp.scaler\nLossScaler\n)\x81"
    scaler = pickle.loads(instance + pickle.dumps(state, 2)[2:-1] + b"b.")
    optimizer = Pair(fp16_utils).optimizer
    saved = {**optimizer.state_dict(), "loss_scaler": scaler, "dynamic_loss_scale": True}
    optimizer.load_state_dict(saved)
    assert optimizer.loss_scaler.state_dict() == {"loss_scale": 512, "unskipped": 7}


def test_another_models_checkpoint_changes_nothing(fp16_utils):
    pair = Pair(fp16_utils)
    saved = copy.deepcopy(pair.optimizer.state_dict())
    saved["fp32_from_fp16"][0][0].zero_()
    saved["fp32_from_fp16"][0][1] = torch.zeros(7)
    with pytest.raises(ValueError, match=r"master weights have shapes \[\[\(70,\), \(7,\)"):
        pair.optimizer.load_state_dict(saved)
    pair.check()
    with pytest.raises(RuntimeError, match="Save its state_dict"):
        pickle.dumps(pair.optimizer)


@pytest.mark.parametrize("wrapper", ["network_to_half", "FP16Model"])
def test_a_halved_network_keeps_batch_norm_in_fp32_and_trains(wrapper, fp16_utils):
    network = mlp()
    model = getattr(fp16_utils, wrapper)(network)
    assert [p.element_size() for p in model.parameters()] == [2, 2, 4, 4, 2, 2]
    optimizer = fp16_utils.FP16_Optimizer(build("FusedSGD", model.parameters()), 128, verbose=False)
    assert list(map(id, optimizer.fp32_from_fp32_groups[0])) == list(
        map(id, network[1].parameters())
    )
    losses = []
    for _ in range(10):
        optimizer.zero_grad(set_grads_to_None=True)
        losses.append(mlp_loss(lambda x: model(x).float(), 0))
        optimizer.backward(losses[-1])
        optimizer.step()
    assert fp16_utils.to_python_float(losses[-1]) < 0.7 * losses[0]
    fp16_utils.BN_convert_float(model.half())
    assert [p.element_size() for p in model.parameters()] == [2, 2, 4, 4, 2, 2]


@pytest.mark.parametrize("flat", [False, True])
def test_masters_kept_by_hand_follow_fp32(flat, fp16_utils):
    model, plain = Dot().half(), Dot().half().float()
    params, masters = fp16_utils.prep_param_lists(model, flat_master=flat)
    assert len(masters) == (1 if flat else len(params))
    optimizer, oracle = torch.optim.SGD(masters, 0.1), torch.optim.SGD(plain.parameters(), 0.1)
    for step in range(3):
        for each in (model, plain):
            each.zero_grad()
            each(step, idle=[step]).backward()
        fp16_utils.model_grads_to_master_grads(params, masters, flat)
        optimizer.step()
        oracle.step()
        fp16_utils.master_params_to_model_params(params, masters, flat)
    assert_identical(snapshot(model), snapshot(plain.half()))


def test_the_manual_scalers_follow_their_schedule(fp16_utils):
    scaler, weight = fp16_utils.DynamicLossScaler(8, 4, 2), nn.Parameter(torch.ones(2).half())
    scales = []
    for size in (1, 1e5, 1e5, 1, 1, 1, 1):
        weight.grad = None
        scaler.backward(weight.float().sum() * size)
        scaler.update_scale(scaler.has_overflow([weight]))
        scales.append(scaler.loss_scale)
    assert scales == [8, 2, 1, 1, 4, 4, 16]
    assert weight.grad.tolist() == [4, 4]
    assert fp16_utils.DynamicLossScaler._has_inf_or_nan(torch.tensor([0, torch.nan]))
    static = fp16_utils.LossScaler(3)
    static.update_scale(True)
    assert static.scale_gradient(None, [torch.ones(())], []) == (3,)

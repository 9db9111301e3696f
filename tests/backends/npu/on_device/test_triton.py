"""Our Triton kernels. A strict profile is in force, so one that fails its trial fails its test."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex_adapt
from apex_adapt import amp, conformance, layers, optimizers
from apex_adapt.dispatch import FallbackError
from apex_adapt.dispatch._column import Column
from apex_adapt.dispatch._router import Scale
from apex_adapt.optimizers import Storage
from apex_adapt_backends.npu import _triton
from tests.backends.npu import launches
from tests.backends.npu.on_device.twins import Twins
from tests.storage import narrow

pytestmark = [
    pytest.mark.skipif(_triton.active() is None, reason="needs triton-ascend, and an A2 or A3"),
    pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format"),
]

# The kernels treat an aligned tensor as any other, and one walk serves every rule.
OF_THE_KERNELS = re.compile(
    r"(?!.*(-aligned|lamb|novograd|adamp|many_rows-adam))"
    r"(scale|adopt|copy|grad_stats|clip|update|count|skipped|many|non_finite|an_old|large|head_loss)"
)
# Whole groups; lines that end within a group, in one tile and in two; a tail; a number; nothing.
SHAPES = [(8, 512), (14, 301), (4, 1100), (4096 + 700,), (37,), (), (0, 3)]


@pytest.mark.parametrize(
    "case",
    [case for case in conformance.cases() if OF_THE_KERNELS.match(case.name)],
    ids=lambda case: case.name,
)
def test_the_kernels_conform(case):
    case.run()


@pytest.mark.parametrize(
    ("name", "storage", "dtype"),
    [
        ("FusedAdam", Storage(24, 8), torch.float16),
        ("FusedAdam", Storage(32, 16), torch.float16),
        ("FusedAdam", Storage(16, 32), torch.float16),
        ("FusedAdamW", Storage(24, 8), torch.bfloat16),
        ("FusedBertAdam", Storage(32, 16), torch.bfloat16),
        ("FusedSGD", Storage(16, 8), torch.bfloat16),
        ("FusedLion", Storage(32, 8), torch.float32),
        ("FusedAdagrad", Storage(24, 8), torch.float16),
        ("FusedAdadelta", Storage(24, 16), torch.bfloat16),
        ("FusedRMSprop", Storage(32, 8), torch.float16),
    ],
    ids=lambda value: narrow.name_of(value) or str(value),
)
def test_narrow_state_has_the_cpus_formats_and_random_bits(name, storage, dtype):
    """Other random bits would round about a third of the values the other way."""

    def run(device):
        model, optimizer = narrow.trained(name, storage, dtype, 1, SHAPES, device)
        for param in list(model)[:4]:  # a spike, which splits a group's scale
            param.grad.view(-1)[300:301].fill_(3e4)
        optimizer.step()
        narrow.take_steps(optimizer, 1, start=1)
        state = [x for entry in optimizer.state_dict()["state"].values() for x in entry.items()]
        stored = [x.cpu() for key, x in state if torch.is_tensor(x) and "remainder" not in key]
        return narrow.masters(model, optimizer), *stored

    for ours, cpus in zip(run("npu"), run("cpu")):
        rtol = 1e-4 if ours.dtype is torch.float32 else 0
        differ = ~ours.double().isclose(cpus.double(), rtol, atol=rtol * 1e-3)
        assert differ.sum() <= 0.003 * ours.numel()


def test_where_the_maths_is_exact_every_bit_is_the_cpus():
    runs = (narrow.exact_run_with_spikes("8bit", torch.float16, x) for x in ("npu", "cpu"))
    for ours, cpus in zip(*runs):
        narrow.assert_same_run(ours, cpus)


def test_o2_with_8_bit_state_follows_fp32_through_an_overflow():
    narrow.check_under_amp("8bit", torch.float16, "npu")


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_training_follows_torch_with_our_optimizer_and_with_torchs(name):
    twins = Twins(name, opt_level="O2")
    for step in range(3):
        twins.iterate(step)
    twins.check()


def test_a_rule_without_a_kernel_keeps_its_step_counts_on_the_host(simulated):
    log, _ = launches.ours(2, "O2", build=optimizers.FusedLAMB)
    assert "triton_update" not in log.launches
    assert log.syncs <= 2  # the skip flag, which both the counts and the rule read


@pytest.mark.parametrize("storage", ["fp32", "8bit"])
def test_the_weight_average_takes_4_launches(storage, simulated):
    model = narrow.weights(torch.bfloat16, [(8, 512), (37,)], "npu")
    optimizer = optimizers.FusedAdam(model.parameters(), 0.1, master_weights=True, storage=storage)
    ema, expected = optimizers.WeightEMA(model, 0.75), narrow.masters(model, optimizer)
    for step in range(2):
        narrow.take_steps(optimizer, 1, step)
        with simulated.recording() as log:
            ema.update()
        expected.lerp_(narrow.masters(model, optimizer), 0.25)
    assert (len(log.launches) <= 4, log.syncs) == (True, 0), log
    averages = ema.state_dict()["averages"].values()
    assert_close(torch.cat([x.cpu().flatten() for x in averages]), expected)


def test_a_factor_of_0_wipes_an_overflow():
    x = torch.tensor([1, torch.inf, torch.nan]).to("npu")
    Scale()(torch.zeros((), device="npu"), x=Column.of([x]))
    assert x.tolist() == [0, 0, 0]


def test_a_learning_rate_on_the_device_is_read_without_a_sync(simulated):
    param, lr = nn.Parameter(torch.zeros(3).to("npu")), torch.tensor(0.5).to("npu")
    optimizer, param.grad = optimizers.FusedSGD([param], lr=lr), torch.ones(3).to("npu")
    optimizer.step()
    lr.fill_(2)
    with simulated.recording() as log:
        optimizer.step()
    assert (param.tolist(), log.syncs) == ([-2.5] * 3, 0)


@pytest.mark.parametrize(("storage", "most", "most_bytes"), [("8bit", 8, 16), ("fp32", 7, 36)])
def test_a_step_takes_a_few_launches_and_no_sync(storage, most, most_bytes, simulated):
    build = partial(optimizers.FusedAdamW, storage=storage)
    few, many = (launches.ours(n, "O2", build=build, shape=(256, 256))[0] for n in (2, 4))
    assert few.launches == many.launches
    assert (len(many.launches) <= most, many.syncs) == (True, 0), many
    assert sum(many.traffic.values()) / (2 * 256 * 257) < most_bytes + 0.5, many.traffic


def test_the_fused_loss_moves_8_bytes_a_logit_and_syncs_once(simulated):
    """A short batch is read once for its loss, and twice more for its gradient."""
    x, weight = (torch.randn(n, 2).bfloat16().to("npu").requires_grad_() for n in (17, 8192))
    labels = torch.tensor([-100, *range(16)]).to("npu")
    for _ in range(2):
        with simulated.recording() as log:
            layers.linear_cross_entropy(x, weight, labels).backward()
    assert log.traffic["triton_logit_loss"] / (16 * 8192) < 8.1
    assert log.syncs == 1


@pytest.mark.parametrize("label", [-1, 200])
def test_a_label_out_of_range_makes_its_row_nan(label):
    x, labels = torch.randn(2, 200).to("npu").requires_grad_(), torch.tensor([1, label]).to("npu")
    loss = layers.linear_cross_entropy(x, torch.eye(200).to("npu"), labels, reduction="none")
    loss.sum().backward()
    assert loss.cpu().isnan().tolist() == x.grad.cpu().isnan().all(1).tolist() == [False, True]


def test_the_profile_can_turn_the_kernels_off(use_profile, simulated):
    use_profile("triton: false")
    assert not any("triton" in name for name in launches.ours(2, "O2")[0].launches)


def test_a_private_format_is_left_to_torchs_ops(simulated, monkeypatch):
    param = nn.Parameter(torch.zeros(5, 7).to("npu"))
    optimizer, param.grad = optimizers.FusedSGD([param], lr=0.5), torch.ones(5, 7).to("npu")
    monkeypatch.setattr("apex_adapt_backends.npu._chip.has_base_format", lambda x: x.dim() != 2)
    with simulated.recording() as log:
        optimizer.step()
    assert "triton_update" not in log.launches
    assert_close(param.cpu(), torch.full((5, 7), -0.5))


@pytest.fixture
def spoil(monkeypatch):
    """Replaces a launch, and forgets which kernels have passed their trials."""
    monkeypatch.setattr(_triton, "_verdicts", {})
    monkeypatch.setattr(_triton, "_failures", {})
    return lambda op, by: monkeypatch.setattr(f"{_triton.__name__}._launch.{op}", by)


def does_not_compile(*args):
    if args[0]:
        raise RuntimeError("ub overflow")


def with_half_the_rate(update):
    def launch(rule, tables, groups, *scalars):
        update(rule, tables, [group._replace(lr=group.lr / 2) for group in groups], *scalars)

    return launch


@pytest.mark.parametrize("op", ["update", "grad_stats", "count_steps"])
def test_a_kernel_that_fails_its_trial_is_replaced_visibly(op, spoil, use_profile):
    from apex_adapt_backends.npu._triton import _launch

    spoil(op, with_half_the_rate(_launch.update) if op == "update" else does_not_compile)
    use_profile("strict: false")

    def train():
        twins = Twins(opt_level="O2")
        twins.backward(0)
        twins.clip(1.0)
        twins.step()
        twins.check()

    with pytest.warns(RuntimeWarning, match="so torch's ops stand in"):
        train()
    assert re.search("failed: .*(values differ|ub overflow)", apex_adapt.explain())
    amp.reset()
    use_profile("strict: true")
    with pytest.raises(FallbackError, match="set `triton: false`"):
        train()

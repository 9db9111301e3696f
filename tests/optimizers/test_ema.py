import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from apex_adapt import amp
from apex_adapt.optimizers import FusedAdamW, WeightEMA
from tests.storage import narrow
from tests.training import (
    ADAM,
    Dot,
    assert_identical,
    backward,
    initialize,
    mlp,
    mlp_loss,
    snapshot,
)


def averages(ema):
    return {name: x.cpu().clone() for name, x in ema.state_dict()["averages"].items()}


class Exact:
    """The average in float64, of a `Dot` that torch trains in fp32."""

    def __init__(self, model, decay, warmup=False):
        self.model, self.decay, self.warmup, self.count = model, decay, warmup, 0
        self.optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        self.averages = {name: x.double() for name, x in model.state_dict().items()}

    def step(self, step):
        self.optimizer.zero_grad()
        self.model(step).backward()
        self.optimizer.step()
        self.count += 1
        decay = min(self.decay, 1 - (1 + self.count) ** (-2 / 3)) if self.warmup else self.decay
        for name, x in self.model.state_dict().items():
            self.averages[name] = decay * self.averages[name] + (1 - decay) * x

    def check(self, ema, tolerance=1e-6):
        expected = {name: x.float() for name, x in self.averages.items()}
        torch.testing.assert_close(averages(ema), expected, rtol=tolerance, atol=tolerance)
        assert ema.state_dict()["updates"] == self.count


def test_it_matches_torchs_averaged_model(each_backend):
    model = mlp()
    ema, theirs = (
        WeightEMA(model, 0.7),
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)),
    )
    theirs.update_parameters(model)
    for _ in range(3):
        for param in model.parameters():
            param.data += torch.randn_like(param)
        ema.update()
        theirs.update_parameters(model)
    torch.testing.assert_close(averages(ema), dict(theirs.module.named_parameters()))


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [FusedAdamW, torch.optim.AdamW])
def test_under_amp_it_averages_the_masters_of_the_steps_taken(kind, level, warmup, each_backend):
    model, exact = Dot(), Exact(Dot(), 0.6, warmup)
    ema = WeightEMA(model, 0.6, warmup=warmup)
    optimizer = kind(model.parameters(), **ADAM)
    initialize(model, optimizer, opt_level=level)
    for step in range(7):
        optimizer.zero_grad()
        backward(model(step) * (math.inf if step in (0, 3) else 1), optimizer)
        optimizer.step()
        ema.update()
        if step not in (0, 3):
            exact.step(step)
    exact.check(ema)


def test_it_averages_an_optimizers_own_masters_and_heeds_grad_scaler(each_backend):
    model, exact = Dot().bfloat16(), Exact(Dot().bfloat16().float(), 0.9)
    optimizer = FusedAdamW(model.parameters(), **ADAM, master_weights=True)
    ema, scaler = WeightEMA(model, 0.9), torch.amp.GradScaler("cpu", init_scale=4)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(model(step) * (math.inf if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        ema.update()
        if step != 2:
            exact.step(step)
    exact.check(ema)


def test_an_optimizer_that_stopped_on_an_overflow_does_not_halt_the_average():
    model = Dot()
    optimizer = initialize(model, FusedAdamW(model.parameters()), opt_level="O1")[1]
    ema = WeightEMA(model)
    backward(model(0) * math.inf, optimizer)
    optimizer.step()
    for _ in range(3):
        ema.update()
    assert ema.state_dict()["updates"] == 2


def start(level, make=FusedAdamW, **options):
    model = mlp()
    optimizer = make(model.parameters(), **ADAM)
    initialize(model, optimizer, opt_level=level, **options)
    return model, optimizer, WeightEMA(model, 0.8, warmup=True)


def train(model, optimizer, ema, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(mlp_loss(model, step), optimizer)
        optimizer.step()
        ema.update()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("level", "make"),
    [
        ("O1", FusedAdamW),
        ("O2", FusedAdamW),
        ("O2", torch.optim.AdamW),
        ("O3", partial(FusedAdamW, master_weights=True)),
    ],
)
def test_leaving_applied_restores_the_run_bit_for_bit(level, make, combine_grad):
    options = {"half_dtype": torch.bfloat16, "combine_grad": combine_grad}
    runs = [start(level, make, **options) for _ in range(2)]
    for run in runs:
        train(*run, range(3))
    model, optimizer, ema = runs[0]
    file = io.BytesIO()
    with pytest.raises(KeyboardInterrupt), ema.applied():  # noqa: PT012
        for name, weight in model.named_parameters():
            assert torch.equal(weight, averages(ema)[name].to(weight.dtype))
        mlp_loss(model, 9)  # moves the batch norm's statistics
        torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file)
        raise KeyboardInterrupt
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0]
    for name, average in averages(ema).items():
        assert torch.equal(saved[name], average.bfloat16().float() if level == "O3" else average)
    for run in runs:
        train(*run, range(3, 5))
    assert_identical(*([snapshot(m, o), dict(m.named_buffers()), averages(e)] for m, o, e in runs))


def test_training_inside_applied_is_refused():
    model, optimizer, ema = start("O2")
    with ema.applied():
        for call in (ema.update, optimizer.step, ema.applied().__enter__):
            with pytest.raises(RuntimeError, match="has the averaged weights"):
                call()
    train(model, optimizer, ema, [0])


def test_a_state_dict_resumes_exactly():
    first, second = start("O2"), start("O2")
    train(*first, range(2))
    second[2].decay, second[2].warmup = 0.1, False
    for saved, loader in zip(first, second):
        file = io.BytesIO()
        torch.save(saved.state_dict(), file)
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for run in (first, second):
        train(*run, range(2, 4))
    assert_identical(averages(first[2]), averages(second[2]))


def test_the_stored_format_still_loads():
    model = nn.Linear(1, 1, bias=False)
    ema = WeightEMA(model)
    stored = {"version": 1, "decay": 0.95, "warmup": True, "updates": 6}
    ema.load_state_dict({**stored, "averages": {"weight": torch.tensor([[8.0]])}})
    model.weight.data.zero_()
    ema.update()  # the seventh has a decay of 1 - 8 ** (-2 / 3)
    assert averages(ema)["weight"].item() == 6.0


def test_it_follows_weights_that_are_unfrozen_or_replaced():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False).fill_(4)
    ema = WeightEMA(model, 0.5)
    assert list(averages(ema)) == ["weight"]
    model.bias.requires_grad_()
    ema.update()
    model.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)}, assign=True)
    ema.update()
    assert averages(ema)["bias"].item() == 2.0


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved.pop("averages"), "no WeightEMA's state dict"),
        (lambda saved: saved.update(version=2), "version 2"),
        (lambda saved: saved.update(decay=1.5), "decay must be"),
        (lambda saved: saved.update(updates=-1), "updates must be"),
        (lambda saved: saved["averages"].pop("3.bias"), "'3.bias' the state dict has none"),
        (lambda saved: saved["averages"].update({"3.bias": torch.ones(1)}), r"has \(1,\)"),
    ],
)
def test_a_bad_state_dict_is_refused_before_anything_changes(edit, message):
    ema, saved = WeightEMA(mlp()), copy.deepcopy(WeightEMA(mlp(seed=1)).state_dict())
    before = averages(ema)
    edit(saved)
    with pytest.raises(ValueError, match=message):
        ema.load_state_dict(saved)
    assert_identical(averages(ema), before)


@pytest.mark.parametrize("decay", [-0.1, 1.1, math.nan, "0.9"])
def test_a_decay_out_of_range_is_refused(decay):
    with pytest.raises(ValueError, match="decay must be"):
        WeightEMA(mlp(), decay)


@pytest.mark.parametrize("masters", ["amp's", "the optimizer's"])
def test_it_follows_a_write_between_the_step_and_the_update(masters):
    model = Dot() if masters == "amp's" else Dot().bfloat16()
    optimizer = FusedAdamW(model.parameters(), master_weights=masters != "amp's")
    initialize(model, optimizer, opt_level="O2" if masters == "amp's" else "O3", half_dtype="bf16")
    ema = WeightEMA(model, 0.0)
    backward(model(0), optimizer)
    optimizer.step()
    model.weights[0].data.clamp_(-0.125, 0.125)
    ema.update()
    assert averages(ema)["weights.0"].abs().max() == pytest.approx(0.125, rel=0.01)


def test_a_module_that_was_replaced_since_is_named():
    model = mlp()
    ema = WeightEMA(model)
    model[3] = nn.Linear(13, 3)
    with pytest.raises(RuntimeError, match=r"3\.weight has no average"), ema.applied():
        pass


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_it_reads_a_split_weight_and_leaves_it_alone(each_backend, storage, device, dtype):
    model, optimizer = narrow.trained("FusedAdamW", storage, dtype, steps=1)
    model.append(nn.Parameter(torch.randn(5)))
    ema = WeightEMA(model, 0.75, device=device)
    expected = narrow.masters(model, optimizer).double()
    for step in (1, 2):
        narrow.take_steps(optimizer, 1, start=step)
        before, versions = narrow.masters(model, optimizer), [x._version for x in model]
        ema.update()
        expected.lerp_(before.double(), 0.25)
        assert torch.equal(narrow.masters(model, optimizer), before)
        assert [x._version for x in model] == versions
    found = torch.cat([x.flatten() for x in averages(ema).values()])
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-7)

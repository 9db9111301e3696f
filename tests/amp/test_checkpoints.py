import io
import itertools

import pytest
import torch

import apex_adapt
from apex_adapt import amp
from apex_adapt.dispatch._registry import load_backend
from tests.training import (
    OPTIMIZERS,
    ROOT,
    Twins,
    assert_identical,
    build,
    initialize,
    mlp,
    mlp_loss,
    run_python,
    snapshot,
    train,
)

PARTS = ("model", "optimizer", "amp")


def loss_with_an_overflow(model, step):
    return mlp_loss(model, step) * (float("inf") if step in (0, 6) else 1)


class Run:
    def __init__(self, name, opt_level, seed=0, **options):
        self.model = mlp(seed)
        self.optimizer = build(name, self.model.parameters())
        self.amp = amp
        self._options = {"opt_level": opt_level, "scale_window": 3, **options}

    def initialize(self):
        initialize(self.model, self.optimizer, **self._options)
        return self

    def train(self, steps):
        train(self.model, self.optimizer, steps, loss_with_an_overflow, max_norm=0.5)
        return self

    def save(self):
        buffer = io.BytesIO()
        torch.save({part: getattr(self, part).state_dict() for part in PARTS}, buffer)
        return buffer.getvalue()

    def resume(self, content, order=("initialize", *PARTS)):
        saved = torch.load(io.BytesIO(content), weights_only=True)
        for part in order:
            if part == "initialize":
                self.initialize()
            else:
                getattr(self, part).load_state_dict(saved[part])
        return self

    def numbers(self):
        return {**snapshot(self.model, self.optimizer), **amp.state_dict()["loss_scaler0"]}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_resume_is_exact_in_any_order(name, opt_level):
    first = Run(name, opt_level).initialize().train(range(5))
    content = first.save()
    expected = first.train(range(5, 10)).numbers()
    for order in itertools.permutations(["initialize", *PARTS]):
        amp.reset()
        resumed = Run(name, opt_level, seed=1).resume(content, order)
        assert_identical(resumed.train(range(5, 10)).numbers(), expected)


def resume_from_file(opt_level, path):
    run = Run("FusedAdam", opt_level, seed=1).resume(path.read_bytes(), (*PARTS, "initialize"))
    torch.save(run.train(range(5, 10)).numbers(), path)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_resume_is_exact_in_a_new_process(opt_level, tmp_path):
    run, path = Run("FusedAdam", opt_level).initialize().train(range(5)), tmp_path / "run.pt"
    path.write_bytes(run.save())
    script = "import sys, pathlib, tests.amp.test_checkpoints as t"
    run_python(
        "-c",
        f"{script}; t.resume_from_file(sys.argv[1], pathlib.Path(sys.argv[2]))",
        opt_level,
        path,
    )
    assert_identical(torch.load(path, weights_only=True), run.train(range(5, 10)).numbers())


@pytest.mark.parametrize("name", ["FusedAdam", "FusedSGD"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("change", ["backend", "isa", "combine_grad", "defer_unscale"])
def test_a_checkpoint_travels_between_settings(name, opt_level, change, monkeypatch):
    first = Run(name, opt_level).initialize().train(range(5))
    content, saved = first.save(), first.numbers()
    expected = first.train([5]).numbers()
    amp.reset()
    options = {change: True} if "_" in change else {}
    if change == "backend":
        apex_adapt.use_profile("reference")
    if change == "isa":
        monkeypatch.setattr(load_backend("cpu"), "instruction_set", "scalar")
    resumed = Run(name, opt_level, seed=1, **options).resume(content)
    assert_identical(resumed.numbers(), saved)
    torch.testing.assert_close(resumed.train([5]).numbers(), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_fp32_run_moves_to_o2_unrounded(name):
    run = Run(name, "O2")
    for step in range(3):
        run.optimizer.zero_grad()
        (mlp_loss(run.model, step) * 1e-4).backward()
        run.optimizer.step()
    before = snapshot(run.model, run.optimizer)
    run.initialize()
    assert_identical(snapshot(run.model, run.optimizer), before)
    assert all(param in run.optimizer.state for param in amp.master_params(run.optimizer))


def test_the_first_checkpoint_format_still_resumes():
    content = (ROOT / "tests/fixtures/checkpoint_v1.pt").read_bytes()
    resumed = Run("FusedAdam", "O2", seed=1).resume(content)
    again = torch.load(io.BytesIO(resumed.save()), weights_only=True)
    original = torch.load(io.BytesIO(content), weights_only=True)
    assert_identical(again, original)
    assert original["optimizer"]["param_groups"][0]["step"] == 4
    assert resumed.train([5]).numbers()["0.step"] == 5


def test_the_state_has_apexs_keys_newest_call_first():
    older = Twins(dynamic_init_scale=4)
    older.iterate(0)
    Twins(dynamic_init_scale=2)  # its optimizer is gone at once
    newer = Twins(dynamic_init_scale=8, num_losses=2)
    assert list(amp.state_dict().items()) == [
        ("loss_scaler0", {"loss_scale": 8.0, "unskipped": 0}),
        ("loss_scaler1", {"loss_scale": 8.0, "unskipped": 0}),
        ("earlier1_loss_scaler0", {"loss_scale": 4.0, "unskipped": 1}),
    ]
    assert amp.get_loss_scale(newer.optimizer, loss_id=1) == 8


@pytest.mark.parametrize("calls_before_loading", [0, 1, 2])
def test_two_calls_resume_whenever_the_state_is_loaded(calls_before_loading):
    pairs = [Twins(dynamic_init_scale=scale) for scale in (4, 8)]
    saved = amp.state_dict()
    amp.reset()
    pairs = [Twins() for _ in range(calls_before_loading)]
    amp.load_state_dict(saved)
    pairs += [Twins() for _ in range(2 - calls_before_loading)]
    assert [amp.get_loss_scale(twins.optimizer) for twins in pairs] == [4, 8]

    pairs[0].iterate(0)
    assert amp.get_loss_scale(Twins().optimizer) == 128  # a new run starts afresh


def test_a_call_without_an_optimizer_takes_no_part_in_the_state():
    twins = Twins(dynamic_init_scale=4)
    teacher = initialize(mlp(), opt_level="O2")
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 4.0, "unskipped": 0}}
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}})
    assert amp.get_loss_scale() == amp.get_loss_scale(twins.optimizer) == 2
    del teacher


def test_a_count_beyond_the_window_still_grows_the_scale():
    twins = Twins(scale_window=5)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4, "unskipped": 1999}})
    twins.iterate(0)
    assert amp.get_loss_scale() == 8


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model": {}}, "Unexpected key"),
        ({"loss_scaler1": {"loss_scale": 0.0, "unskipped": 0}}, "loss_scale of loss_scaler1"),
        ({"loss_scaler1": {"scale": 2.0}}, "must hold"),
        ({"loss_scaler.weight": torch.ones(2)}, "Unexpected key"),
        ({"loss_scaler00": {"loss_scale": 4.0, "unskipped": 0}}, "Unexpected key"),
        ({"loss_scaler1": {"loss_scale": torch.ones(2), "unskipped": 0}}, "loss_scale of"),
        *(
            ({"loss_scaler1": {"loss_scale": 2.0, "unskipped": count}}, "count of steps")
            for count in (-1, 0.5, float("nan"), 10**400, None, torch.ones(2))
        ),
    ],
)
def test_a_bad_state_is_refused_whole(entries, message):
    Twins(num_losses=2)
    with pytest.raises((RuntimeError, ValueError), match=message):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}, **entries})
    assert amp.get_loss_scale() == 128


def test_scalers_load_by_name():
    twins = Twins(num_losses=12)
    saved = {f"loss_scaler{i}": {"loss_scale": i + 1.0, "unskipped": i} for i in range(12)}
    amp.load_state_dict(dict(sorted(saved.items())))  # 10 and 11 come before 2
    assert amp.state_dict() == saved
    with pytest.warns(UserWarning, match="1 loss scalers"):
        amp.load_state_dict({"loss_scaler1": {"loss_scale": 64.0, "unskipped": 0}})
    assert [amp.get_loss_scale(twins.optimizer, index) for index in (0, 1)] == [1, 64]


@pytest.mark.parametrize("options", [{"opt_level": "O3"}, {"opt_level": "O2", "loss_scale": 1.0}])
@pytest.mark.parametrize("load_first", [True, False])
def test_a_loaded_scale_leaves_a_static_one_alone(options, load_first):
    saved = {"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 0}}
    actions = [lambda: amp.load_state_dict(saved), lambda: Twins(**options)]
    with pytest.warns(
        UserWarning, match="scale of 65536, but this run keeps its static scale of 1"
    ):
        results = [action() for action in (actions if load_first else actions[::-1])]
    assert amp.get_loss_scale(results[load_first].optimizer) == 1


def test_another_number_of_losses_warns():
    Twins(num_losses=2)
    with pytest.warns(UserWarning, match="1 loss scalers, but num_losses is 2"):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}})
    assert [amp.get_loss_scale(loss_id=index) for index in (0, 1)] == [2, 128]

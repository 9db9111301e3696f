"""Steps on narrow state: every rule and mix, the bytes held, and what is refused."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt import optimizers
from apex_adapt.dispatch import formats
from apex_adapt.dispatch._registry import load_backend
from apex_adapt.optimizers import FusedAdam, FusedAdamW, FusedOptimizer, FusedSGD, Rule, Storage
from tests.storage import narrow
from tests.storage.narrow import HALVES, MIXES, RULES, masters, name_of, take_steps, trained


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("storage", MIXES, ids=name_of)
def test_each_mix_follows_fp32(storage, dtype):
    narrow.assert_follows_fp32("FusedAdam", storage, dtype)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("storage", ["16bit", "8bit"])
@pytest.mark.parametrize("name", RULES)
def test_each_rule_follows_fp32(name, storage):
    narrow.assert_follows_fp32(name, storage, torch.bfloat16)


def test_16_more_bits_beside_bf16_are_an_fp32_master():
    exact = trained("FusedAdam", "fp32", torch.bfloat16, master_weights=True)
    assert torch.equal(
        masters(*trained("FusedAdam", Storage(32, 32), torch.bfloat16)), masters(*exact)
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", ["16bit", "8bit", Storage(16, 8)], ids=name_of)
def test_threads_and_instruction_sets_give_the_same_bits(storage, dtype, monkeypatch):
    def run():
        return trained("FusedAdam", storage, dtype, shapes=[*narrow.SHAPES, (130, 301)])

    expected, backend, before = run(), load_backend("cpu"), torch.get_num_threads()
    try:
        for threads, instruction_set in enumerate(backend.instruction_sets, 2):
            monkeypatch.setattr(backend, "instruction_set", instruction_set)
            torch.set_num_threads(threads)
            narrow.assert_same_run(run(), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", ["16bit", "8bit", Storage(16, 8)], ids=name_of)
def test_the_kernels_and_the_torch_forms_store_the_same_bits(storage, dtype):
    ours = narrow.exact_run_with_spikes(storage, dtype)
    apex_adapt.use_profile("reference")
    for runs in zip(narrow.exact_run_with_spikes(storage, dtype), ours):
        narrow.assert_same_run(*runs)


def test_a_new_format_is_one_class(monkeypatch):
    class Linear12(formats.StateFormat):
        name, bits, dtype, has_scales = "linear12", 12, torch.int16, True

        def decode(self, codes, scales, width):
            return (codes.view(-1, width) * scales[:, None]).flatten()

        def encode(self, values, width, random):
            lines = values.view(-1, width)
            scales = lines.abs().amax(1, keepdim=True).clamp(min=1e-30) / 2047
            return (lines / scales).round().short().flatten(), scales.flatten()

    monkeypatch.setitem(formats.REGISTERED, "linear12", Linear12())
    with pytest.raises(ValueError, match="another name and dtype"):
        formats.register(Linear12())
    run = partial(trained, "FusedSGD", dtype=torch.float32, shapes=[(16, 512)])
    (model, optimizer), (_, exact) = run(Storage(moment_bits=12)), run("fp32")
    assert optimizer.state[model[0]]["momentum_buffer_codes"].dtype is torch.int16
    assert "no kernel for torch.int16" in apex_adapt.explain()
    optimizer.load_state_dict(narrow.through_a_file(optimizer.state_dict()))
    states = [x.fp32_state_dict()["state"] for x in (optimizer, exact)]
    torch.testing.assert_close(*states, rtol=0, atol=2e-3)


def test_the_seed_alone_decides_the_rounding():
    def run(seed):
        torch.manual_seed(torch.seed())
        return masters(*trained("FusedAdam", Storage(16, 8, seed), torch.bfloat16))

    assert torch.equal(run(1), run(1))
    assert (run(1) != run(2)).float().mean() > 0.2


@pytest.mark.parametrize(
    ("storage", "dtype", "expected"),
    [
        ("16bit", torch.bfloat16, 10),
        ("8bit", torch.float16, 7 + 8 / 256),
        (Storage(16, 8), torch.bfloat16, 6 + 8 / 256),
        ("8bit", torch.float32, 10 + 8 / 256),
    ],
)
def test_the_bytes_held(storage, dtype, expected):
    (param,), optimizer = trained("FusedAdam", storage, dtype, shapes=[(64, 768)])
    held = [param, param.grad, *optimizer.state[param].values()]
    total = sum(x.untyped_storage().nbytes() for x in held)
    assert total / param.numel() == pytest.approx(expected, abs=1e-3)


def test_explain_says_which_tensors_stay_wider():
    (small, short), optimizer = trained(
        "FusedAdam", "8bit", torch.bfloat16, shapes=[(9,), (999, 9)]
    )
    assert {optimizer.state[x]["exp_avg"].dtype for x in (small, short)} == {torch.bfloat16}
    assert "16-bit moments for tensors that have fewer than 4,096" in apex_adapt.explain()
    assert "16-bit moments for tensors that have rows of fewer than 32" in apex_adapt.explain()


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("layout", ["transposed", "gaps", "transposed gradient"])
def test_any_strides_give_the_same_update(layout):
    def run(layout):
        values, grad = narrow.random((96, 64), 1).bfloat16(), narrow.random((96, 64), 2).bfloat16()
        if layout == "transposed":
            values = values.t().contiguous().t()
        if layout == "gaps":
            values = values.repeat_interleave(2, 1)[:, ::2]
        param = nn.Parameter(values)
        optimizer = FusedAdam([param], lr=1e-2, storage="8bit")
        for _ in range(3):
            param.grad = grad.t().contiguous().t() if "transposed" in layout else grad
            optimizer.step()
        return optimizer.fp32_weight(param)

    torch.testing.assert_close(run(layout), run("plain"), rtol=0, atol=3e-3)


def test_sgd_without_momentum_still_has_a_master():
    model, optimizer = trained("FusedSGD", "16bit", torch.bfloat16, momentum=0, nesterov=False)
    exact = trained("FusedSGD", "fp32", torch.float32, momentum=0, nesterov=False)
    assert torch.equal(masters(model, optimizer), masters(*exact))
    FusedSGD(model.parameters(), lr=1).load_state_dict(optimizer.state_dict())


def test_a_copy_carries_on_alike():
    run = trained("FusedAdam", "8bit", torch.bfloat16)
    twin = copy.deepcopy(run)
    take_steps(run[1], 2, start=3), take_steps(twin[1], 2, start=3)
    narrow.assert_same_run(twin, run)


def averaged(params, grads, state, step, options):
    for param, grad, mean, start in zip(params, grads, state["mean"], state["start"]):
        param.sub_(mean.lerp_(grad, 0.5), alpha=options["lr"]).lerp_(start, 0.1)


@pytest.mark.parametrize("whole_tensor", [False, True])
def test_a_rule_from_outside_takes_narrow_state(whole_tensor):
    def run(storage, dtype, **declared):
        class Mine(FusedOptimizer):
            rule = Rule(
                "mine",
                ("mean", "start"),
                update=averaged,
                initial={"start": lambda param: param * 1.001},
                whole_tensor=whole_tensor,
                **declared,
            )

        model = narrow.weights(dtype)
        return model, take_steps(Mine(model.parameters(), {"lr": 0.01}, storage=storage), 3)

    model, optimizer = run("8bit", torch.bfloat16, squares=(), wide=("start",))
    entry = optimizer.state[model[0]]
    assert (entry["mean_codes"].dtype, entry["start"].dtype) == (torch.int8, torch.float32)
    exact = masters(*run("fp32", torch.float32))
    torch.testing.assert_close(masters(model, optimizer), exact, rtol=0, atol=2e-3)
    with pytest.raises(ValueError, match="'mine' does not say which of its slots"):
        run("8bit", torch.bfloat16)


def test_a_backend_without_kernels_for_it_falls_back_visibly(monkeypatch, profile_keys):
    monkeypatch.setattr(load_backend("cpu"), "takes_narrow_state", False)
    trained("FusedAdam", "8bit", torch.bfloat16)
    assert "no kernels for narrow state" in apex_adapt.explain()
    profile_keys(strict=True)
    with pytest.raises(apex_adapt.dispatch.FallbackError, match="narrow state"):
        trained("FusedAdam", "8bit", torch.bfloat16)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: FusedAdamW(p, storage="4bit"), "storage must be 'fp32', '16bit', '8bit'"),
        (lambda p: FusedAdamW(p, storage=None), "storage must be"),
        (lambda p: Storage(master_bits=8), "master_bits must be one of"),
        (lambda p: Storage(moment_bits=8.0), "moment_bits must be one of"),
        (lambda p: Storage(seed=-1), "seed must be"),
        (lambda p: FusedAdam(p, master_weights=True, storage=Storage(16)), "keeps no master"),
        (lambda p: optimizers.FusedRMSprop(p, centered=True, storage="16bit"), "centered=True"),
        (lambda p: optimizers.FusedNovoGrad(p, storage="8bit"), "'novograd' is not element-wise"),
        (lambda p: optimizers.FusedAdamP(p, storage="16bit"), "'adamp' is not element-wise"),
        (lambda p: FusedAdam(p).set_fp32_weight(p[0], torch.ones(3)), r"shape \(3,\)"),
        (lambda p: FusedAdam(p).set_fp32_weight(torch.ones(3), torch.ones(3)), "in none of"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build([nn.Parameter(torch.ones(4))])


def test_a_torch_form_is_refused_in_a_captured_graph(monkeypatch):
    model, optimizer = trained("FusedMuon", "8bit", torch.bfloat16, shapes=[(64, 64)])
    before = masters(model, optimizer)
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(RuntimeError, match="cannot capture 'muon'"):
        optimizer.step()
    assert torch.equal(masters(model, optimizer), before)


def test_scales_of_the_wrong_size_never_reach_a_kernel():
    model, optimizer = trained("FusedAdam", "8bit", torch.bfloat16)
    optimizer.state[model[0]]["exp_avg_scales"].data = torch.ones(1)
    with pytest.raises(ValueError, match=r"scales of shape \(1,\)"):
        optimizer.step()

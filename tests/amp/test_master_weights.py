import copy
import inspect
import io
import pickle
import threading

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import (
    OPTIMIZERS,
    Dot,
    Twins,
    assert_identical,
    backward,
    batch,
    build,
    build_oracle,
    initialize,
    mlp,
    run_python,
    train,
)

names = pytest.mark.parametrize("name", OPTIMIZERS)


def test_the_state_dict_holds_the_masters_themselves():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[3].weight = model[2].weight.requires_grad_(False)
    original = copy.deepcopy(model.state_dict())
    optimizer = build("FusedAdam", (p for p in model.parameters() if p.requires_grad))
    initialize(model, optimizer, opt_level="O2")

    saved = model.state_dict()
    assert {value.dtype for value in saved.values()} == {torch.float32}
    assert_identical(saved["0.weight"], original["0.weight"])
    master = next(amp.master_params(optimizer))
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr() == master.data_ptr()
    assert saved["2.weight"].data_ptr() == saved["3.weight"].data_ptr()
    assert model[0].state_dict()["weight"].data_ptr() == master.data_ptr()
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


def test_extra_state_is_left_alone():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"calls": 3}

    model = Counting(2, 2)
    initialize(model, build("AdamW", model.parameters()), opt_level="O2")
    assert model.state_dict()["_extra_state"] == {"calls": 3}


def write_through_data(weight, value):
    weight.data.copy_(value)


def write_in_place(weight, value):
    with torch.no_grad():
        weight.copy_(value)


def replace_data(weight, value):
    weight.data = value.to(weight.dtype, copy=True)


def replace_with_other_strides(weight, value):
    weight.data = value.to(weight.dtype).t().contiguous().t()


writes = pytest.mark.parametrize(
    "write", [write_through_data, write_in_place, replace_data, replace_with_other_strides]
)


@names
@writes
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_write_to_a_weight_is_kept(name, write, opt_level, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(3):
        twins.iterate(step)
        for model in (twins.model, twins.plain):
            write(model.weights[1], torch.arange(35.0).view(5, 7) + 8 * step + 8)
        if step == 1:
            twins.check()
    twins.iterate(4)
    twins.check()


@names
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_transposed_view_of_the_same_memory_is_noticed(name, opt_level, combine_grad):
    twins = Twins(name, lambda: Dot([(6, 6)]), opt_level=opt_level, combine_grad=combine_grad)
    twins.iterate(0, 1)
    weight = twins.model.weights[0]
    weight.data = weight.data.t()
    twins.plain.load_state_dict(twins.model.state_dict())
    assert torch.equal(twins.plain.weights[0].to(weight.dtype), weight)
    twins.iterate(2, 3)
    twins.check()


@names
def test_clipping_some_weights_keeps_the_others_precise(name):
    twins = Twins(name, opt_level="O2")
    for step in range(3):
        twins.iterate(step)
        clipped = twins.model.weights[0].abs() > 0.5
        twins.model.weights[0].data.clamp_(-0.5, 0.5)
        twins.plain.weights[0].data[clipped] = twins.model.weights[0][clipped].float()
    twins.iterate(3)
    twins.check()


@names
@writes
def test_a_write_to_a_master_reaches_the_next_forward(name, write, combine_grad):
    twins = Twins(name, opt_level="O2", combine_grad=combine_grad)
    twins.iterate(0)
    value = torch.randn(5, 7)
    write(list(amp.master_params(twins.optimizer))[1], value)
    write(twins.plain.weights[1], value)
    twins.model(0)
    assert torch.equal(twins.model.weights[1], value.half())
    twins.iterate(1)
    twins.check()


@pytest.mark.parametrize("write", [write_through_data, write_in_place])
def test_a_write_to_a_state_dicts_entry_is_kept(write):
    twins, value = Twins(opt_level="O2"), torch.randn(5, 7)
    write(twins.plain.weights[1], value)
    write(twins.model.state_dict()["weights.1"], value)
    twins.iterate(0)
    twins.check()


def test_writes_to_both_sides_compose():
    twins = Twins(opt_level="O2")
    twins.iterate(0)
    twins.model.weights[0].data.fill_(2)
    for master in amp.master_params(twins.optimizer):
        master.data.mul_(2)
    assert twins.model.weights[0].tolist() == [4] * 70

    twins.model.state_dict()["weights.0"][:3] = 1
    nn.init.zeros_(twins.model.weights[0][3:])
    twins.model(0)
    assert twins.model.weights[0].tolist() == [1] * 3 + [0] * 67


@pytest.mark.parametrize("take", [lambda x: x, lambda x: x.data, lambda x: x[:]])
def test_any_weight_of_amps_makes_a_plain_parameter_and_prints(take):
    model, teacher = mlp(), mlp()
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level="O2")
    initialize(teacher, opt_level="O2")
    weights = [each[0].bias for each in (model, teacher, copy.deepcopy(model))]
    for weight in (*weights, amp.master_of(model[0].bias)):
        made = nn.Parameter(take(weight))
        assert (type(made), made.data_ptr()) == (nn.Parameter, weight.data_ptr())
        assert f"{take(weight)[0]:.3f}" == f"{made[0]:.3f}"


class Tagged(torch.Tensor):
    pass


DOUBLINGS = {
    "method": lambda x: x.mul_(2),
    "foreach": lambda x: torch._foreach_mul_([x], 2),
    "out": lambda x: torch.mul(x, 2, out=x),
    "view": lambda x: x.view(7, 10)[:].mul_(2),
    "subclass": lambda x: torch._foreach_mul_([x], [torch.full_like(x, 2).as_subclass(Tagged)]),
}


@names
@pytest.mark.parametrize("double", DOUBLINGS)
def test_a_write_to_a_master_in_the_groups_follows_one_to_its_weight(name, double):
    twins = Twins(name, opt_level="O2")
    for step in range(2):
        twins.iterate(step)
        for model, optimizer in (twins.model, twins.optimizer), (twins.plain, twins.oracle):
            model.weights[0].data[:3] = 5
            with torch.no_grad():
                DOUBLINGS[double](optimizer.param_groups[0]["params"][0])
        assert twins.model.weights[0][:3].tolist() == [10] * 3
    twins.check()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.data, lambda x: x.detach().view(-1)])
@pytest.mark.parametrize("steps", [[], [0], [0, 1]])
def test_writes_to_a_weight_and_to_an_entry_that_is_kept_both_count(view, steps):
    twins = Twins(opt_level="O2")
    held = [model.state_dict()["weights.0"] for model in (twins.model, twins.plain)]
    twins.iterate(*steps)
    for model, entry in zip((twins.model, twins.plain), held):
        model.weights[0].data[0], view(entry)[1], model.weights[0].data[2] = 7, 9.001, 5
    twins.iterate(2)
    twins.check()


HOLDERS = {
    "separate": lambda model: initialize(model, build("AdamW", model.parameters()), opt_level="O2"),
    "narrow": lambda model: initialize(
        model, optimizers.FusedAdam(model.parameters(), storage="16bit"), opt_level="O2"
    ),
    "O3": lambda model: initialize(model, build("AdamW", model.parameters()), opt_level="O3"),
    "no optimizer": lambda model: initialize(model, opt_level="O2"),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.data, lambda x: x[None].T.chunk(2)[0]])
@torch.no_grad()
def test_writes_to_a_new_entry_and_to_its_weight_count_in_their_order(holder, frozen, view):
    ours, plain = models = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)]
    ours[0].requires_grad_(not frozen)
    _held = HOLDERS[holder](ours)
    seen = []
    for model in models:
        weight, entry = model[0].bias, model.state_dict()["0.bias"]
        entry.fill_(1)
        view(entry).add_(2)
        view(weight).mul_(2)
        entry.add_(1)
        weight.data.add_(3)
        seen.append(entry.tolist())
        model(torch.ones(4))
    assert seen[0] == seen[1] == ours[0].bias.tolist() == plain[0].bias.tolist()


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_write_to_a_new_entry_that_torch_cannot_see_is_kept(holder):
    model = nn.Linear(4, 4)
    _held = HOLDERS[holder](model)
    entry = model.state_dict()["bias"]
    entry.sum()
    entry.numpy()[:] = 3
    model(torch.ones(4))
    assert model.bias.tolist() == [3] * 4


def test_an_alias_of_an_entry_outlasts_the_state_dict():
    model = initialize(nn.Linear(4, 4), opt_level="O2")
    alias = model.state_dict()["bias"].detach()
    model(torch.ones(4))
    alias.fill_(3)
    assert model.bias.tolist() == [3] * 4


def test_a_state_dict_serves_a_function_transform():
    model, plain, x = initialize(mlp(), opt_level="O2"), mlp().eval(), batch(0)[0]
    state = model.state_dict()
    found = torch.func.grad(lambda x: torch.func.functional_call(plain, state, x).sum())(x)
    assert_identical(found, torch.func.grad(lambda x: plain(x).sum())(x))


def test_a_state_dict_that_is_kept_saves_and_copies_as_plain_tensors():
    twins, file = Twins(opt_level="O2"), io.BytesIO()
    held = twins.model.state_dict()
    twins.iterate(0)
    torch.save(held, file)
    for twin in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(held)):
        assert {type(entry) for entry in twin.values()} == {torch.Tensor}
        torch.testing.assert_close(twin, twins.plain.state_dict())


@pytest.mark.parametrize("through", ["entry", "kept entry", "master"])
def test_a_write_reaches_a_compiled_model(through):
    model = nn.Linear(2, 1)
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level="O2")
    kept, compiled = model.state_dict(), torch.compile(model, backend="eager")
    compiled(torch.zeros(2))
    if through == "master":
        optimizer.param_groups[0]["params"][1].data.fill_(5)
    else:
        (kept if through == "kept entry" else model.state_dict())["bias"].fill_(5)
    assert compiled(torch.zeros(2)) == 5


@pytest.mark.parametrize("kind", ["frozen", "no optimizer", "optimizer later"])
def test_a_weight_without_an_optimizer_keeps_its_low_bits(kind):
    model, original = Dot(), Dot().state_dict()
    model.weights[0].requires_grad_(kind != "frozen")
    initialize(model, build("AdamW", model.weights[1:]) if kind == "frozen" else [], opt_level="O2")
    if kind == "optimizer later":
        initialize(model, build("AdamW", model.parameters()), opt_level="O2")
    assert_identical(model.state_dict(), original)
    model(0)
    amp.reset()
    assert_identical(model.state_dict(), original)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


@names
def test_step_hooks_see_and_edit_the_current_weights(name):
    twins = Twins(name, opt_level="O2")
    for model, optimizer in [(twins.model, twins.optimizer), (twins.plain, twins.oracle)]:
        weights = model.weights
        optimizer.register_step_pre_hook(lambda *_, w=weights[0]: w.data.__setitem__(..., 1))
        optimizer.register_step_post_hook(lambda *_, w=weights[1]: w.data.sign_())
    twins.iterate(0)
    twins.check()


@names
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_model_and_optimizer_copied_together_carry_on(name, duplicate, opt_level):
    twins = Twins(name, opt_level=opt_level)
    twins.iterate(0, idle=[1])
    twins.iterate(1)
    original, before = twins.model, copy.deepcopy(twins.model.state_dict())
    twins.model, twins.optimizer = duplicate((twins.model, twins.optimizer))
    twins.iterate(2, 3)
    twins.check()
    assert_identical(original.state_dict(), before)


def test_a_resized_weight_starts_its_master_afresh():
    twins = Twins("FusedSGD", opt_level="O2")
    twins.iterate(0)
    twins.zero_grad()
    for model, optimizer in [(twins.model, twins.optimizer), (twins.plain, twins.oracle)]:
        model.weights[0].data = torch.ones(90, dtype=model.weights[0].dtype)
        optimizer.state.clear()
    twins.iterate(1, 2)
    twins.check()


def test_a_copy_converted_to_fp32_takes_fp32_inputs():
    twin, x = copy.deepcopy(initialize(mlp(), opt_level="O2")).float(), batch(0)[0]
    torch.testing.assert_close(twin(x), mlp()(x), atol=5e-3, rtol=0)


def test_a_write_to_the_state_dict_reaches_a_submodule_called_alone():
    model = mlp()
    initialize(model, build("AdamW", model.parameters()), opt_level="O2")
    for value in model[0].state_dict().values():
        value.zero_()
    assert not model[0](batch(0)[0].half()).any()


@names
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_weights_loaded_later_are_used_at_full_precision(name, opt_level, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad)
    twins.iterate(0)
    other = {key: torch.randn_like(value) for key, value in twins.plain.state_dict().items()}
    for model in (twins.model, twins.plain):
        model.load_state_dict(other)
    assert_identical(twins.model.state_dict(), other)
    twins.iterate(1)
    twins.check()


@pytest.mark.parametrize("load", [True, False])
def test_o1_uses_weights_that_change_after_an_evaluation(load):
    model, other, x = mlp(0).eval(), mlp(1).eval(), batch(0)[0]
    initialize(model)
    with torch.no_grad():
        model(x)
        if load:
            model.load_state_dict(other.state_dict())
        else:
            for mine, theirs in zip(model.parameters(), other.parameters()):
                mine.data.copy_(theirs)
        assert_identical(model(x), other(x))


@names
def test_a_module_may_go_back_to_fp32(name):
    twins = Twins(name, opt_level="O2")
    twins.iterate(0)
    twins.model.float()
    twins.plain.load_state_dict(twins.model.state_dict())
    twins.iterate(1, 2)
    twins.check()


def test_a_loss_on_the_masters_is_refused():
    twins = Twins(opt_level="O2")
    with pytest.raises(RuntimeError, match="master weight"):
        backward(next(amp.master_params(twins.optimizer)).sum(), twins.optimizer)


@names
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_groups_may_be_added_and_parameters_unfrozen(name, opt_level, combine_grad):
    model, plain = Dot(), Dot()
    ours, theirs = build(name, model.weights[:2]), build_oracle(name, plain.weights[:2])
    pairs = (model, ours), (plain, theirs)
    for net, _ in pairs:
        net.weights[0].requires_grad_(False)
    initialize(model, ours, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(6):
        for net, optimizer in pairs:
            net.zero_grad()
            if step == 0:
                optimizer.add_param_group({"params": net.weights[2], "lr": 0.2})
            net.weights[0].requires_grad_(step >= 2)
        backward(model(step, idle=[3, 4] if step < 4 else []), ours)
        plain(step, idle=[3, 4] if step < 4 else []).backward()
        for net, optimizer in pairs:
            if step == 3:  # between backward and step
                group = {"params": list(net.weights[3:]), "weight_decay": 0.5}
                optimizer.add_param_group(group)
                assert optimizer.param_groups[-1] is group
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    with pytest.raises(ValueError, match="parameter group"):
        ours.add_param_group({"params": [model.weights[0]]})
    assert len(ours.param_groups) == 3


@pytest.mark.parametrize("opt_level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_is_independent_and_works(opt_level, how, combine_grad):
    model, x = mlp(), batch(0)[0]
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level=opt_level, combine_grad=combine_grad)
    train(model, optimizer, range(2))
    if how == "pickle":
        buffer = io.BytesIO()
        torch.save(model, buffer)
        twin = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(model)
    expected = model(x)
    assert_identical(twin(x), expected)

    for value in twin.state_dict().values():  # as an EMA does
        value.zero_()
    results = []
    thread = threading.Thread(target=lambda: results.append(twin(x)))
    thread.start()
    thread.join()
    assert not results[0].any()
    assert_identical(model(x), expected)

    twin.load_state_dict(model.state_dict())
    own = build("FusedAdam", twin.parameters())
    initialize(twin, own, opt_level=opt_level)
    losses = train(twin, own, [0] * 10)
    assert losses[-1] < losses[0]
    assert_identical(model(x), expected)


class Resizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.resize = nn.Conv1d(2, 2, 1), nn.functional.interpolate

    def forward(self, x, scale=2.0):
        return self.resize(self.conv(x), scale_factor=scale)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_saved_model_runs_in_a_new_process(opt_level, tmp_path):
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh()), torch.randn(1, 2, 5)
    model.resize = nn.functional.interpolate
    initialize(model, build("AdamW", model.parameters()), opt_level=opt_level)
    with amp.disable_casts():
        torch.save((model, x, model(x).detach()), tmp_path / "model.pt")
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False)"
    assert (
        run_python("-c", f"{script}; print(m(x).allclose(y, atol=2e-3))", tmp_path / "model.pt")
        == "True\n"
    )


def test_a_data_parallel_replica_uses_its_own_weights():
    model = Resizing()
    initialize(model, opt_level="O2")
    replica = model._replicate_for_data_parallel()
    replica.conv = nn.Identity()
    assert torch.equal(replica(torch.ones(1, 2, 3)), torch.ones(1, 2, 6))


def test_forward_keeps_its_signature_and_may_be_called_directly():
    model = Resizing()
    initialize(model, opt_level="O2")
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert model.forward(x=torch.ones(1, 2, 3), scale=3.0).dtype == torch.float32


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_a_weight_finds_its_masters_state_also_after_a_load(name):
    twins = Twins(name, opt_level="O2")
    twins.iterate(0)
    weight, expected = twins.model.weights[0], twins.oracle.state[twins.plain.weights[0]]
    for _ in range(2):
        state = twins.optimizer.state
        assert weight in state
        assert state.get(weight) is state[weight]
        torch.testing.assert_close(state[weight]["exp_avg"], expected["exp_avg"])
        twins.optimizer.load_state_dict(twins.optimizer.state_dict())

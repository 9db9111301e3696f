"""What is done to a model after `initialize`: conversions, loads, edits, writes and copies."""

import copy
import inspect
import io
import itertools
import pickle
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from apex_adapt import amp
from tests.training import (
    OPTIMIZERS,
    ROOT,
    Dot,
    Twins,
    assert_identical,
    batch,
    build,
    initialize,
    mlp,
    snapshot,
    train,
)

names = pytest.mark.parametrize("name", OPTIMIZERS)


def at_o2(model, name="FusedAdam", **options):
    return initialize(model, build(name, model.parameters()), opt_level="O2", **options)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(params=[None, "swap", "overwrite"])
def conversion_mode(request):
    setter = getattr(torch.__future__, f"set_{request.param}_module_params_on_conversion", bool)
    setter(True)
    yield
    setter(False)


def evaluate_in_fp32(model):
    model.float().eval()(batch(0)[0])
    model.train().half()


def convert_data(model):
    for dtype in (torch.float32, torch.float16):
        model[3].weight.data = model[3].weight.data.to(dtype)
        model.state_dict()


ROUND_TRIPS = [
    evaluate_in_fp32,
    convert_data,
    lambda model: model.bfloat16().half(),
    lambda model: model[0].double().to("cpu", torch.float16),
    lambda model: nn.Sequential(model).float().half(),
]


@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
@pytest.mark.parametrize("convert", ROUND_TRIPS)
@pytest.mark.usefixtures("conversion_mode")
def test_a_round_trip_between_dtypes_changes_no_bit(name, convert):
    results = []
    for action in (id, convert):
        model, optimizer = at_o2(mlp(), name, combine_grad=True)
        for step in range(3):
            train(model, optimizer, [step])
            action(model)
        results.append((snapshot(model, optimizer), dict(model.named_parameters())))
    assert_identical(*results)


def test_a_module_converted_to_fp32_gets_its_masters_values():
    model, _ = at_o2(mlp())
    assert_identical(model[3].float().weight, mlp()[3].weight)


def test_a_model_converted_to_the_other_half_dtype_takes_that():
    model, _ = at_o2(mlp()[:2])
    assert model.bfloat16()(batch(0)[0]).isfinite().all()


@names
@pytest.mark.parametrize("assign", [True, False])
@pytest.mark.usefixtures("conversion_mode")
def test_every_way_of_loading_reaches_the_optimizer(name, assign):
    twins = Twins(name, opt_level="O2")
    twins.iterate(0)
    other = {key: torch.randn_like(value) for key, value in twins.plain.state_dict().items()}
    twins.model.load_state_dict(other, assign=assign)
    for weight, value in zip(twins.plain.parameters(), other.values()):
        weight.data.copy_(value)
    twins.iterate(1, 2)
    twins.check()
    assert twins.model.weights[0].dtype is torch.float16


def test_a_grown_weight_keeps_the_low_bits_of_its_old_rows():
    model, _ = at_o2(nn.Embedding(5, 4))
    before = model.state_dict()["weight"].clone()
    model.weight.data = torch.cat([model.weight.data, torch.ones(2, 4).half()])
    assert_identical(model.state_dict()["weight"], torch.cat([before, torch.ones(2, 4)]))


def wrap(model):
    model[0] = nn.Sequential(model[0])


def move_to_a_new_module(model):
    new = nn.Linear(6, 13)
    new.weight, new.bias = model[0].weight, model[0].bias
    model[0] = new


@pytest.mark.parametrize(
    "edit",
    [
        wrap,
        move_to_a_new_module,
        lambda model: prune.identity(model[0], "weight"),
        lambda model: parametrize.register_parametrization(model[0], "weight", nn.Identity()),
    ],
)
def test_masters_follow_a_weight_to_another_place(edit):
    (model, optimizer), (other, its_optimizer) = at_o2(mlp()), at_o2(mlp(1))
    edit(model), edit(other)
    train(model, optimizer, range(2))
    other.load_state_dict(model.state_dict())
    assert_identical(list(amp.master_params(its_optimizer)), list(amp.master_params(optimizer)))


@names
@pytest.mark.parametrize("group_first", [True, False])
def test_a_new_module_gets_an_error_whose_advice_works(name, group_first):
    model, optimizer = at_o2(mlp(), name)
    train(model, optimizer, [0])
    model[3] = nn.Linear(13, 3)
    expected = model[3].weight.detach().clone()
    with pytest.raises(RuntimeError, match=r"(?s)module '3'.*call amp\.initialize again"):
        model(batch(0)[0])
    actions = [
        lambda: optimizer.add_param_group({"params": model[3].parameters()}),
        lambda: initialize(model, optimizer, opt_level="O2"),
    ]
    for action in actions if group_first else actions[::-1]:
        action()
    assert_identical(optimizer.param_groups[1]["params"][0], expected)
    losses = train(model, optimizer, [0] * 20)
    assert losses[-1] < losses[0] / 2


def test_a_second_initialize_leaves_a_converted_module_alone():
    model, optimizer = at_o2(mlp())
    model[3].float()
    initialize(model, optimizer, opt_level="O2")
    assert model[3].weight.dtype is torch.float32


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, pickled])
def test_forward_is_a_bound_method_that_can_be_rewrapped(duplicate):
    model, x = duplicate(at_o2(mlp())[0]), batch(0)[0]
    expected, function = model(x), model.forward.__func__
    assert inspect.ismethod(model.forward)
    assert model.forward.__self__ is model
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    model.forward = MethodType(lambda self, x: -function(self, x), model)
    assert_identical(model(x), -expected)
    initialize(model, opt_level="O2")
    assert_identical(model(x), -expected)
    amp.reset()
    assert model.float()(x).dtype is torch.float32


def test_a_model_pickled_by_the_first_release_carries_on():
    stored = torch.load(ROOT / "tests/fixtures/o2_model_v1.pt", weights_only=False)
    model, optimizer = stored["model"], stored["optimizer"]
    torch.testing.assert_close(model(batch(0)[0]), stored["output"], atol=2e-3, rtol=0)
    assert_identical(model.state_dict()["0.weight"], stored["master"])
    initialize(model, optimizer, opt_level="O2")
    losses = train(model, optimizer, [0] * 20)
    assert losses[-1] < losses[0] / 2
    amp.reset()
    assert "forward" not in vars(model)


def fill_in_place(tensor, value):
    with torch.no_grad():
        tensor.fill_(value)


def halve_in_place(tensor):
    with torch.no_grad():
        tensor *= 0.5


@pytest.mark.parametrize("name", ["FusedSGD", "AdamW"])
@pytest.mark.parametrize("fill", [fill_in_place, lambda x, value: x.data.fill_(value)])
@pytest.mark.parametrize("halve", [halve_in_place, lambda x: x.data.mul_(0.5)])
@pytest.mark.parametrize("through", ["master_params", "param_groups", "state_dict"])
def test_a_write_to_a_weight_survives_a_later_one_to_its_master(name, fill, halve, through):
    twins = Twins(name, opt_level="O2")
    twins.iterate(0)
    twins.zero_grad()
    fill(twins.model.weights[0], 8.0), fill(twins.plain.weights[0], 8.0)
    twins.backward(1)
    masters = {
        "master_params": lambda: list(amp.master_params(twins.optimizer)),
        "param_groups": lambda: twins.optimizer.param_groups[0]["params"],
        "state_dict": lambda: list(twins.model.state_dict().values()),
    }
    halve(masters[through]()[0]), halve(twins.plain.weights[0])
    twins.step()
    twins.check()


def test_an_old_state_dicts_entry_sees_a_write_to_the_weight_after_a_forward():
    twins = Twins(opt_level="O2")
    entry = twins.model.state_dict()["weights.0"]
    twins.iterate(0, 1)
    fill_in_place(twins.model.weights[0], 8.0)
    twins.model(2)
    entry.mul_(0.5)
    twins.model(2)
    assert twins.model.weights[0].tolist() == [4] * 70


def unmastered(kind):
    model = Dot([(3,), (3,)])
    model.weights[0].requires_grad_(kind != "frozen")
    optimizer = [] if kind == "no optimizer" else build("FusedSGD", model.weights[1:])
    initialize(model, optimizer, opt_level="O3" if kind == "O3" else "O2")
    return (copy.deepcopy(model) if kind == "copy" else model), optimizer


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READERS = {
    "forward": lambda model: (model(0), model.weights[0])[1],
    "copy": lambda model: copy.deepcopy(model).weights[0],
    "copy of a part": lambda model: copy.deepcopy(model.weights)[0],
    "save": lambda model: reloaded(model).weights[0],
    "state_dict": lambda model: model.state_dict()["weights.0"],
    "float": lambda model: model.float().weights[0],
    "reset": lambda model: (amp.reset(), model.weights[0])[1],
}


@pytest.mark.parametrize("kind", ["master", "frozen", "no optimizer", "O3", "copy"])
def test_a_write_to_a_state_dicts_entry_reaches_every_reader(kind):
    for read, view in itertools.product(READERS.values(), [lambda x: x, lambda x: x.data]):
        model, _optimizer = unmastered(kind)
        view(model.state_dict()["weights.0"]).fill_(5)
        assert read(model).tolist() == [5] * 3


def test_the_fp32_entry_of_a_weight_without_low_bits_is_freed_by_the_next_forward():
    model = Dot().half()
    initialize(model, opt_level="O2")
    storage = torch.multiprocessing.reductions.StorageWeakRef(
        model.state_dict()["weights.0"].untyped_storage()
    )
    model(0)
    assert storage.expired()


@names
@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_16_bit_base_has_no_master_until_it_is_unfrozen(name, half_dtype):
    def make():
        model = Dot([(70,), (33,)])
        model.weights[0].data = model.weights[0].data.bfloat16().float()
        model.weights[0].requires_grad_(False)
        return model

    twins = Twins(name, make, enabled=False)
    base = twins.model.weights[0]
    base.data = base.data.bfloat16()
    initialize(twins.model, twins.optimizer, opt_level="O2", half_dtype=half_dtype)
    twins.iterate(0)
    assert amp.master_of(base) is base
    assert twins.model.state_dict()["weights.0"].data_ptr() == base.data_ptr()
    for model in (twins.model, twins.plain):
        model.requires_grad_(True)
    twins.iterate(1, 2)
    twins.check()


@pytest.mark.parametrize("options", [{"opt_level": "O2"}, {"combine_grad": True}])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[3:, 3:]])
def test_parameters_tied_through_data_are_refused(options, view):
    model = Dot([(4, 4), (4, 4)])
    model.weights[1].data = view(model.weights[0].data)
    with pytest.raises(RuntimeError, match=r"weights\.0 and weights\.1 .* one Parameter for both"):
        initialize(model, build("FusedSGD", model.parameters()), **options)


def test_parameters_that_only_interleave_are_accepted():
    def make():
        model = Dot([(4, 2), (4, 2)])
        for weight, columns in zip(model.weights, torch.arange(16.0).view(4, 4).chunk(2, dim=1)):
            weight.data = columns
        return model

    twins = Twins(make=make, opt_level="O2")
    twins.iterate(0, 1)
    twins.check()


def test_an_average_kept_through_state_dicts_follows_in_fp32():
    model, optimizer = at_o2(mlp(), half_dtype="bf16")
    average = copy.deepcopy(model).eval().requires_grad_(False)
    expected = snapshot(average)
    for step in range(30):
        train(model, optimizer, [step])
        entries = average.state_dict()
        for key, value in snapshot(model).items():
            entries[key].lerp_(value, 0.001)
            expected[key].lerp_(value, 0.001)
        del entries
        if step % 7 == 0:
            average(batch(0)[0])
    assert_identical(snapshot(average), expected)


@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, lambda model: model])
def test_a_model_at_o1_still_pickles_and_copies(convert):
    model, x = initialize(convert(mlp()[::2])), batch(0)[0]
    for twin in (pickled(model), copy.deepcopy(model)):
        assert_identical((twin(x), twin.state_dict()), (model(x), model.state_dict()))

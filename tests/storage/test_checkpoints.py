"""Narrow state in state dicts: as it is, in another storage, and to and from torch's."""

import copy

import pytest
import torch

from apex_adapt.optimizers import FusedAdamW, Storage
from tests.storage.narrow import (
    HALVES,
    MIXES,
    assert_same_run,
    masters,
    name_of,
    take_steps,
    through_a_file,
    trained,
    weights,
)
from tests.training import ADAM, ROOT

STORAGES = ["fp32", "16bit", "8bit", Storage(16, 8)]


def start(storage, dtype=torch.bfloat16, steps=3, **options):
    return trained("FusedAdamW", storage, dtype, steps, **ADAM, amsgrad=False, **options)


def moments(optimizer, slot):
    state = optimizer.fp32_state_dict()["state"]
    return torch.cat([entry[slot].flatten() for entry in state.values()])


def assert_near(actual, expected, share):
    assert (actual - expected).norm() <= share * expected.norm()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("storage", MIXES, ids=name_of)
@pytest.mark.parametrize("model_first", [True, False])
def test_a_resume_is_exact(storage, dtype, model_first):
    first = start(Storage(storage.master_bits, storage.moment_bits, seed=5), dtype)
    saved = through_a_file([part.state_dict() for part in first])
    second = start(storage, dtype, steps=0)
    for part, state in list(zip(second, saved))[:: 1 if model_first else -1]:
        part.load_state_dict(state)
    for _, optimizer in (first, second):
        take_steps(optimizer, 2, start=3)
    assert_same_run(first, second)


@pytest.mark.parametrize("target", STORAGES, ids=name_of)
@pytest.mark.parametrize("source", STORAGES, ids=name_of)
def test_any_storage_loads_into_any_other(source, target):
    first = start(source, master_weights=source == "fp32")
    second = start(target, steps=0, master_weights=target == "fp32")
    for part, other in zip(first, second):
        other.load_state_dict(through_a_file(part.state_dict()))
    for slot in ("exp_avg", "exp_avg_sq"):
        assert_near(moments(second[1], slot), moments(first[1], slot), 0.04)
    assert_near(masters(*second), masters(*first), 2**-8 if target == STORAGES[-1] else 2**-16)
    for _, optimizer in (first, second):
        take_steps(optimizer, 1, start=3)
    assert_near(masters(*second), masters(*first), 0.005)


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_a_run_moves_to_torchs_adamw_and_back(storage):
    model, optimizer = start(storage)
    plain = weights(torch.float32)
    plain.load_state_dict(optimizer.fp32_model_state_dict(model))
    theirs = torch.optim.AdamW(plain.parameters())
    theirs.load_state_dict(through_a_file(optimizer.fp32_state_dict()))

    def flat(module):
        return torch.cat([x.detach().flatten() for x in module.parameters()])

    before = flat(plain)
    for each in (optimizer, theirs):
        take_steps(each, 1, start=3)
    assert_near(masters(model, optimizer) - before, flat(plain) - before, 0.01)

    model, optimizer = start(storage, steps=0)
    optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    for weight, value in zip(model, plain):
        optimizer.set_fp32_weight(weight, value.detach())
    before = flat(plain)
    for each in (optimizer, theirs):
        take_steps(each, 1, start=4)
    assert_near(masters(model, optimizer) - before, flat(plain) - before, 0.05)


def test_it_survives_the_round_trip_that_accelerate_makes():
    first, second = start("8bit"), start("8bit")
    second[1].load_state_dict(second[1].state_dict())
    for _, optimizer in (first, second):
        take_steps(optimizer, 1, start=3)
    assert_same_run(first, second)


def test_a_later_format_is_refused_before_anything_changes():
    first, second = start("8bit"), start("8bit")
    saved = copy.deepcopy(start("8bit", steps=1)[1].state_dict())
    saved["param_groups"][0]["storage"]["version"] = 3
    with pytest.raises(ValueError, match="Upgrade apex-adapt"):
        second[1].load_state_dict(saved)
    assert_same_run(first, second)


def cast(name, dtype):
    return lambda entry: entry.update({name: entry[name].view(dtype)})


@pytest.mark.parametrize("target", ["fp32", "8bit"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entry: entry["exp_avg_sq_scales"][0].fill_(torch.inf), "holds inf"),
        (lambda entry: entry["exp_avg_scales"][0].fill_(1e37), "has a scale that"),
        (lambda entry: entry["exp_avg_scales"][0].fill_(-1), "has a scale that"),
        (lambda entry: entry["exp_avg_scales"][0].view(torch.int32).fill_(-(2**30) + 250), "scale"),
        (cast("exp_avg_sq_codes", torch.int8), "needs torch.uint8"),
        (cast("exp_avg_codes", torch.uint8), "needs torch.int8"),
        (cast("exp_avg_scales", torch.int32), "needs float32"),
        (lambda entry: entry.update(exp_avg=entry.pop("exp_avg_codes")), "has no scales"),
    ],
)
def test_damaged_state_is_refused_before_anything_changes(damage, message, target):
    saved, (first, second) = through_a_file(start("8bit")[1].state_dict()), map(start, [target] * 2)
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        second[1].load_state_dict(saved)
    assert_same_run(first, second)


@pytest.mark.parametrize(
    ("version", "case"),
    [
        *((1, case) for case in ("16bit bfloat16", "8bit bfloat16", "8bit float16")),
        (2, "8bit bfloat16"),
    ],
)
def test_each_version_still_means_the_same_values(version, case):
    """Beside each state dict, the file has the fp32 values that it decoded to when it was made."""
    saved = torch.load(ROOT / f"tests/fixtures/narrow_state_v{version}.pt", weights_only=True)[case]
    storage, dtype = case.split()
    model = weights(getattr(torch, dtype), [x.shape for x in saved["model"].values()])
    for param, value in zip(model, saved["model"].values()):
        param.data = torch.empty_like(value)  # in its memory format
    optimizer = FusedAdamW(model.parameters(), storage=storage)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    decoded = optimizer.fp32_model_state_dict(model), optimizer.fp32_state_dict()["state"]
    torch.testing.assert_close(decoded, saved["decoded"], rtol=0, atol=0)
    assert optimizer.storage.seed == 7

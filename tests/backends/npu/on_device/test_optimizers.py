"""Every rule on the NPU, where it runs on whole flat buffers."""

from collections import Counter

import pytest
import torch

from apex_adapt.optimizers import FusedMuon, Rule
from tests.backends.npu import launches
from tests.backends.npu.on_device.twins import FACTS, Dot, later_generations_only
from tests.optimizers import on_devices
from tests.optimizers.outside import AdEMAMix, optimizer_of
from tests.optimizers.pairs import KINDS, ONE_PER_RULE, step_half_parameters, train_beside_oracle
from tests.training import backward, initialize


@pytest.mark.parametrize("rule", [*ONE_PER_RULE, "lamb_as_adam"])
def test_it_matches_its_oracle_under_amp(rule):
    train_beside_oracle(rule, "npu", steps=5, opt_level="O2")


@later_generations_only
@pytest.mark.parametrize("rule", ["lamb", "novograd_max", "adamp"])
def test_bfloat16_parameters_are_rounded_once(rule):
    step_half_parameters(rule, torch.bfloat16, "npu")


@pytest.mark.skipif("910B" not in FACTS.get("chip", "") or not FACTS["bfloat16"], reason="for A2")
@pytest.mark.parametrize("rule", [rule for rule in ONE_PER_RULE if rule != "adamp"])
def test_only_per_tensor_norms_take_more_launches_for_more_tensors(rule, simulated):
    few, many = (launches.ours(count, "O2", build=KINDS[rule].ours)[0] for count in (4, 40))
    more = Counter(many.launches) - Counter(few.launches)
    assert sum(more.values()) <= {"lamb": 2, "novograd": 1}.get(rule, 0), more
    assert many.syncs == 1


def test_muon_and_a_rule_from_outside_match_their_oracles():
    on_devices.check_muon("npu", torch.float32, 2e-5)
    on_devices.check_muon("npu", None, 5e-3)
    on_devices.check_ademamix("npu")


def test_the_weight_average_ignores_a_skipped_step():
    on_devices.check_ema("npu")


def test_a_rule_from_outside_leaves_the_padding_of_flat_buffers_zero():
    def add_one(params, grads, state, step, group):
        calls.append(len(params))
        torch._foreach_add_(params, 1)

    calls, model = [], Dot([(3,), (5,)]).to("npu")
    optimizer = optimizer_of(Rule("add_one", (), update=add_one), model.parameters())
    initialize(model, optimizer, opt_level="O1")
    backward(model(0), optimizer)
    optimizer.step()
    flat = next(x for x in optimizer.get_optimizer_combined_params() if x is not None)
    assert calls == [1]
    assert flat.cpu().count_nonzero() == 8 < len(flat)


@later_generations_only
@pytest.mark.parametrize("name", ["muon", "outside"])
def test_a_rule_in_torch_takes_no_more_launches_for_more_tensors(name, simulated):
    def muon(params, **options):
        params = list(params)
        groups = [{"params": params[::2]}, {"params": params[1::2], "algorithm": "adamw"}]
        return FusedMuon(groups, **options)

    build = {"muon": muon, "outside": AdEMAMix}[name]
    few, many = (launches.ours(count, "O2", build=build)[0] for count in (8, 40))
    assert Counter(many.launches) == Counter(few.launches)
    assert many.syncs == 1

"""The rules that torch lacks, against other people's implementations."""

import copy
import os
from functools import partial

import pytest
import torch

from apex_adapt import optimizers as fused
from benchmarks.peers import published
from tests.optimizers.pairs import CENTERED, LION, Kind, Pair
from tests.training import ADAM

pytestmark = [
    pytest.mark.usefixtures("each_backend"),
    pytest.mark.filterwarnings("ignore:This overload of"),
]

SHAPES = [(70,), (3, 40), (5, 7), (2, 3, 5), (300,), (4, 60), (1, 9)]
BERT = {"lr": 0.01, "b1": 0.8, "b2": 0.9, "e": 1e-3, "weight_decay": 0.1, "max_grad_norm": -1}
BERT.update(warmup=0.3, t_total=10)
ADAMP = {**ADAM, "delta": 1.4, "wd_ratio": 0.3}
TIMM_LAMB, TIMM_ADAMP = "timm.optim.lamb.Lamb", "timm.optim.adamp.AdamP"
BERT_ADAM = "pytorch_pretrained_bert.optimization.BertAdam"


def peer(path):
    try:
        return published(path)
    except (ModuleNotFoundError, TypeError) as error:  # the latter on a Python too old for it
        if os.environ.get("CI") and isinstance(error, ModuleNotFoundError):
            raise
        pytest.skip(str(error))


def pair_with(ours, path, shared, our_options, their_options):
    kind = Kind(
        partial(ours, **shared, **our_options), partial(peer(path), **shared, **their_options)
    )
    return Pair(kind, [torch.randn(shape) for shape in SHAPES])


@pytest.mark.parametrize(
    "arguments",
    [
        (fused.FusedLAMB, TIMM_LAMB, {**ADAM, "max_grad_norm": 3.0}, {}, {}),
        (
            fused.FusedMixedPrecisionLamb,
            TIMM_LAMB,
            {**ADAM, "grad_averaging": False, "bias_correction": False},
            {"use_nvlamb": True},
            {"always_adapt": True},
        ),
        (fused.NpuFusedLamb, "torch_optimizer.lamb.Lamb", ADAM, {}, {}),
        (fused.Lamb, "torch_optimizer.lamb.Lamb", {**ADAM, "adam": True}, {}, {}),
        (
            fused.FusedNovoGrad,
            "timm.optim.nvnovograd.NvNovoGrad",
            {**ADAM, "grad_averaging": True},
            {"reg_inside_moment": True, "bias_correction": False},
            {},
        ),
        (fused.FusedAdamP, "torch_optimizer.adamp.AdamP", ADAMP, {}, {}),
        (fused.FusedAdamP, TIMM_ADAMP, {**ADAMP, "nesterov": True, "eps": 1e-8}, {}, {}),
        (fused.FusedBertAdam, BERT_ADAM, BERT, {}, {}),
        (fused.FusedBertAdam, BERT_ADAM, {**BERT, "schedule": "warmup_constant"}, {}, {}),
    ],
    ids=lambda arguments: arguments[0].__name__,
)
def test_it_matches_the_published_optimizer(arguments):
    pair = pair_with(*arguments)
    pair.step(9)
    pair.check()


@pytest.mark.parametrize("lr_in_momentum", [True, False])
def test_rmsprop_tf_matches_timms_from_a_start_at_zero(lr_in_momentum):
    options = {**CENTERED, "lr_in_momentum": lr_in_momentum}
    pair = pair_with(fused.FusedRMSpropTF, "timm.optim.rmsprop_tf.RMSpropTF", options, {}, {})
    for param in pair.exact:
        slots = "square_avg", "momentum_buffer", "grad_avg"
        pair.theirs.state[param] = {slot: torch.zeros_like(param) for slot in slots}
        pair.theirs.state[param]["step"] = torch.zeros(())
    for _ in range(6):
        pair.step()
        for group in pair.ours.param_groups + pair.theirs.param_groups:
            group["lr"] *= 0.7
    pair.check()


@pytest.mark.parametrize("adam", [False, True])
def test_lamb_records_its_norms_and_keeps_them_through_idle_and_skipped_steps(adam):
    pair = pair_with(fused.Lamb, "torch_optimizer.lamb.Lamb", {**ADAM, "adam": adam}, {}, {})
    pair.step(2)
    pair.step(idle=[1])
    pair.fill()
    pair.ours.found_inf = torch.ones(())
    pair.ours.step()
    for param, exact in zip(pair.params, pair.exact):
        for name in ("weight_norm", "adam_norm", "trust_ratio"):
            expected = float(pair.theirs.state[exact][name])
            assert float(pair.ours.state[param][name]) == pytest.approx(expected, rel=1e-5)


def test_lion_matches_lion_pytorch_and_trades_checkpoints_with_it():
    pair = pair_with(fused.FusedLion, "lion_pytorch.lion_pytorch.Lion", LION, {}, {})
    pair.step(4)
    ours, theirs = copy.deepcopy([pair.ours.state_dict(), pair.theirs.state_dict()])
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(4)
    pair.check()

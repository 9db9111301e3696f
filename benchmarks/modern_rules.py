"""Muon and the weight average beside torch's, and a loss curve with Muon."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

import apex_adapt
from apex_adapt._bench.timing import interleave, timed
from apex_adapt._bench.update import DISTILGPT2, SMALL_TENSORS, parameters
from apex_adapt.optimizers import FusedAdamW, FusedMuon, FusedOptimizer, WeightEMA, muon_groups
from examples import text, tiny_lm

from .curves import train_in_bf16
from .optimizers import with_gradients
from .results import Row

_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
_MATMULS = ("aten::bmm", "aten::baddbmm")


def muon() -> Iterator[Row]:
    """Muon's step.

    Beside `torch.optim.Muon`, on the same fp32 tensors, as the median of interleaved steps. For
    the fp32 rows, torch's cast to bf16 is replaced by a copy. The share of matmuls is that of the
    calls of `bmm` and `baddbmm` in one more step, from `torch.profiler`.
    """
    cases = {
        "distilgpt2's 24 matrices": (_BLOCK * 6, 3),
        "200 of 128 x 128": ([(128, 128)] * 200, 15),
    }
    for case, (shapes, rounds) in cases.items():
        params = with_gradients(shapes)
        for name, dtype in (("default", None), ("fp32", torch.float32)):
            ours, theirs = FusedMuon(params, ns_dtype=dtype), torch.optim.Muon(params)
            with ExitStack() as patches:
                if dtype:
                    patches.enter_context(mock.patch.object(Tensor, "bfloat16", Tensor.clone))
                trials = {"ours": timed(ours.step), "torch": timed(theirs.step)}
                times = interleave(trials, rounds, warmup=1)
            figures = _against_torch(times)
            if params[0].is_cpu:
                figures["In matmuls (%)"] = 100 * _share_of_matmuls(ours)
            yield Row(f"{case}, {name} products", figures)


def _share_of_matmuls(optimizer: torch.optim.Optimizer) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds = timed(optimizer.step)()
    events = profile.key_averages()
    return sum(x.cpu_time_total for x in events if x.key in _MATMULS) / 1e6 / seconds


def weight_ema() -> Iterator[Row]:
    """An update of the weights' moving average.

    `WeightEMA.update` beside the function from torch's `get_ema_multi_avg_fn`, which is handed
    ready lists of fp32 tensors. The median of interleaved updates.
    """
    for case, shapes in {"distilgpt2's shapes": DISTILGPT2, "2,000 tensors": SMALL_TENSORS}.items():
        model = parameters(shapes)
        weights = [weight.detach() for weight in model.parameters()]
        averages = [weight.clone() for weight in weights]
        theirs = partial(get_ema_multi_avg_fn(0.999), averages, weights, None)
        trials = {"ours": timed(WeightEMA(model, 0.999).update), "torch": timed(theirs)}
        yield Row(case, _against_torch(interleave(trials, rounds=31)))


def muon_loss() -> Iterator[Row]:
    """A small transformer's loss with Muon and with AdamW.

    2 layers of width 128 learn the bytes of Python's language reference, in 600 steps of 16 windows
    of 64, at O2 in bf16, with a clip to 1 and a rate that falls linearly to 0. Each optimizer runs
    at four rates, from the same weights and on the same batches. Muon has
    `adjust_lr_fn="match_rms_adamw"`. A figure is the mean training loss of 50 steps, of one seed.
    """
    for lr in (1e-3, 3e-3, 1e-2, 3e-2):
        for name in ("AdamW", "Muon"):
            means = torch.tensor(_losses(name, lr, steps=600)).view(-1, 50).mean(1).tolist()
            ends = (50, 100, 200, 300, 400, 500, 600)
            yield Row(f"{name}, lr={lr:g}", {f"Step {end}": means[end // 50 - 1] for end in ends})


def _losses(name: str, lr: float, steps: int) -> list[float]:
    torch.manual_seed(0)
    model = tiny_lm.TinyLM(width=128, layers=2).to(apex_adapt.device())
    optimizer: FusedOptimizer = FusedAdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0.1)
    if name == "Muon":
        groups = muon_groups(model)
        optimizer = FusedMuon(groups, lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    windows = text.Windows(tiny_lm.as_bytes(text.read_text(None)), 16, model.context)
    return train_in_bf16(model, optimizer, windows, steps)


def _against_torch(times: dict[str, float]) -> dict[str, float]:
    ours, theirs = times["ours"], times["torch"]
    return {"Ours (ms)": ours * 1e3, "torch (ms)": theirs * 1e3, "Times as fast": theirs / ours}

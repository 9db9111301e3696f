"""Each rule's `step()` beside every form of its fastest peers, in fp32 and without amp.

The rules that torch lacks need the packages of peers.txt, and DeepSpeed's CPU Adam joins in where
it is installed.
"""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import warnings
from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, optim

from apex_adapt import optimizers as fused
from apex_adapt._bench.timing import interleave, timed
from apex_adapt._bench.update import DISTILGPT2, SMALL_TENSORS, Shapes, parameters

from .memory import added_peak
from .peers import published
from .results import Row

Build = Callable[..., Any]


class Race(NamedTuple):
    ours: Build
    peer: Build | str  # torch's class, or the path of another package's
    options: dict[str, Any] = {}  # noqa: RUF012


RACES = {
    "Adam": Race(fused.NpuFusedAdam, optim.Adam),
    "AdamW": Race(fused.FusedAdam, optim.AdamW),
    "AMSGrad": Race(fused.FusedAdamW, optim.AdamW, {"amsgrad": True}),
    "SGD": Race(fused.FusedSGD, optim.SGD, {"momentum": 0.9}),
    "Adagrad": Race(fused.FusedAdagrad, optim.Adagrad),
    "Adadelta": Race(fused.FusedAdadelta, optim.Adadelta),
    "RMSprop": Race(fused.FusedRMSprop, optim.RMSprop),
    "RMSpropTF": Race(fused.FusedRMSpropTF, "timm.optim.rmsprop_tf.RMSpropTF", {"momentum": 0.9}),
    "LAMB": Race(fused.FusedLAMB, "timm.optim.lamb.Lamb"),
    "Ascend's LAMB": Race(fused.NpuFusedLamb, "torch_optimizer.lamb.Lamb"),
    "NovoGrad": Race(fused.FusedNovoGrad, "timm.optim.nvnovograd.NvNovoGrad"),
    "AdamP": Race(fused.FusedAdamP, "timm.optim.adamp.AdamP"),
    "Lion": Race(fused.FusedLion, "lion_pytorch.lion_pytorch.Lion"),
    "BertAdam": Race(
        fused.FusedBertAdam,
        "pytorch_pretrained_bert.optimization.BertAdam",
        {"max_grad_norm": -1, "t_total": 10**6},
    ),
}


def can_fuse(build: Build) -> bool:
    """Whether this torch has the fused form on this device."""
    try:
        build(with_gradients([(1,)]), lr=0.1, fused=True).step()
    except RuntimeError:
        return False
    return True


def peers(name: str, on_cpu: bool) -> dict[str, Build]:
    peer = RACES[name].peer
    package = peer.split(".")[0] if isinstance(peer, str) else "torch"
    build = published(peer) if isinstance(peer, str) else peer
    takes = inspect.signature(build).parameters
    forms: dict[str, Build] = {package: build}
    if "fused" in takes and can_fuse(build):
        forms = {"torch fused": partial(build, fused=True)}
    elif "foreach" in takes:
        forms = {package: partial(build, foreach=False)}
        forms[f"{package} foreach"] = partial(build, foreach=True)
    if name == "AdamW" and on_cpu and importlib.util.find_spec("deepspeed"):
        forms["DeepSpeed"] = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    return forms


def with_gradients(shapes: Shapes) -> list[Tensor]:
    params: list[Tensor] = list(parameters(shapes).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def build_on(params: Sequence[Tensor], build: Build, name: str) -> Any:
    return build(params, lr=1e-4, weight_decay=0.01, **RACES[name].options)


def rules_large() -> Iterator[Row]:
    """Each optimizer's step on distilgpt2's shapes.

    82M fp32 parameters, without amp, as the median of interleaved steps. The peer is torch's
    `fused=True` where that exists, and otherwise the fastest form of the published class. The rules
    that torch fuses move the same bytes as ours, so they about tie. The other peers spend much of
    their time faulting in temporaries, so those ratios depend on the allocator's state.
    """
    yield from races(DISTILGPT2, seconds=2)


def rules_small() -> Iterator[Row]:
    """Each optimizer's step on 2,000 tensors of 512 elements.

    As for distilgpt2's shapes. Our step is bound by cache misses in reading each tensor's address
    and version, so it suffers most from other load.
    """
    yield from races(SMALL_TENSORS, seconds=1)


def rules_memory() -> Iterator[Row]:
    """What an optimizer's step adds to the peak resident size.

    The second step, on a CPU, with distilgpt2's 312 MiB of fp32 weights.
    """
    params = with_gradients(DISTILGPT2)
    for name, race in RACES.items():
        step = build_on(params, race.ours, name).step
        step()
        yield Row(name, {"Added (MiB)": added_peak(step)})


def races(shapes: Shapes, seconds: float) -> Iterator[Row]:
    """All step the same tensors, each with state of its own, for at least 5 rounds."""
    warnings.filterwarnings("ignore", "This overload of")  # from the older peers
    params = with_gradients(shapes)
    for name, race in RACES.items():
        try:
            builds = {"ours": race.ours, **peers(name, params[0].is_cpu)}
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, as {error}")
            continue
        trials = {who: timed(build_on(params, build, name).step) for who, build in builds.items()}
        one_round = sum(interleave(trials, rounds=1, warmup=1).values())
        rounds = min(max(int(seconds / one_round), 5), 51)
        yield against_fastest(name, interleave(trials, rounds, warmup=0))
    yield clipping(params)


def clipping(params: Sequence[Tensor]) -> Row:
    limits = (0.99**step for step in itertools.count())  # so that every call has to clip
    forms: dict[str, Build] = {
        "ours": fused.clip_grad_norm_,
        "torch": partial(torch.nn.utils.clip_grad_norm_, foreach=False),
        "torch foreach": partial(torch.nn.utils.clip_grad_norm_, foreach=True),
    }

    def call(clip: Build) -> None:
        clip(params, next(limits))

    times = interleave({who: timed(partial(call, clip)) for who, clip in forms.items()}, rounds=15)
    return against_fastest("clip_grad_norm_", times)


def against_fastest(case: str, seconds: dict[str, float]) -> Row:
    peer = min(seconds.keys() - {"ours"}, key=seconds.__getitem__)
    ours, theirs = seconds["ours"], seconds[peer]
    figures: dict[str, float | str] = {"Ours (ms)": ours * 1e3, "Fastest peer": peer}
    return Row(case, {**figures, "Peer (ms)": theirs * 1e3, "Times as fast": theirs / ours})

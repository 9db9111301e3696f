"""The fused layers, forward plus backward, beside the same maths in eager and compiled torch."""

from __future__ import annotations

import ctypes
import math
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import apex_adapt
from apex_adapt import layers as fused
from apex_adapt._bench.timing import Trial, interleave, timed
from apex_adapt.dispatch._runtime import runtime

from .memory import megabytes
from .results import Row


class Case(NamedTuple):
    ours: Callable[..., Any]  # returns a tensor, or a tuple of them
    stock: Callable[..., Any]
    inputs: Sequence[Tensor]
    passes: float  # how often forward and backward must move the first input's bytes


def random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=apex_adapt.device()).to(dtype).requires_grad_()


def layer_norm(dtype: torch.dtype, rows: int, width: int) -> Case:
    return Case(
        lambda x, weight, bias: fused.fused_layer_norm_affine(x, weight, bias, width, 1e-5),
        lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias, 1e-5),
        [random(dtype, rows, width), random(dtype, width), random(dtype, width)],
        passes=5,
    )


def rms_norm(dtype: torch.dtype, rows: int, width: int) -> Case:
    return Case(
        lambda x, weight: fused.fused_rms_norm_affine(x, weight, width, 1e-5),
        lambda x, weight: F.rms_norm(x, (width,), weight, 1e-5),
        [random(dtype, rows, width), random(dtype, width)],
        passes=5,
    )


def rotary(dtype: torch.dtype, *shape: int) -> Case:
    def stock(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    cos, sin = random(dtype, 2, shape[0], 1, 1, shape[3]).detach()
    ours = partial(fused.fused_apply_rotary_pos_emb_cached, cos_=cos, sin_=sin)
    return Case(ours, stock, [random(dtype, *shape)], passes=4)


def masked_softmax(dtype: torch.dtype, *shape: int) -> Case:
    mask = random(torch.float32, shape[0], 1, *shape[2:]) > 1
    return Case(
        lambda x: fused.scaled_masked_softmax(x, mask, 0.125),
        lambda x: (x * 0.125).masked_fill_(mask, -math.inf).softmax(-1),
        [random(dtype, *shape)],
        passes=5,
    )


def causal_softmax(dtype: torch.dtype, *shape: int) -> Case:
    future = torch.ones(shape[2:], dtype=torch.bool, device=apex_adapt.device()).triu(1)
    return Case(
        lambda x: fused.scaled_upper_triang_masked_softmax(x, None, 0.125),
        lambda x: (x * 0.125).masked_fill_(future, -math.inf).softmax(-1),
        [random(dtype, *shape)],
        passes=3.5,
    )


def cross_entropy(dtype: torch.dtype, rows: int, classes: int) -> Case:
    labels = torch.randint(classes, (rows,), device=apex_adapt.device())
    return Case(
        lambda x: fused.softmax_cross_entropy(x, labels, 0.1),
        lambda x: F.cross_entropy(x, labels, reduction="none", label_smoothing=0.1),
        [random(dtype, rows, classes)],
        passes=3,
    )


def bias_gelu(dtype: torch.dtype, rows: int, width: int) -> Case:
    return Case(
        lambda x, bias: fused.fused_bias_activation(x, bias, "gelu"),
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
        [random(dtype, rows, width), random(dtype, width)],
        passes=5,
    )


def swiglu(dtype: torch.dtype, rows: int, width: int) -> Case:
    inputs = [random(dtype, rows, width), random(dtype, rows, width)]
    return Case(fused.swiglu, lambda gate, up: F.silu(gate) * up, inputs, passes=8)


def geglu(dtype: torch.dtype, rows: int, width: int) -> Case:
    inputs = [random(dtype, rows, width), random(dtype, rows, width)]
    return Case(
        fused.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up, inputs, passes=8
    )


def add_rms_norm(dtype: torch.dtype, rows: int, width: int) -> Case:
    def stock(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, (width,), weight, 1e-6), total

    inputs = [random(dtype, rows, width), random(dtype, rows, width), random(dtype, width)]
    return Case(fused.fused_add_rms_norm, stock, inputs, passes=8)


def rotary_qk(dtype: torch.dtype, batch: int, tokens: int, heads: int, channels: int) -> Case:
    """With a quarter as many heads of keys."""

    def stock(*inputs: Tensor) -> tuple[Tensor, ...]:
        turned = (torch.cat([-x[..., half:], x[..., :half]], -1) for x in inputs)
        return tuple(x * cos[:, None] + t * sin[:, None] for x, t in zip(inputs, turned))

    half, (cos, sin) = channels // 2, random(dtype, 2, 1, tokens, channels).detach()
    inputs = [
        random(dtype, batch, tokens, n, channels).transpose(1, 2) for n in (heads, heads // 4)
    ]
    return Case(partial(fused.apply_rotary_pos_emb, cos=cos, sin=sin), stock, inputs, passes=5)


# Each case's shape on a CPU, on an accelerator with 20 GB, and where only the host's time counts.
SHAPES: Sequence[tuple[Callable[..., Case], Sequence[int], Sequence[int], Sequence[int]]] = (
    (layer_norm, (4096, 768), (131072, 1024), (8, 768)),
    (layer_norm, (1024, 4096), (32768, 4096), ()),
    (rms_norm, (4096, 768), (131072, 1024), (8, 768)),
    (rms_norm, (1024, 4096), (32768, 4096), ()),
    (rotary, (512, 8, 12, 64), (4096, 8, 32, 128), (2, 1, 12, 64)),
    (masked_softmax, (2, 12, 512, 512), (8, 16, 1024, 1024), (1, 2, 32, 32)),
    (causal_softmax, (2, 12, 512, 512), (2, 16, 2048, 2048), ()),
    (cross_entropy, (256, 50257), (4096, 50257), (8, 1000)),
    (bias_gelu, (2048, 3072), (32768, 4096), (8, 768)),
    (swiglu, (2048, 2048), (16384, 4096), (8, 768)),
    (geglu, (2048, 2048), (16384, 4096), ()),
    (add_rms_norm, (4096, 768), (16384, 4096), (8, 768)),
    (rotary_qk, (8, 512, 12, 64), (8, 4096, 32, 128), (1, 2, 12, 64)),
)


def trial(function: Callable[..., Any], inputs: Sequence[Tensor], repeats: int) -> Trial:
    """As within a model, repeats share one backward, and a queue can hide the host's time."""

    def results_of(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        result = function(*arguments)
        return [result] if isinstance(result, Tensor) else result

    dys = [torch.randn_like(y) for y in results_of(inputs)]
    leaves = [[x.detach().requires_grad_() for x in inputs] for _ in range(repeats)]

    def run() -> None:
        results = [y for own in leaves for y in results_of(own)]
        torch.autograd.grad(results, [x for own in leaves for x in own], dys * repeats)

    return timed(run)


def compare(with_compiler: bool) -> Iterator[Row]:
    on_cpu = apex_adapt.device().type == "cpu"
    half = torch.bfloat16 if runtime().profile.supports_bfloat16 else torch.float16
    repeats = 1 if on_cpu else 8
    for make, cpu_shape, accelerator_shape, _ in SHAPES:
        for dtype in (torch.float32, half):
            shape = cpu_shape if on_cpu else accelerator_shape
            case = make(dtype, *shape)
            source, target = case.inputs[0].detach(), torch.empty_like(case.inputs[0])
            trials = {
                "ours": trial(case.ours, case.inputs, repeats),
                "Eager": trial(case.stock, case.inputs, repeats),
                "copy": timed(partial(copy, source, target, repeats)),
            }
            if with_compiler:
                torch.compiler.reset()
                compiled = torch.compile(case.stock, dynamic=False)
                trials["Compiled"] = trial(compiled, case.inputs, repeats)
            times = interleave(trials, rounds=21 if on_cpu else 7)
            ours, copied = times.pop("ours"), times.pop("copy")
            figures = {
                "Ours (ms)": ours / repeats * 1e3,
                **{f"{name} (x ours)": time / ours for name, time in times.items()},
                "Of a copy's bandwidth (%)": round(100 * case.passes / ours / (2 / copied)),
            }
            yield Row(f"{make.__name__} {list(shape)} {str(dtype)[6:]}", figures)


def copy(source: Tensor, target: Tensor, repeats: int) -> None:
    for _ in range(repeats):
        target.copy_(source)


def layers() -> Iterator[Row]:
    """Each fused layer against eager torch.

    Forward plus backward, as medians of interleaved runs. The bandwidth counts the bytes that the
    layer must move, and is a share of a plain copy's in the same run.
    """
    return compare(with_compiler=False)


def layers_compiled() -> Iterator[Row]:
    """Each fused layer against eager and compiled torch.

    Forward plus backward, as medians of interleaved runs. On a CPU, glibc returns large tensors to
    the system on some calls and not on others, which moves every contender's time from run to run.
    """
    return compare(with_compiler=True)


def layer_calls() -> Iterator[Row]:
    """The host's time for a tiny layer.

    Forward plus backward in fp32, where the kernels themselves take almost no time.
    """
    for make, _, _, shape in filter(lambda entry: entry[3], SHAPES):
        case = make(torch.float32, *shape)
        contenders = {"Ours (us)": case.ours, "Eager (us)": case.stock}
        trials = {name: trial(f, case.inputs, 20) for name, f in contenders.items()}
        times = interleave(trials, rounds=51)
        yield Row(f"{make.__name__} {list(shape)}", {k: t / 20 * 1e6 for k, t in times.items()})


def peak_memory(run: Callable[[], object]) -> float:
    """The most MiB that `run` holds at once. On a CPU, that is of the process's resident pages."""
    device = apex_adapt.device()
    if device.type == "cpu":
        ctypes.CDLL(None).malloc_trim(0)  # or pages that are free but resident would not count
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        before = megabytes("VmRSS")
        run()
        return megabytes("VmHWM") - before
    allocator = getattr(torch, device.type)
    allocator.reset_peak_memory_stats()
    before = allocator.memory_allocated()
    run()
    return (allocator.max_memory_allocated() - before) / 2**20


def cross_entropy_memory() -> Iterator[Row]:
    """The memory of cross entropy.

    The peak of forward plus backward beyond the fp32 logits. It includes their gradient.
    """
    case = cross_entropy(torch.float32, 1024, 50000)

    def peak(function: Callable[..., Tensor]) -> float:
        return peak_memory(lambda: torch.autograd.grad(function(*case.inputs).sum(), case.inputs))

    figures = {"Ours (MiB)": peak(case.ours), "Eager (MiB)": peak(case.stock)}
    yield Row(f"[1024, 50000], logits of {case.inputs[0].nbytes / 2**20:.0f} MiB", figures)

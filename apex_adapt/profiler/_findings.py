"""What a trace shows, in plain words, with what to do about it."""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterator, NamedTuple, Sequence

from ..dispatch.rules import RULES
from ._records import FP16_MAX, NO_MODULE, OPTIMIZER, Fault, Op, Trace
from ._totals import amount, busy_ns, count, duration, listing, percent, totals

_HALVES = ("fp16", "bf16")
_CAST_SHARE = 0.03
_BUSY_SHARE = 0.7
_HALF_SPEEDUP = 1.2


class Finding(NamedTuple):
    kind: str
    title: str
    detail: str
    remedy: str


def findings(trace: Trace) -> list[Finding]:
    """Faults come first, and the rest by the time at stake."""
    checks = (_fp32_matmuls, _slow_half, _misfits, _casts, _syncs, _unfused_optimizer, _idle)
    timed = sorted((found for check in checks for found in check(trace)), key=lambda x: -x[0])
    return [*_faults(trace), *_underflow(trace), *(finding for _, finding in timed)]


_Timed = Iterator["tuple[float, Finding]"]


def _share(trace: Trace, ops: Sequence[Op]) -> str:
    return percent(busy_ns(ops) / max(busy_ns(trace.ops), 1))


def _modules(trace: Trace, ops: Sequence[Op]) -> str:
    return listing(total.example.module for total in totals(trace, lambda op: op.module, ops))


def _matmuls(trace: Trace, dtypes: Sequence[str]) -> list[Op]:
    return [op for op in trace.ops if op.kind == "matmul" and op.dtype in dtypes and op.time_ns]


def _fp32_matmuls(trace: Trace) -> _Timed:
    ops, limits = _matmuls(trace, ["fp32"]), dict(trace.limits)
    if not ops:
        return
    detail = f"They ran in {_modules(trace, ops)}."
    remedy = "Use opt_level O1 or O2."
    if _matmuls(trace, _HALVES):
        remedy = "Look there for .float(), disable_casts, or a function registered as float."
    half = max(set(_HALVES) & set(limits), key=limits.__getitem__, default=None)
    if half and "fp32" in limits:
        speedup = limits[half] / limits["fp32"]
        detail += f" This device multiplies {half} {speedup:.2g} times as fast as fp32."
        if speedup < _HALF_SPEEDUP:
            remedy = f"{half} would not help on this device. On one with matmul units: {remedy}"
    title = f"Matmuls in fp32 take {_share(trace, ops)} of the time"
    yield busy_ns(ops), Finding("fp32_matmul", title, detail, remedy)


def _slow_half(trace: Trace) -> _Timed:
    limits = dict(trace.limits)
    for half in _HALVES:
        ops = _matmuls(trace, [half])
        if ops and {half, "fp32"} <= set(limits) and limits[half] < _HALF_SPEEDUP * limits["fp32"]:
            rates = (amount(limits[dtype], "FLOP/s") for dtype in (half, "fp32"))
            yield (
                busy_ns(ops),
                Finding(
                    "slow_half",
                    f"This device is no faster in {half}",
                    "Its matmuls reach {} in that dtype, and {} in fp32.".format(*rates),
                    "Expect it to save only memory here, or try the other half_dtype.",
                ),
            )


def _misfits(trace: Trace) -> _Timed:
    multiple, matmuls = trace.matmul_multiple, _matmuls(trace, _HALVES)
    odd = {sizes: _odd_sizes(sizes, multiple) for sizes in {op.sizes for op in matmuls}}
    ops = [op for op in matmuls if odd[op.sizes]]
    if ops:
        worst = totals(trace, lambda op: op.module, ops)
        places = (f"{x.example.module} ({', '.join(odd[x.example.sizes])})" for x in worst)
        yield (
            busy_ns(ops),
            Finding(
                "misaligned",
                f"Matmuls of awkward sizes take {_share(trace, ops)} of the time",
                f"They miss the tensor or cube cores' fast path in {listing(places)}.",
                f"Pad those sizes, such as a vocabulary, to a multiple of {multiple}.",
            ),
        )


def _odd_sizes(sizes: str, multiple: int) -> list[str]:
    """Of a convolution only the channels count, and of attention the head size."""
    names = "CK" if ",g=" in sizes else "MNKD"
    pairs = re.findall(rf"\b([{names}])=(\d{{1,18}})\b", sizes)
    return [f"{name}={size}" for name, size in pairs if int(size) % multiple]


def _casts(trace: Trace) -> _Timed:
    ops = [op for op in trace.ops if op.kind == "cast"]
    if busy_ns(ops) > _CAST_SHARE * busy_ns(trace.ops):
        moved = amount(sum(op.bytes for op in ops), "B")
        yield (
            busy_ns(ops),
            Finding(
                "casts",
                f"Casts take {_share(trace, ops)} of the time",
                f"{count(len(ops), 'cast')} moved {moved}, in {_modules(trace, ops)}.",
                "O1 casts the weights in every forward, and O2 keeps them in half. The fused "
                "norms and SoftmaxCrossEntropyLoss take half inputs as they are.",
            ),
        )


def _syncs(trace: Trace) -> _Timed:
    if trace.kernels:
        ops = [op for op in trace.ops if op.wait_ns]
        waited = sum(op.wait_ns for op in ops)
        title = f"The host waited for the device {count(len(ops), 'time')}"
        effect = f"It waited {duration(waited)}, and after each wait the device has nothing to do."
    else:
        ops = [op for op in trace.ops if op.kind == "read" and _would_sync(op)]
        waited, title = 0, f"The host read a tensor's value {count(len(ops), 'time')}"
        effect = "That is free on a CPU. On an accelerator each read is a host sync."
    if ops:
        where = listing(place for place, _ in Counter(map(_place_of_read, ops)).most_common())
        yield (
            waited / 2,
            Finding(
                "host_sync",
                title,
                f"{effect} The calls: {where}.",
                "Keep losses and metrics on the device, and read them every few steps. Look for "
                ".item(), .cpu(), `if tensor`, boolean indexing, and blocking copies.",
            ),
        )


def _place_of_read(read: Op) -> str:
    module = "" if read.module == NO_MODULE else f" in {read.module}"
    line = re.split(r"(?<=\d),", read.stack)[-1]  # a path may have a comma too
    return f"{read.call or read.name}{module}" + (f" at {line}" if line else "")


def _would_sync(read: Op) -> bool:
    """An optimizer's step counts are on the host anyway, and amp tests its flags only on a CPU."""
    if read.module == NO_MODULE:
        return read.call not in ("aten::is_nonzero", "Tensor.__bool__")
    return read.phase != OPTIMIZER


def _unfused_optimizer(trace: Trace) -> _Timed:
    steps = [op for op in trace.ops if op.phase == OPTIMIZER and op.module != NO_MODULE]
    fused = {
        op.module
        for op in steps
        if "fused" in f"{op.module}{op.name}".lower() or op.name.split("apex_adapt::")[-1] in RULES
    }
    ops = [op for op in steps if op.module not in fused and op.kind != "fused"]
    if busy_ns(ops):
        per_step = count(len(ops) // max(trace.steps, 1), "op")
        name = listing(op.module.strip("()") for op in ops)
        yield (
            busy_ns(ops),
            Finding(
                "unfused_optimizer",
                f"An unfused optimizer takes {_share(trace, ops)} of the time",
                f"{name} ran {per_step} a step, each a pass over memory.",
                "Use its equal from apex_adapt.optimizers, which makes one pass.",
            ),
        )


def _idle(trace: Trace) -> _Timed:
    busy = busy_ns(trace.ops)
    if trace.kernels and not trace.watched and busy < _BUSY_SHARE * trace.wall_ns:
        yield (
            trace.wall_ns - busy,
            Finding(
                "idle",
                f"The device is idle {percent(1 - busy / trace.wall_ns)} of the time",
                "The host does not keep it fed, so faster arithmetic cannot help. Profiling itself "
                "slows the host somewhat.",
                "Use a larger batch, fused layers or torch.compile, and check the data loader.",
            ),
        )


_FAULTS = {
    "data": (
        "The data holds {value}",
        "It came from outside the model: the batch, a buffer, or a kernel that torch does not see.",
        "Loss scaling cannot cure this. Check that batch and its preprocessing with isfinite.",
    ),
    "weights": (
        "A weight{of_module} holds {value}",
        "It was there before the forward began.",
        "Go back to a sound checkpoint. Check that every optimizer is given to scale_loss, and "
        "that weights and optimizer state are not kept in fp16 alone, as at O3.",
    ),
    "activation": (
        "An activation{of_module} is beyond the range of {dtype}",
        "The op's inputs were finite, and as large as {largest_input:,.5g}.",
        "Loss scaling cannot cure this. In fp16, which ends at {fp16_max:,.0f}, use "
        "half_dtype=torch.bfloat16, or keep that module in fp32. If the values grow from step to "
        "step, lower the learning rate.",
    ),
    "invalid": (
        "An op{of_module} is undefined for its input",
        "Examples are 0 / 0, log(0), the root of a negative, and a softmax with every key masked.",
        "Loss scaling cannot cure this. Clamp the input, or add an epsilon that {dtype} can hold.",
    ),
    "loss": (
        "The loss is {value}",
        "The model's output was sound.",
        "Loss scaling cannot cure this. Compute the loss in fp32, and look for log(0), a division "
        "by 0, and a batch in which every label is ignored.",
    ),
    "gradient": (
        "The backward{of_module} gives {value}",
        "The forward was sound, and the loss scale ({scale:,.8g}) is not the cause.",
        "Look for a point where the derivative is infinite, as for sqrt or a norm at 0, and add an "
        "epsilon. If the gradients are simply huge, lower the learning rate or use bfloat16.",
    ),
    "scale": (
        "The loss scale was too high",
        "The forward was sound, and a gradient times the scale ({scale:,.8g}) went beyond fp16.",
        "A dynamic scale cures this by itself, and a few skipped steps are normal. Lower a static "
        "one. If the scale keeps falling, that module's gradients are growing.",
    ),
    "unseen": (
        "An inf or NaN came from out of sight",
        "What this process computed before it was finite.",
        "Watch the other ranks too, and check for sparse gradients and edits of .grad.",
    ),
}


def _faults(trace: Trace) -> Iterator[Finding]:
    """One for each kind, in the order of their first times, but with the harmless kind last."""
    for kind in sorted(dict.fromkeys(x.kind for x in trace.faults), key="scale".__eq__):
        first, *others = [fault for fault in trace.faults if fault.kind == kind]
        words = _FAULTS.get(kind, _FAULTS["unseen"])
        of_module = "" if first.module == NO_MODULE else f" of {first.module}"
        facts = {**first._asdict(), "of_module": of_module, "fp16_max": FP16_MAX}
        title, why, remedy = (text.format_map(facts) for text in words)
        times = count(sum(fault.iterations for fault in (first, *others)), "iteration")
        detail = f"{_where(first)} {why} It happened in {times} of {trace.iterations:,}"
        elsewhere = [fault.module for fault in others if fault.module != first.module]
        detail += f", also in {listing(elsewhere)}." if elsewhere else "."
        yield Finding(kind, title, detail, remedy)


def _where(fault: Fault) -> str:
    when = f"in iteration {fault.first_iteration}"
    if not fault.op:
        return f"It first happened {when}."
    module = "outside any module" if fault.module == NO_MODULE else f"in {fault.module}"
    verb = "was read by" if fault.kind in ("data", "weights") else "came from"
    return f"The first {fault.value} {verb} {fault.op} {module}, in the {fault.phase} {when}."


def _underflow(trace: Trace) -> Iterator[Finding]:
    halves = [gradient for gradient in trace.gradients if gradient.dtype == "fp16"]
    worst = sorted((x for x in halves if x.mostly_underflows), key=lambda x: -x.underflow)
    if worst:
        places = (f"{x.module} ({x.tensor}, {percent(x.underflow)})" for x in worst)
        yield Finding(
            "underflow",
            f"Most values underflow in {len(worst)} of {count(len(halves), 'fp16 gradient')}",
            f"At a scale of {worst[0].scale:,.8g} they lose digits or vanish: {listing(places)}.",
            "Raise the loss scale or let it be dynamic, or use half_dtype=torch.bfloat16.",
        )

"""What a call costs, as torch's profiler counts it."""

from itertools import accumulate

import torch


def events_of(run):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as recording:
        run()
    return recording.events()


def matmul_flops(run):
    events = [e for e in events_of(run) if e.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    operands = [e.input_shapes[e.name != "aten::mm" :] for e in events]
    return sum(2 * first[0] * first[1] * second[1] for first, second, *_ in operands)


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as recording:
        run()
    changes = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))

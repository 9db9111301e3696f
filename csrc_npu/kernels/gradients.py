"""The ops beside the update. `apex_adapt.dispatch.Backend` specifies them."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .tiles import END_TILE, FIRST_TILE, JOB, LENGTH, ROW, load, own_jobs, store

TILE = constexpr(4096)
PARTS = constexpr(256)


@triton.jit(do_not_specialize=["count"])
def scale(
    jobs: tensor,
    rows: tensor,
    count: int,
    factor: tensor,
    found_inf: tensor,
    X: constexpr,
    OUT: constexpr,
    ADDEND: constexpr,
) -> None:
    by = tl.load(factor)
    probe = tl.zeros([TILE], tl.float32)
    first, end = own_jobs(jobs)
    for at in range(first, end, JOB):
        job = jobs + at
        row, length = rows + tl.load(job + ROW), tl.load(job + LENGTH)
        for tile in range(tl.load(job + FIRST_TILE), tl.load(job + END_TILE)):
            start, size = _extent(tile, length)
            read = tl.where(by == 0, 0, size)  # a factor of 0 wipes an inf too
            x = load(row, start, read, X, TILE).to(tl.float32) * by
            probe += x * 0
            if ADDEND is not None:
                x += load(row + 2 * count, start, size, ADDEND, TILE).to(tl.float32)
            store(row + count, start, size, x, OUT)
    _flag(found_inf, probe)


@triton.jit
def grad_stats(
    jobs: tensor,
    rows: tensor,
    order: float,
    factor: tensor,
    found_inf: tensor,
    norms: tensor,
    X: constexpr,
    ORDER: constexpr,
) -> None:
    """Each program writes the norm of its share."""
    by = tl.load(factor)
    probe, terms = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    first, end = own_jobs(jobs)
    for at in range(first, end, JOB):
        job = jobs + at
        row, length = rows + tl.load(job + ROW), tl.load(job + LENGTH)
        for tile in range(tl.load(job + FIRST_TILE), tl.load(job + END_TILE)):
            start, size = _extent(tile, length)
            x = load(row, start, size, X, TILE).to(tl.float32) * by
            probe += x * 0
            terms = _add_terms(terms, x, order, ORDER)
    _flag(found_inf, probe)
    tl.store(norms + tl.program_id(0), _norm(terms, order, ORDER))


@triton.jit(do_not_specialize=["count"])
def clip_factor(
    parts: tensor,
    count: int,
    order: float,
    max_norm: float,
    eps: float,
    factor: tensor,
    norm: tensor,
    clipped: tensor,
    ORDER: constexpr,
) -> None:
    terms = tl.zeros([PARTS], tl.float32)
    for start in range(0, count, PARTS):
        lanes = start + tl.arange(0, PARTS)
        terms = _add_terms(terms, tl.load(parts + lanes, lanes < count, other=0), order, ORDER)
    total = _norm(terms, order, ORDER)
    ratio = max_norm / (total + eps)
    tl.store(norm, total)
    tl.store(clipped, tl.where(ratio > 1, 1.0, ratio) * tl.load(factor))


@triton.jit
def update_scale(
    state: tensor,
    found_inf: tensor,
    loss: tensor,
    outcome: tensor,
    growth_factor: float,
    backoff_factor: float,
    window: float,
    min_scale: float,
    min_scale_for_bad_loss: float,
    max_scale: float,
) -> None:
    before, inverse, unskipped = tl.load(state), tl.load(state + 1), tl.load(state + 2) + 1
    overflowed, grows = tl.load(found_inf) != 0, unskipped >= window
    floor = tl.where(tl.load(loss).to(tl.float32) * 0 == 0, min_scale, min_scale_for_bad_loss)
    smaller = tl.minimum(before, tl.maximum(before * backoff_factor, floor))
    larger = tl.minimum(before * growth_factor, max_scale)
    after = tl.where(overflowed, smaller, tl.where(grows, larger, before))
    tl.store(state, after)
    tl.store(state + 1, 1 / after)
    tl.store(state + 2, tl.where(overflowed | grows, 0.0, unskipped))
    tl.store(outcome, tl.where(overflowed, 1.0, 0.0))
    tl.store(outcome + 1, inverse)
    tl.store(outcome + 2, after)
    tl.store(found_inf, 0.0)


@triton.jit(do_not_specialize=["count"])
def count_steps(rows: tensor, count: int, skip: tensor) -> None:
    if tl.load(skip) == 0:
        for row in range(tl.program_id(0), count, tl.num_programs(0)):
            counter = tl.load(rows + row).to(tl.pointer_type(tl.int32))
            tl.store(counter, tl.load(counter) + 1)


@triton.jit(do_not_specialize=["count"])
def adopt_weights(
    jobs: tensor, rows: tensor, count: int, PARAM: constexpr, WEIGHT: constexpr
) -> None:
    first, end = own_jobs(jobs)
    for at in range(first, end, JOB):
        job = jobs + at
        row, length = rows + tl.load(job + ROW), tl.load(job + LENGTH)
        for tile in range(tl.load(job + FIRST_TILE), tl.load(job + END_TILE)):
            start, size = _extent(tile, length)
            master = load(row, start, size, PARAM, TILE).to(tl.float32)
            weight = load(row + count, start, size, WEIGHT, TILE)
            store(row, start, size, adopted(master, weight), PARAM)


@triton.jit
def adopted(master: tensor, weight: tensor) -> tensor:
    """A weight that is not the rounded master has been written to, and replaces the master."""
    written = weight.to(tl.float32)
    return tl.where(master.to(weight.dtype).to(tl.float32) == written, master, written)


@triton.jit
def _extent(tile: tensor, length: tensor) -> tuple:
    start = tl.cast(tile, tl.int64) * TILE
    return start, tl.minimum(length - start, TILE).to(tl.int32)


@triton.jit
def _flag(found_inf: tensor, probe: tensor) -> None:
    """`probe` has sums of x * 0, which is NaN just where x is not finite."""
    total = tl.sum(probe, 0)
    if total != total:
        tl.store(found_inf, 1.0)


@triton.jit
def _add_terms(terms: tensor, x: tensor, order: float, ORDER: constexpr) -> tensor:
    """`ORDER` is "2", "inf", or "any" for the number `order`."""
    if ORDER == "2":
        terms += x * x
    elif ORDER == "inf":
        terms = tl.where((tl.abs(x) > terms) | (x != x), tl.abs(x), terms)
    else:
        terms += tl.exp(tl.log(tl.abs(x)) * order)
    return terms


@triton.jit
def _norm(terms: tensor, order: float, ORDER: constexpr) -> tensor:
    if ORDER == "2":
        norm = tl.sqrt(tl.sum(terms, 0))
    elif ORDER == "inf":  # a NaN wins, as it does in a sum
        norm = tl.max(terms, 0) + tl.sum(tl.where(terms != terms, terms, 0.0), 0)
    else:
        norm = tl.exp(tl.log(tl.sum(terms, 0)) / order)
    return norm

"""The one traversal of every element-wise rule: decode, apply the rule, and encode."""

# ruff: noqa: SIM300
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .formats import draw, load_slot, load_weight, noise_key, store_slot, store_weight
from .gradients import adopted
from .rules import FLOOR, NUMBERS, apply, rates
from .tiles import (
    END_TILE,
    FIRST_INDEX,
    FIRST_TILE,
    JOB,
    LENGTH,
    OPTIONS,
    ROW,
    STREAM,
    WIDTH,
    extent,
    load,
    own_jobs,
    store,
)

WIDE_TILE, NARROW_TILE = 2048, 1024  # Decoding and encoding take more of the buffer.


@triton.jit(do_not_specialize=["count"])
def update(
    jobs: tensor,
    rows: tensor,
    count: int,
    numbers: tensor,
    factor: tensor,
    skip: tensor,
    TILE: constexpr,
    RULE: constexpr,
    NARROW: constexpr,
    BOUNDED: constexpr,
    GRAD: constexpr,
    PARAM: constexpr,
    WEIGHT: constexpr,
    REMAINDER: constexpr,
    STEP: constexpr,
    A: constexpr,
    B: constexpr,
    C: constexpr,
) -> None:
    """From `GRAD` on, each is the dtype of the next column, or None. The slots' scales follow."""
    by = tl.load(factor)
    first, end = own_jobs(jobs)
    for at in range(first, tl.where(tl.load(skip) == 0, end, first), JOB):
        job = jobs + at
        grad = rows + tl.load(job + ROW)
        param, weight, remainder = grad + count, grad + 2 * count, grad + 3 * count
        slot_a, slot_b, slot_c = grad + 5 * count, grad + 6 * count, grad + 7 * count
        scales_a, scales_b, scales_c = grad + 8 * count, grad + 9 * count, grad + 10 * count
        length, width = tl.load(job + LENGTH), tl.load(job + WIDTH)
        step = tl.full([], 1, tl.int32)
        if STEP is not None:
            step = tl.load(tl.load(grad + 4 * count).to(tl.pointer_type(STEP)))
        k = numbers + tl.load(job + OPTIONS) * NUMBERS
        lr, c1, c2 = rates(k, step, RULE)
        key = noise_key(tl.load(job + STREAM), tl.load(job + FIRST_INDEX), step)

        for tile in range(tl.load(job + FIRST_TILE), tl.load(job + END_TILE)):
            start, size, group = extent(tile, length, width, TILE)
            p = load_weight(param, remainder, start, size, PARAM, REMAINDER, TILE)
            if WEIGHT is not None:
                p = adopted(p, load(weight, start, size, WEIGHT, TILE))
            a = load_slot(slot_a, scales_a, start, size, group, A, TILE)
            b = load_slot(slot_b, scales_b, start, size, group, B, TILE)
            c = load_slot(slot_c, scales_c, start, size, group, C, TILE)
            if BOUNDED:  # Rounding must not leave the second moment below what the first allows.
                b = _at_least(b, a, tl.load(k + FLOOR))

            drawn = draw(key, start, TILE)
            if RULE == "average":  # which writes no parameter
                a += lr * (p - a)
            else:
                g = load(grad, start, size, GRAD, TILE).to(tl.float32) * by
                p, a, b, c = apply(p, g, a, b, c, k, lr, c1, c2, step, RULE, C)
                if NARROW and PARAM != tl.float32:
                    store_weight(param, remainder, start, size, p, drawn, PARAM, REMAINDER)
                else:
                    store(param, start, size, p, PARAM)
                if WEIGHT is not None:
                    store(weight, start, size, p, WEIGHT)
            store_slot(slot_a, scales_a, start, size, group, a, drawn, 0, A)
            store_slot(slot_b, scales_b, start, size, group, b, drawn, 1, B)
            store_slot(slot_c, scales_c, start, size, group, c, drawn, 2, C)


@triton.jit
def _at_least(second: tensor, first: tensor, floor: tensor) -> tensor:
    least = floor * first * first
    return tl.where(least > second, least, second)

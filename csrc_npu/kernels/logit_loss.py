"""The loss of a chunk of logits, and their gradient in their place: two reads and one write."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

TILE = constexpr(4096)

_INF, _NAN = constexpr(float("inf")), constexpr(0x7FC00000)
_LOWEST = constexpr(-3e38)  # a running maximum of -inf would make NaN of a tile of masked classes


@triton.jit(do_not_specialize=["rows", "classes", "stride", "padding_idx"])
def logit_loss(
    logits: tensor,
    labels: tensor,
    dloss: tensor,
    loss: tensor,
    rows: int,
    classes: int,
    stride: int,
    smoothing: float,
    padding_idx: int,
    softcap: float,
    z_loss: float,
    scale: float,
    CAPPED: constexpr,
    SMOOTHED: constexpr,
    GRADIENT: constexpr,
) -> None:
    """A label out of range makes its row NaN."""
    lanes = tl.arange(0, TILE)
    places = lanes.to(tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        line, label = logits + tl.cast(row, tl.int64) * stride, tl.load(labels + row)
        counts, is_class = label != padding_idx, (label >= 0) & (label < classes)
        spoiled = tl.where(is_class, 0, _NAN).to(tl.float32, bitcast=True)

        peak, sum_exp = tl.full([], _LOWEST, tl.float32), tl.full([], 0, tl.float32)
        total, at_label = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
        for start in range(0, tl.where(counts, classes, 0), TILE):
            stored = tl.load(line + start + lanes, lanes < classes - start, other=0)
            x = _capped(stored, softcap, scale, CAPPED)
            at_label += tl.sum(tl.where(places == (label - start).to(tl.float32), x, 0.0), 0)
            if SMOOTHED:
                total += tl.sum(x, 0)
            x = tl.where(places < (classes - start).to(tl.float32), x, -_INF)
            higher = tl.maximum(peak, tl.max(x, 0))
            sum_exp = sum_exp * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 0)
            peak = higher

        log_sum = tl.log(sum_exp) + spoiled
        lse = peak + log_sum
        below_peak = peak - at_label
        if SMOOTHED:
            below_peak = (1 - smoothing) * below_peak + smoothing * (peak - total / classes)
        tl.store(loss + row, tl.where(counts, below_peak + log_sum + z_loss * lse * lse, 0.0))

        if GRADIENT:
            factor = tl.where(counts, tl.load(dloss + row) * scale, 0.0)
            of_softmax = tl.where(counts, (1 + 2 * z_loss * lse) / sum_exp, 0.0)
            peak = tl.where(counts, peak, 0.0)
            for start in range(0, classes, TILE):
                read = tl.where(counts, classes - start, 0)  # an ignored row may hold anything
                stored = tl.load(line + start + lanes, lanes < read, other=0)
                x = _capped(stored, softcap, scale, CAPPED)
                slope = tl.exp(x - peak) * of_softmax - smoothing / classes
                is_label = places == (label - start).to(tl.float32)
                slope = tl.where(is_label, slope - (1 - smoothing), slope) * factor
                if CAPPED:
                    slope *= 1 - (x / softcap) * (x / softcap)
                tl.store(line + start + lanes, slope.to(stored.dtype), lanes < classes - start)


@triton.jit
def _capped(stored: tensor, softcap: float, scale: float, CAPPED: constexpr) -> tensor:
    """What the softmax sees of a stored logit. tanh(x) = 2 / (1 + exp(-2 x)) - 1."""
    x = stored.to(tl.float32) * scale
    if CAPPED:
        x = softcap * (2 / (1 + tl.exp(x * (-2 / softcap))) - 1)
    return x

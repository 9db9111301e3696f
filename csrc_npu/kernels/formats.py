"""The narrow formats and their random bits, as `apex_adapt.dispatch.formats` and `noise` have them.

A stored value is held sign-extended in an int32, so that no narrowing cast can saturate.
"""

# ruff: noqa: SIM300
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .tiles import GROUP, load, store

_STRIDE = constexpr(0x9E3779B9 - 2**32)
_SIGN, _ONE, _NAN = constexpr(-(2**31)), constexpr(0x3F800000), constexpr(0x7FFF0000)  # as bits
_REBIAS = constexpr(112 << 23)  # between the exponents of fp32 and fp16
_INF = constexpr(float("inf"))

_UNSIGNED_ZERO, _UNSIGNED_LEAST = constexpr(0x3F800000 - (255 << 20)), constexpr(1.25 * 2.0**-32)
_UNSIGNED_EDGE = constexpr(float.fromhex("0x1.21p-16"))
_SIGNED_MOST = constexpr(61439.0)
_LEAST_SCALE, _MOST_SCALE = constexpr(2.0**-94), constexpr(2.0**126)


@triton.jit
def noise_key(stream: tensor, first_index: tensor, step: tensor) -> tensor:
    return _mix(stream.to(tl.int32) + _mix(step)) + first_index.to(tl.int32) * _STRIDE


@triton.jit
def draw(key: tensor, start: tensor, TILE: constexpr) -> tensor:
    return _round(tl.arange(0, TILE) * _STRIDE + (key + start.to(tl.int32) * _STRIDE))


@triton.jit
def load_weight(
    cell: tensor,
    remainder_cell: tensor,
    start: tensor,
    size: tensor,
    DTYPE: constexpr,
    REMAINDER: constexpr,
    TILE: constexpr,
) -> tensor:
    """A remainder counts only beside a finite, nonzero weight: a script may have zeroed that."""
    weight = load(cell, start, size, DTYPE, TILE)
    value = weight.to(tl.float32)
    if REMAINDER is not None:
        low = load(remainder_cell, start, size, REMAINDER, TILE).to(tl.int32)
        if REMAINDER == tl.int8:
            low = low << 8
        if DTYPE == tl.float16:
            bits = (weight.to(tl.int16, bitcast=True).to(tl.int32) << 16) + low
            lifted = _float(((bits & 0x7FFFFFFF) >> 3) + _REBIAS)
            joined = _float(_bits(_smaller(lifted, (lifted - 2.0**-15) * 2)) | (bits & _SIGN))
        else:
            joined = _float(_bits(value) + low)
        value = tl.where((value != 0) & (tl.abs(value) < _INF), joined, value)
    return value


@triton.jit
def store_weight(
    cell: tensor,
    remainder_cell: tensor,
    start: tensor,
    size: tensor,
    value: tensor,
    drawn: tensor,
    DTYPE: constexpr,
    REMAINDER: constexpr,
) -> None:
    bits = _extended(value, DTYPE)
    if REMAINDER is None:
        store(cell, start, size, (bits + (drawn & 0xFFFF)) >> 16, tl.int16)
    else:
        if REMAINDER == tl.int8:
            bits += drawn & 0xFF
            store(remainder_cell, start, size, bits << 16 >> 24, tl.int8)
        else:
            store(remainder_cell, start, size, bits << 16 >> 16, tl.int16)
        store(cell, start, size, (bits + 0x8000) >> 16, tl.int16)


@triton.jit
def load_slot(
    cell: tensor,
    scales_cell: tensor,
    start: tensor,
    size: tensor,
    group: tensor,
    DTYPE: constexpr,
    TILE: constexpr,
) -> tensor:
    """An absent slot reads as 0."""
    if DTYPE is None:
        value = tl.zeros([TILE], tl.float32)
    elif DTYPE == tl.float32 or DTYPE == tl.bfloat16:
        value = load(cell, start, size, DTYPE, TILE).to(tl.float32)
    else:
        codes = load(cell, start, size, tl.int8, TILE).to(tl.int32)
        upper, lower = _scales(load(scales_cell, group, _groups(size), tl.float32, TILE // GROUP))
        if DTYPE == tl.uint8:
            base = _float(((codes & 0xFF) << 20) + _UNSIGNED_ZERO)
            base = tl.where(codes.to(tl.float32) == 0, 0.0, base)
            value = _times_either(base, base > 2.0**-16, upper, lower)
        else:
            base = _float(((codes & 0x7F) << 20) + _ONE) - 1
            value = _float(_bits(_times_either(base, base > 239, upper, lower)) | (codes & _SIGN))
    return value


@triton.jit
def store_slot(
    cell: tensor,
    scales_cell: tensor,
    start: tensor,
    size: tensor,
    group: tensor,
    value: tensor,
    drawn: tensor,
    SLOT: constexpr,
    DTYPE: constexpr,
) -> None:
    if DTYPE is not None:
        if DTYPE == tl.float32:
            store(cell, start, size, value, tl.float32)
        else:
            random = (drawn >> (8 * (SLOT + 1) % 20)) & 0xFFFF
            if DTYPE == tl.bfloat16:
                bits = _extended(value, DTYPE)
                bits = tl.where(bits.to(tl.float32) > 0, tl.maximum(bits, 0x10000), bits)
                store(cell, start, size, (bits + random) >> 16, tl.int16)
            else:
                codes, words = _encode(value, (random << 4) + 8, DTYPE)
                store(cell, start, size, codes, tl.int8)
                store(scales_cell, group, _groups(size), words, tl.float32)


@triton.jit
def _encode(value: tensor, dither: tensor, DTYPE: constexpr) -> tuple:
    if DTYPE == tl.uint8:
        size, words = _rescaled(_larger(value, 0.0), 1.0, _UNSIGNED_EDGE, 2.0**-16)
        codes = (_bits(_larger(size, _UNSIGNED_LEAST)) + dither - _UNSIGNED_ZERO) << 4 >> 24
        codes = tl.where(value <= 0, 0, codes)
    else:
        size, words = _rescaled(tl.abs(value), _SIGNED_MOST, 256.0, 239.0)
        codes = ((_bits(size + 1) + dither - _ONE) >> 20) | ((_bits(value) >> 24) & -0x80)
    return codes, words


@triton.jit
def _rescaled(sizes: tensor, MOST: constexpr, EDGE: constexpr, TOP: constexpr) -> tuple:
    """Each size over its scale, and each group's word of scales. An inf or a NaN saturates."""
    size = _grouped(sizes)
    finite = tl.where(size < _INF, size, 0.0)
    plain = _smaller(_larger(tl.max(finite, 1) * (1 / MOST), _LEAST_SCALE), _MOST_SCALE)
    is_lower = size < (plain * EDGE)[:, None]
    lower = _float(_bits(tl.max(tl.where(is_lower, size, 0.0), 1) * (2 / TOP)) & 0x7F800000)
    both = _float(_bits(plain) + (((_bits(lower) >> 23) - _bits(plain)) & 0xFF))
    words = tl.where((lower > _LEAST_SCALE) & (lower < plain), -both, plain)
    upper, lower = _scales(words)
    size *= tl.where(is_lower, (1 / lower)[:, None], (1 / upper)[:, None])
    return tl.reshape(tl.where(size < MOST, size, MOST), [sizes.shape[0]]), words


@triton.jit
def _scales(words: tensor) -> tuple:
    """Those of the upper and the lower half of the codes."""
    upper = tl.abs(words)
    return upper, tl.where(words < 0, _float((_bits(words) & 0xFF) << 23), upper)


@triton.jit
def _times_either(base: tensor, is_upper: tensor, upper: tensor, lower: tensor) -> tensor:
    scale = tl.where(_grouped(is_upper), upper[:, None], lower[:, None])
    return base * tl.reshape(scale, [base.shape[0]])


@triton.jit
def _extended(value: tensor, DTYPE: constexpr) -> tensor:
    """The bits of a `DTYPE` with 16 more bits of mantissa. For bf16 they are fp32's own."""
    bits = _bits(value)
    if DTYPE == tl.float16:
        size = tl.abs(value)
        lifted = _smaller(_larger(size, size * 0.5 + 2.0**-15), 2.0**16)
        bits = ((_bits(lifted) - _REBIAS) << 3) | (bits & _SIGN)
    return tl.where(value == value, bits, _NAN)


@triton.jit
def _mix(x: tensor) -> tensor:
    x = _round(x) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def _round(x: tensor) -> tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def _smaller(x: tensor, y: tensor) -> tensor:
    """It takes one instruction, where a minimum that passes over a NaN takes seven."""
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _larger(x: tensor, y: tensor) -> tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _groups(size: tensor) -> tensor:
    return (size + (GROUP - 1)) // GROUP


@triton.jit
def _grouped(x: tensor) -> tensor:
    return tl.reshape(x, [x.shape[0] // GROUP, GROUP])


@triton.jit
def _bits(x: tensor) -> tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tensor) -> tensor:
    return bits.to(tl.float32, bitcast=True)

"""The formats and the random bits themselves, against float64 and against counting."""

import math

import pytest
import torch

from apex_adapt.dispatch import formats, noise
from apex_adapt.dispatch.formats import NEAREST, Place
from tests.storage.narrow import HALVES

EVERY_DRAW = torch.arange(1 << 16, dtype=torch.int32)
NARROW = [torch.bfloat16, torch.int8, torch.uint8]


def round_trip(values, dtype, remainder, random=NEAREST):
    return formats.join_weight(*formats.split_weight(values, dtype, remainder, random))


def of_all_sizes(least, most, count=200_000):
    return torch.randn(count).sign() * 2 ** torch.empty(count).uniform_(least, most)


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [(torch.bfloat16, -126, 127), (torch.float16, -14, 15.99)]
)
def test_16_more_bits_are_exact_and_8_more_keep_their_share(dtype, least, most):
    values = of_all_sizes(least, most)
    weight, remainder = formats.split_weight(values, dtype, torch.int16, NEAREST)
    assert torch.equal(formats.join_weight(weight, remainder), values)
    is_tie = remainder == -0x8000
    assert torch.equal(weight[~is_tie], values.to(dtype)[~is_tie])
    error = (round_trip(values, dtype, torch.int8).double() / values - 1).abs().max()
    assert torch.finfo(dtype).eps / 1024 < error <= torch.finfo(dtype).eps / 512


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_every_fp16_weight_joins_its_remainder_as_a_longer_mantissa(dtype):
    """The oracle reads the 32 bits as a float with fp16's exponent, in float64."""
    weight, limits = EVERY_DRAW.to(torch.int16).view(torch.float16), torch.iinfo(dtype)
    counts = weight.isfinite() & (weight != 0)
    for low in (limits.min, -9, -8, -1, 0, 1, 7, 8, limits.max):
        bits = (EVERY_DRAW.long() % 2**15 << 16) + low * 2 ** (16 - limits.bits) >> 3
        exponent, mantissa = bits >> 23, (bits % 2**23).double() / 2**23
        size = (mantissa + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - 15).double()
        expected = torch.where(counts, size.copysign(weight).float(), weight.float())
        joined = formats.join_weight(weight, torch.full(weight.shape, low, dtype=dtype))
        torch.testing.assert_close(joined, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(joined.signbit()[~weight.isnan()], weight.signbit()[~weight.isnan()])


def test_the_subnormals_of_fp16_keep_low_bits_too():
    values = of_all_sizes(-24, -14)
    assert (round_trip(values, torch.float16, torch.int16) - values).abs().max() <= 2.0**-38


@pytest.mark.parametrize("remainder", [None, torch.int8])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("value", [1.2345678, -0.0123456, 1.99999, 1234567 * 2.0**-37])
def test_a_weight_is_rounded_without_bias(value, dtype, remainder):
    values = torch.full((len(EVERY_DRAW),), value)
    rounded = round_trip(values, dtype, remainder, EVERY_DRAW)
    assert len(rounded.unique()) == 2
    assert rounded.double().mean().item() == pytest.approx(values[0].item(), rel=1e-12)


@pytest.mark.parametrize("remainder", [None, torch.int8, torch.int16])
@pytest.mark.parametrize("dtype", HALVES)
def test_no_nan_or_inf_is_lost(dtype, remainder):
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000], dtype=torch.int32)
    infinite = torch.tensor([math.inf, -math.inf])
    for random in (torch.tensor([0], dtype=torch.int32), torch.tensor([0xFFFF], dtype=torch.int32)):
        assert round_trip(nans.view(torch.float32), dtype, remainder, random).isnan().all()
        assert torch.equal(round_trip(infinite, dtype, remainder, random), infinite)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_moment_is_rounded_without_bias(dtype):
    line = torch.tensor([3.0, 1.2345, 0.0371, 2.3e-4, 1.1e-6, 0.0])
    line[2] *= 1 if dtype is torch.uint8 else -1
    values, random = line.repeat(len(EVERY_DRAW)), EVERY_DRAW.repeat_interleave(len(line))
    format = formats.of_codes(dtype)
    decoded = format.decode(*format.encode(values, len(line), random), len(line))
    means = decoded.view(-1, len(line)).double().mean(0)
    torch.testing.assert_close(means, line.double(), rtol=1e-5, atol=1e-10)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_stored_moment_stays_as_it_is_under_any_draw(dtype):
    format, values = formats.of_codes(dtype), of_all_sizes(-30, 0, 256 * 64).abs()
    codes, scales = format.encode(values, 256, NEAREST)
    for random in (0, 0xFFFF):
        again, new_scales = format.encode(format.decode(codes, scales, 256), 256, random)
        same = (again == codes).view(-1, 256).all(1)
        if scales is not None:  # A lower scale follows values that the first rounding has moved.
            same = same[(scales > 0) & (new_scales > 0)]
        assert len(same) > 32
        assert same.all()


def as_the_manual_has_it(codes, scales):
    """Decodes groups of 256 in float64."""
    code, stored = codes.view(-1, 256).long(), scales[:, None]
    lower = torch.where(stored < 0, 2.0 ** ((stored.view(torch.int32) & 255) - 127.0), stored)
    if codes.dtype is torch.uint8:
        value = (1 + (code + 1) % 8 / 8) * 2.0 ** ((code + 1) // 8 - 32.0) * (code > 0)
        is_lower = code < 128
    else:
        size = code % 128
        value = ((1 + size % 8 / 8) * 2.0 ** (size // 8) - 1) * torch.where(code < 0, -1, 1)
        is_lower = size < 64
    return (value.double() * torch.where(is_lower, lower, stored.abs())).flatten()


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_spikes_of_any_size_leave_their_neighbours_three_bits_of_mantissa(dtype):
    values = (torch.rand(120, 256) * 15 + 1) * 1e-12
    values[:, :3] *= 2.0 ** torch.arange(120)[:, None]
    if dtype is torch.int8:
        values *= torch.randn(120, 256).sign()
    format, values = formats.of_codes(dtype), values.flatten()
    codes, scales = format.encode(values, 256, NEAREST)
    decoded = format.decode(codes, scales, 256)
    assert (scales < 0).sum() > 90
    assert format.could_write(scales)
    defined = as_the_manual_has_it(codes, scales)
    torch.testing.assert_close(decoded.double(), defined, rtol=1e-7, atol=0)
    torch.testing.assert_close(decoded, values, rtol=0.08, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_beside_a_spike_rounding_has_no_bias_and_the_scales_do_not_creep(dtype):
    line, format = torch.tensor([1.234e9, 7.7e7, 2.3e-4, 1.1e-5, 0.0]), formats.of_codes(dtype)
    values, random = line.repeat(len(EVERY_DRAW)), EVERY_DRAW.repeat_interleave(len(line))
    decoded = format.decode(*format.encode(values, len(line), random), len(line))
    torch.testing.assert_close(
        decoded.view(-1, 5).double().mean(0), line.double(), rtol=1e-5, atol=0
    )
    for _ in range(300):
        line = format.decode(*format.encode(line, 5, NEAREST), 5)
    assert line[0].item() == pytest.approx(1.234e9, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_a_square_above_zero_stays_above_zero(dtype):
    format, values = (
        formats.of_codes(dtype),
        torch.tensor([1e30, 1e-30, 1e-44, 0, 1e-44, 1e-44, 0, 0]),
    )
    assert torch.equal(format.decode(*format.encode(values, 4, 0), 4) > 0, values > 0)


@pytest.mark.parametrize(("length", "width"), [(5000, 256), (3000, 300), (4200, 1400), (0, 256)])
def test_spans_cover_each_element_and_each_group_once(length, width):
    spans = list(formats.spans(length, width, 1024))
    assert [i for span in spans for i in range(length)[span.elements]] == list(range(length))
    starts = [i for i in range(length) if i % width % 256 == 0]
    for span in spans:
        own = range(length)[span.elements]
        assert len(own) <= 1024
        assert starts[span.groups] == [i for i in own if (i - own[0]) % span.width % 256 == 0]


def test_an_elements_random_bits_are_a_hash_of_its_place_alone():
    def mix(x, rounds=(0x21F0AAAD, 0x735A2D97)):
        for shift, factor in zip((16, 15), rounds):
            x = (x % 2**32 ^ x % 2**32 >> shift) * factor % 2**32
        return x ^ x >> 15

    parts = [(Place(256, 7, 2**32 - 9), 4, 300), (Place(256, 8, 0), 0, 256), (Place(1, 9, 5), 0, 3)]
    expected = [
        mix(mix(place.stream + mix(12)) + (place.first + start + at) * 0x9E3779B9, [0x21F0AAAD])
        for place, start, length in parts
        for at in range(length)
    ]
    drawn = noise.draw(parts, 12, "cpu")
    assert (drawn.long() % 2**32).tolist() == expected
    assert torch.equal(noise.draw(parts[:1], 12, "cpu"), drawn[:300])
    for slot, start in enumerate((8, 16, 4)):
        assert noise.for_slot(drawn, slot).tolist() == [x >> start & 0xFFFF for x in expected]


def test_the_random_bits_are_uniform_and_independent():
    """Over steps, between neighbours, between parameters, and between an element's roundings."""

    def uniform(index, window):
        parts = [(Place(256, noise.stream(0, index), 0), 0, 512)]
        drawn = torch.stack([noise.draw(parts, step, "cpu") for step in range(1, 401)])
        return (window(drawn).double() / 65536 - 0.5) * math.sqrt(12)

    windows = [noise.for_weight, *(lambda x, slot=slot: noise.for_slot(x, slot) for slot in (0, 1))]
    draws = [uniform(0, window) for window in windows]
    pairs = [(draws[0], draws[1]), (draws[1], draws[2]), (draws[0], uniform(1, windows[0]))]
    for x in draws:
        assert x.mean(0).std() == pytest.approx(400**-0.5, rel=0.15)
        assert x.mean(1).std() == pytest.approx(512**-0.5, rel=0.15)
        pairs += [(x[1:], x[:-1]), *((x[:, lag:], x[:, :-lag]) for lag in (1, 2, 3, 16, 256))]
    assert max(abs((first * second).mean()) for first, second in pairs) < 0.015

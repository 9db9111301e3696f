"""Rotary position embedding: t * cos + rotate(t) * sin, where rotate([a, b]) = [-b, a].

The tables cover the leading channels, and the rest pass through. Only `t` gets a gradient.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..dispatch import rotary_strides
from ._arguments import check_device, check_floats, check_rank, dtype_or_type
from ._indices import IndexChecks
from ._op import FLOATS, check, contiguous, contiguous_rows, declare, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def fused_apply_rotary_pos_emb(
    t: Tensor, freqs: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """Rotates t [sequence, batch, heads, channels] by the angles [positions, 1, 1, rotated].

    With `transpose_output_memory`, the result has the same shape but is stored batch first.
    """
    _check_input(t, "sequence", "batch", "heads", "channels")
    angles = _angles(_table("freqs", freqs, t, t.shape[0]))
    return rotary(t, angles, None, None, 1, transpose_output_memory, False)


def fused_apply_rotary_pos_emb_cached(
    t: Tensor, cos_: Tensor, sin_: Tensor, transpose_output_memory: bool = False
) -> Tensor:
    """`fused_apply_rotary_pos_emb`, given the cosines and sines of the angles."""
    _check_input(t, "sequence", "batch", "heads", "channels")
    check_alike(cos_, sin_, "cos_ and sin_")
    cos, sin = _table("cos_", cos_, t, t.shape[0]), _table("sin_", sin_, t, t.shape[0])
    return rotary(t, cos, sin, None, 1, transpose_output_memory, False)


def fused_apply_rotary_pos_emb_thd(t: Tensor, cu_seqlens: Tensor, freqs: Tensor) -> Tensor:
    """Rotates packed sequences, t [tokens, heads, channels], each from position 0.

    `cu_seqlens` holds the first token of each sequence, and then the number of tokens. Unless it
    so rises from 0, the call is a ValueError, an assertion on a GPU, or NaN on an NPU.
    """
    _check_input(t, "tokens", "heads", "channels")
    given = dtype_or_type(cu_seqlens)
    if given not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, in a tensor, not {given}")
    check_rank("cu_seqlens", cu_seqlens, "sequences + 1")
    check_device("cu_seqlens", cu_seqlens, t)
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens is empty; it must rise from 0 to the number of tokens")
    if given is torch.int64:  # an offset that is too large must not wrap round to a valid one
        cu_seqlens = cu_seqlens.clamp(-1, 2**31 - 1).int()
    angles = _angles(_table("freqs", freqs, t, 0))
    return rotary(t.unsqueeze(1), angles, None, cu_seqlens, 1, False, False).squeeze(1)


def fused_apply_rotary_pos_emb_2d(
    t: Tensor, img_h: int, img_w: int, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor
) -> Tensor:
    """Rotates t [batch, img_h * img_w, heads, channels]: half the channels by row, half by column.

    The tables are [1, rows or columns, 1, channels / 2], and may be longer than the image.
    """
    _check_input(t, "batch", "img_h * img_w", "heads", "channels")
    if t.shape[1] != img_h * img_w:
        raise ValueError(f"t has {t.shape[1]} patches, but the image is {img_h} by {img_w}")
    if t.shape[3] % 4:
        raise ValueError(f"t has {t.shape[3]} channels; two rotations need a multiple of 4")
    check_alike(cos_h, sin_h, "cos_h and sin_h")
    check_alike(cos_w, sin_w, "cos_w and sin_w")

    def by_patch(name: str, of_rows: Tensor, of_columns: Tensor) -> Tensor:
        rows = _image_table(f"{name}_h", of_rows, t, img_h)[:, None]
        columns = _image_table(f"{name}_w", of_columns, t, img_w)
        return torch.cat(torch.broadcast_tensors(rows, columns), -1).flatten(0, 1)

    cos, sin = by_patch("cos", cos_h, cos_w), by_patch("sin", sin_h, sin_w)
    return rotary(t.transpose(0, 1), cos, sin, None, 2, True, False).transpose(0, 1)


def _check_input(t: Tensor, *dimensions: str) -> None:
    check_floats("t", t)
    check_rank("t", t, *dimensions)


def check_alike(cos: Tensor, sin: Tensor, names: str) -> None:
    if cos.shape != sin.shape or cos.dtype is not sin.dtype:
        given = " and ".join(f"{x.dtype} {tuple(x.shape)}" for x in (cos, sin))
        raise ValueError(f"{names} must have one dtype and shape, but are {given}")


def check_table(name: str, table: Tensor, t: Tensor) -> None:
    check_floats(name, table, t)
    if table.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which a table does not get; pass {name}.detach()"
        )


def _table(name: str, table: Tensor, t: Tensor, positions: int) -> Tensor:
    check_table(name, table, t)
    shape, channels = table.shape, t.shape[-1]
    fits = len(shape) == 4 and shape[0] >= positions and shape[1] == shape[2] == 1
    if not (fits and 0 < shape[3] <= channels and shape[3] % 2 == 0):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must be [{positions} or more positions, 1, 1, "
            f"an even number of channels from 2 to {channels}]"
        )
    return table.view(shape[0], shape[3])


def _image_table(name: str, table: Tensor, t: Tensor, positions: int) -> Tensor:
    check_table(name, table, t)
    shape, half = table.shape, t.shape[3] // 2
    if len(shape) != 4 or shape[1] < positions or (shape[0], *shape[2:]) != (1, 1, half):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must be [1, {positions} or more, 1, {half}]"
        )
    return table[0, :positions, 0]


def _angles(freqs: Tensor) -> Tensor:
    if freqs.dtype.itemsize < 4:
        raise TypeError(f"freqs is {freqs.dtype}, too coarse for an angle; compute it in float32")
    return freqs


def _shapes(
    x: Tensor, cos: Any, sin: Any, offsets: Any, parts: int, batch_first: bool, _: Any
) -> Any:
    return x.new_empty_strided(x.shape, rotary_strides(x.shape, batch_first))


@declare(
    "rotary(Tensor x, Tensor cos, Tensor? sin, Tensor? offsets, int parts, bool batch_first, "
    "bool backward) -> Tensor y",
    shapes=_shapes,
    flops=3,
    arrange=lambda x, *rest: (contiguous_rows(x), *map(contiguous, rest[:3]), *rest[3:]),
)
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    offsets: Tensor | None,
    parts: int,
    batch_first: bool,
    backward: bool,
) -> Tensor:
    """x * cos + rotate(x) * sin on the leading channels, where rotate([a, b]) = [-b, a].

    x is [tokens, batch, heads, channels], with any strides in the first three dimensions. The
    result has `rotary_strides`.

    The tables are [positions, rotated], of one dtype; without `sin`, `cos` holds the angles, in
    fp32. The rotated channels are `parts` equal runs, each with its own two halves, and the
    rest are copied. The int32 `offsets` rise from 0 to the number of tokens, and a token's position
    is its index less the last of them that is not above it. Other offsets are a ValueError, and a
    position beyond the tables an IndexError; on an accelerator, see `IndexChecks`.

    `backward` applies the transposed map, and so is the op's own gradient.
    The cosines and sines may be rounded to x's dtype first.
    """
    y = rotated(x, *tables_by_token(x, cos, sin, offsets), parts, backward)
    return laid_out(y, batch_first)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, parts: int, backward: bool) -> Tensor:
    """The rotation itself, by tables that broadcast to x's leading channels."""

    def rotate(t: Tensor) -> Tensor:
        a, b = t.view(*t.shape[:-1], parts, 2, width // (2 * parts)).unbind(-2)
        return torch.stack([-b, a], -2).reshape(t.shape)

    # Batched gradients have no rule for `flatten`, `unflatten` or an index that takes everything.
    width = cos.shape[-1]
    t, rest = wide(x.narrow(-1, 0, width)), x.narrow(-1, width, x.shape[-1] - width)
    y = t * cos - rotate(t * sin) if backward else t * cos + rotate(t) * sin
    return torch.cat([y.to(x.dtype), rest], -1) if rest.shape[-1] else y.to(x.dtype)


def tables_by_token(
    x: Tensor, cos: Tensor, sin: Tensor | None, offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`rotary`'s cosines and sines as [tokens, 1, 1, rotated]."""
    rows: Tensor | slice = slice(len(x))
    checks = IndexChecks()
    if offsets is not None:
        tokens = torch.arange(len(x), dtype=offsets.dtype, device=x.device)
        begun = torch.searchsorted(offsets, tokens, right=True)
        rows = (tokens - F.pad(offsets, (1, 0))[begun]).masked_fill(_malformed(offsets, len(x)), -1)
        rows = checks.indices(rows, len(cos), "position", "rows in the rotary table")
    cos = checks.spoil(cos[rows, None, None]).to(torch.promote_types(x.dtype, cos.dtype))
    return (cos.cos(), cos.sin()) if sin is None else (cos, sin[rows, None, None])


def _malformed(offsets: Tensor, tokens: int) -> Tensor:
    """Raises on the host. Elsewhere that would take a sync, so it returns whether it would have."""
    place = torch.arange(len(offsets), device=offsets.device)
    falls = offsets < F.pad(offsets, (1, 0))[:-1]
    starts_late = (place == 0) & (offsets != 0)
    wrong = falls | starts_late | ((place == len(offsets) - 1) & (offsets != tokens))
    if offsets.is_cpu and wrong.any():
        index = int(wrong.nonzero()[0])
        raise ValueError(
            f"cu_seqlens must rise from 0 to the {tokens} tokens, but entry {index} is "
            f"{int(offsets[index])}"
        )
    return wrong.any()


def laid_out(y: Tensor, batch_first: bool) -> Tensor:
    """`rotary`'s result with its promised strides. Autograd bars writes to a view made here."""
    if not batch_first:
        return y.contiguous()
    return y.new_empty_strided(y.shape, rotary_strides(y.shape, True)).copy_(y)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, cos, sin, offsets, parts, _, backward = inputs
    ctx.save_for_backward(cos, sin, offsets)
    ctx.options = (parts, bool(x.stride(0) < x.stride(1)), not backward)  # dx is stored as x is


def _backward(ctx: Any, dy: Tensor) -> Any:
    return (rotary(dy, *ctx.saved_tensors, *ctx.options),)


rotary.differentiate(_save, _backward)


def by_formula(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The oracle of the checks."""
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-b, a], -1) * sin, rest], -1)


@check(["angles", "cached", "packed", "2d"], FLOATS, ["aligned", "offset"])
def _check_rotary(trial: Trial, form: str, dtype: torch.dtype, placement: str) -> None:
    """The two halves of each table differ, and the tables are longer than they need be."""
    sizes = [(6, 2, 3, 64, 64), (6, 1, 2, 12, 6), (6, 3, 1, 140, 128), (6, 0, 2, 8, 8)]
    for tokens, batch, heads, channels, turned in [*sizes, (2, 1, 1, 4100, 4096)]:
        trial.restart(placement)
        x = trial.random(dtype, tokens, batch, heads, channels)
        angles = trial.random(torch.float32, tokens + 1, 1, 1, turned, std=300)
        {"angles": _by_angles, "cached": _by_tables, "packed": _packed, "2d": _by_patches}[form](
            trial, x, angles
        )


def _by_angles(trial: Trial, x: Tensor, angles: Tensor) -> None:
    def oracle(x: Tensor, angles: Tensor, batch_first: bool) -> Tensor:
        return by_formula(x, angles[: len(x)].double().cos(), angles[: len(x)].double().sin())

    layer = fused_apply_rotary_pos_emb
    y = trial.compare(layer, oracle, [x], [angles, True], slack=trial.rounding(x.dtype))
    trial.require(y.transpose(0, 1).is_contiguous(), "the result is not stored batch first")


def _by_tables(trial: Trial, x: Tensor, angles: Tensor) -> None:
    """On the queries of a batch-first tensor that packs them with the keys."""

    def layer(packed: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return fused_apply_rotary_pos_emb_cached(packed[..., 1, :].transpose(0, 1), cos, sin)

    def oracle(packed: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return by_formula(packed[..., 1, :].transpose(0, 1), cos[:-1].double(), sin[:-1].double())

    packed = torch.stack([-x, x], 3).transpose(0, 1)
    for dtype in {x.dtype, torch.float32}:
        tables = [table.to(x.dtype).to(dtype) for table in (angles.cos(), angles.sin())]
        y = trial.compare(layer, oracle, [packed], tables)
        trial.require(y.is_contiguous(), "the result is not contiguous")


def _packed(trial: Trial, x: Tensor, angles: Tensor) -> None:
    tokens, batch = x.shape[:2]
    lengths = [1, 0, tokens - 1, *[tokens] * (batch - 1)] if batch else []
    positions = [position for length in lengths for position in range(length)]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()

    def oracle(x: Tensor, offsets: Tensor, angles: Tensor) -> Tensor:
        angles = angles[positions, 0].double()
        return by_formula(x, angles.cos(), angles.sin())

    layer = fused_apply_rotary_pos_emb_thd
    trial.compare(
        layer, oracle, [x.flatten(0, 1)], [offsets, angles], slack=trial.rounding(x.dtype)
    )


def _by_patches(trial: Trial, x: Tensor, angles: Tensor) -> None:
    def oracle(x: Tensor, height: int, width: int, *tables: Tensor) -> Tensor:
        by_row, by_column = x.unflatten(1, (height, width)).chunk(2, -1)
        by_row = by_formula(by_row, *(table[:, :height, None].double() for table in tables[:2]))
        by_column = by_formula(
            by_column, *(table[:, None, :width].double() for table in tables[2:])
        )
        return torch.cat([by_row, by_column], -1).flatten(1, 2)

    tables = [trial.random(x.dtype, 1, 4, 1, x.shape[3] // 2) for _ in range(4)]
    layer = fused_apply_rotary_pos_emb_2d
    trial.compare(layer, oracle, [x.transpose(0, 1)], [2, len(x) // 2, *tables])

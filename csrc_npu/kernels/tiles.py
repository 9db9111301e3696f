"""The walk over a table's rows, which `backends/npu/_triton/_tables.py` lays out for it.

`jobs` starts with where each program's jobs begin. A job is some consecutive tiles of one row.
`rows` has a column of `count` addresses for each role.
"""

# ruff: noqa: SIM300
import triton
import triton.language as tl
from triton.language import constexpr, tensor

JOB = constexpr(8)  # words
ROW, FIRST_TILE, END_TILE, LENGTH, WIDTH, OPTIONS, STREAM, FIRST_INDEX = map(constexpr, range(8))

GROUP = constexpr(256)  # the most elements that share a scale


@triton.jit
def own_jobs(jobs: tensor) -> tuple:
    """The range of this program's jobs, in words."""
    return tl.load(jobs + tl.program_id(0)), tl.load(jobs + tl.program_id(0) + 1)


@triton.jit
def extent(tile: tensor, length: tensor, width: tensor, TILE: constexpr) -> tuple:
    """A tile's first element, its size and its first group. Tiles start afresh every `width`."""
    per_line = (width + (TILE - 1)) // TILE
    line, within = tile // per_line, tile % per_line * TILE
    start = line * width + within
    size = tl.minimum(tl.minimum(width - within, length - start), TILE).to(tl.int32)
    return start, size, line * ((width + (GROUP - 1)) // GROUP) + within // GROUP


@triton.jit
def load(cell: tensor, start: tensor, size: tensor, DTYPE: constexpr, TILE: constexpr) -> tensor:
    """`size` elements of the tensor whose address is in `cell`, and zeros after them."""
    lanes = tl.arange(0, TILE)
    return tl.load(tl.load(cell).to(tl.pointer_type(DTYPE)) + start + lanes, lanes < size, other=0)


@triton.jit
def store(cell: tensor, start: tensor, size: tensor, values: tensor, DTYPE: constexpr) -> None:
    """An integer must be in range."""
    lanes = tl.arange(0, values.shape[0])
    if DTYPE == tl.int8:  # The cast that wraps round would take 64 KiB of the buffer.
        values = tl.cast(values, tl.int8, overflow_mode="saturate")
    address = tl.load(cell).to(tl.pointer_type(DTYPE))
    tl.store(address + start + lanes, values.to(DTYPE), lanes < size)

"""FLOPs and bytes of torch's ops, from the shapes of their inputs.

Matmuls, convolutions and attention count as in `torch.utils.flop_counter`. The rest are estimates.
Bytes are the least that an op could move: each input and each result once.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import zip_longest
from math import prod
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from .. import _torch

READS = ("_local_scalar_dense", "nonzero", "equal")
"""The ops by which the host reads a tensor's values."""


class Cost(NamedTuple):
    kind: str
    dtype: str
    shapes: str
    sizes: str
    flops: int
    bytes: int


NO_COST = Cost("other", "", "", "", 0, 0)


class Input(NamedTuple):
    shape: Sequence[int]
    dtype: str  # empty unless this is a tensor
    value: str  # of a number, or a list of them

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES.get(self.dtype, 0)

    @property
    def bytes(self) -> int:
        return self.numel * self.itemsize

    def integers(self) -> list[int]:
        return [int(number) for number in self.value.strip("[]").split(",")]


class _Work(NamedTuple):
    flops: int
    written: int  # bytes
    kind: str = "other"
    sizes: str = ""
    read: int | None = None  # bytes, if not those of all the inputs


_DTYPES = {
    **{"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16"},
    **{"c10::Float8_e4m3fn": "fp8", "c10::Float8_e5m2": "fp8", "bool": "bool"},
    **{"long int": "int64", "long": "int64", "int": "int32", "short int": "int16"},
    **{"signed char": "int8", "unsigned char": "uint8"},
    **{"c10::complex<float>": "complex64", "c10::complex<double>": "complex128"},
}
_ITEMSIZES = {name: int(re.sub(r"\D", "", name) or 8) // 8 for name in _DTYPES.values()}
_FLOATS = ("fp8", "fp16", "bf16", "fp32", "fp64")


def cost_of(name: str, args: dict[str, Any]) -> Cost:
    """`args` are those of the op's event in a Chrome trace."""
    columns = [args.get(key, ()) for key in ("Input Dims", "Input type", "Concrete Inputs")]
    inputs = [
        Input(shape or (), _DTYPES.get(dtype or "", ""), value or "")
        for shape, dtype, value in zip_longest(*columns)
    ]
    tensors = [x for x in inputs if x.dtype]
    try:
        work = _formula(name)(*inputs)
    except (TypeError, ValueError, IndexError):  # an overload of another form, or nothing recorded
        work = _unknown()
    read = sum(x.bytes for x in tensors) if work.read is None else work.read
    floats = [x for x in tensors if x.dtype in _FLOATS]
    dtype = max(floats or tensors, key=lambda x: x.numel).dtype if tensors else ""
    shapes = describe([x.shape for x in tensors])
    return Cost(work.kind, dtype, shapes, work.sizes, work.flops, read + work.written)


def describe(shapes: Sequence[Sequence[int]]) -> str:
    return " ".join("x".join(map(str, shape)) or "1" for shape in shapes)


def matmul_sizes(batch: int, m: int, n: int, k: int) -> str:
    return f"{f'B={batch},' if batch > 1 else ''}M={m},N={n},K={k}"


@lru_cache(maxsize=None)
def is_wrapper(name: str) -> bool:
    """Whether an aten op only calls others, as `linear` does."""
    has_kernel = _torch.has_kernel_for_dispatch_key
    return name.startswith("aten::_foreach_") or all(
        has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")
        for op in _overloads(name)
    )


@lru_cache(maxsize=None)
def is_free(name: str) -> bool:
    """Whether an aten op touches no element, as a view or an allocation."""
    tags = (tag for op in _overloads(name) for tag in op.tags)
    return (
        any(op.is_view for op in _overloads(name))
        or torch.Tag.inplace_view in tags
        or bool(re.match(r"aten::(_unsafe_view|(new_)?empty|unsafe_split|record_stream|is_)", name))
    )


def _overloads(name: str) -> Iterator[Any]:
    packet = getattr(torch.ops.aten, name.partition("::")[2], None)
    for overload in packet.overloads() if packet else ():
        op = getattr(packet, overload)
        is_out = any(argument.is_out for argument in op._schema.arguments)
        if _torch.has_kernel(op.name()) and not is_out:
            yield op


def _broadcast(*shapes: Sequence[int]) -> int:
    """The number of elements."""
    sizes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return prod(max(group) if min(group) else 0 for group in sizes)


def _matmul(a: Input, b: Input, *_: Input) -> _Work:
    *a_batch, m, k = a.shape
    *b_batch, _k, n = b.shape
    batch = _broadcast(a_batch, b_batch)
    sizes = matmul_sizes(batch, m, n, k)
    return _Work(2 * batch * m * n * k, batch * m * n * a.itemsize, "matmul", sizes)


def _add_matmul(addend: Input, *operands: Input) -> _Work:
    return _matmul(*operands)


def _linear(x: Input, weight: Input, *_: Input) -> _Work:
    rows = x._replace(shape=(prod(x.shape[:-1]), x.shape[-1]))
    return _matmul(rows, weight._replace(shape=weight.shape[::-1]))


def _matmul_backward(dy: Input, a: Input, b: Input, *_: Input) -> _Work:
    work = _matmul(a, b)
    return work._replace(flops=2 * work.flops, written=a.bytes + b.bytes)


def _convolve(x: Input, weight: Input, y: Sequence[int], options: Sequence[Input]) -> _Work:
    """Per weight, one multiply and add for each place of the smaller image."""
    stride, padding, dilation, transposed, _, groups = options[:6]
    places = prod((x.shape if transposed.value == "True" else y)[2:])
    sizes = {"N": x.shape[:1], "C": x.shape[1:2], "H": x.shape[2:], "K": y[1:2], "P": y[2:]}
    sizes.update(R=weight.shape[2:], ph=padding.integers(), U=stride.integers())
    sizes.update(dh=dilation.integers(), g=groups.integers())
    planar = {"H": "W", "P": "Q", "R": "S", "ph": "pw", "U": "V", "dh": "dw"}
    text = ",".join(
        f"{name}={size[0]},{planar[name]}={size[-1]}"
        if name in planar and len(y) == 4
        else f"{name}={describe([size])}"
        for name, size in sizes.items()
    )
    return _Work(2 * x.shape[0] * places * weight.numel, prod(y) * x.itemsize, "matmul", text)


def _convolution(x: Input, weight: Input, bias: Input, *options: Input) -> _Work:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    lists = [option.integers() for option in (stride, padding, dilation, output_padding)]
    y = [x.shape[0], weight.shape[0]]
    if transposed.value == "True":
        y[1] = weight.shape[1] * int(groups.value)
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        step, pad, gap, extra = (values[axis % len(values)] for values in lists)
        reach = gap * (taps - 1) + 1 - 2 * pad
        is_transposed = transposed.value == "True"
        y.append((size - 1) * step + reach + extra if is_transposed else (size - reach) // step + 1)
    return _convolve(x, weight, y, options)


def _convolution_backward(dy: Input, x: Input, weight: Input, _: Input, *options: Input) -> _Work:
    wants_dx, wants_dw, _db = ("True" in word for word in options[6].value.split(","))
    work = _convolve(x, weight, dy.shape, options)
    written = wants_dx * x.bytes + wants_dw * weight.bytes
    return work._replace(flops=(wants_dx + wants_dw) * work.flops, written=written)


def _attention(q: Input, k: Input, v: Input, *_: Input) -> _Work:
    rows, keys = prod(q.shape[:-1]), k.shape[-2]
    sizes = f"B={prod(q.shape[:-2])},Lq={q.shape[-2]},Lk={keys},D={q.shape[-1]}"
    flops = 2 * rows * keys * (q.shape[-1] + v.shape[-1])
    return _Work(flops, rows * v.shape[-1] * q.itemsize, "matmul", sizes)


def _attention_backward(dy: Input, q: Input, k: Input, v: Input, *_: Input) -> _Work:
    """The scores are computed again, and then come four more products."""
    flops = 2 * prod(q.shape[:-1]) * k.shape[-2] * (3 * q.shape[-1] + 2 * v.shape[-1])
    return _attention(q, k, v)._replace(flops=flops, written=q.bytes + k.bytes + v.bytes)


def _pointwise(*inputs: Input) -> _Work:
    tensors = [x for x in inputs if x.dtype]
    count = _broadcast(*(x.shape for x in tensors))
    return _Work(count, count * max((x.numel, x.itemsize) for x in tensors)[1])


def _per_element(flops: int, written: int) -> Callable[..., _Work]:
    """An op that writes so many tensors like its first input."""
    return lambda x, *_: _Work(flops * x.numel, written * x.bytes)


def _copy(to: Input, source: Input, *_: Input) -> _Work:
    is_cast = to.dtype != source.dtype and to.dtype in _FLOATS and source.dtype in _FLOATS
    return _Work(0, to.bytes, "cast" if is_cast else "copy", read=source.bytes)


def _fill(x: Input, *_: Input) -> _Work:
    return _Work(0, x.bytes, read=0)


def _embedding(table: Input, indices: Input, *_: Input) -> _Work:
    moved = indices.numel * table.shape[1] * table.itemsize
    return _Work(0, moved, read=indices.bytes + moved)


def _embedding_backward(dy: Input, indices: Input, rows: Input, *_: Input) -> _Work:
    return _Work(dy.numel, int(rows.value) * dy.shape[-1] * dy.itemsize)


def _nll_loss_backward(dloss: Input, x: Input, labels: Input, *_: Input) -> _Work:
    return _Work(0, x.bytes, read=labels.bytes)


def _read(x: Input, *_: Input) -> _Work:
    return _Work(0, 0, "read")


def _unknown(*_: Input) -> _Work:
    return _Work(0, 0, read=0)


_FORMULAS: dict[str, Callable[..., _Work]] = {
    "mm|bmm|matmul|_scaled_mm|_int_mm": _matmul,
    "addmm_?|baddbmm_?|addbmm_?|_addmm_activation": _add_matmul,
    "linear": _linear,
    "matmul_backward": _matmul_backward,
    "_?convolution": _convolution,
    "convolution_backward": _convolution_backward,
    r"_scaled_dot_product_\w+_backward": _attention_backward,
    r"_scaled_dot_product_(flash|efficient|cudnn|fused)\w+": _attention,
    "copy_": _copy,
    "fill_|zero_|normal_|uniform_|bernoulli_": _fill,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "nll_loss_backward": _nll_loss_backward,
    "|".join(READS): _read,
    r"_(log_|safe_)?softmax(_backward_data)?|native_dropout\w*": _per_element(5, 1),
    r"\w+_(layer|batch|group|rms)_norm\w*": _per_element(8, 1),
    r"sum|mean|a?max|a?min|argm(ax|in)|any|all|\w+_pool\dd(_with_indices)?": _per_element(1, 0),
    "linalg_vector_norm|norm|var|var_mean|std|dot": _per_element(2, 0),
    "cumsum|triu_?|tril_?|flip|roll": _per_element(1, 1),
    r"where|masked_fill_?|(gelu|silu|hardswish|leaky_relu)(_|_backward)?|mse_loss\w*": _pointwise,
}


@lru_cache(maxsize=None)
def _formula(name: str) -> Callable[..., _Work]:
    if not name.startswith("aten::"):
        return _unknown
    for pattern, formula in _FORMULAS.items():
        if re.fullmatch(f"aten::({pattern})", name):
            return formula
    is_pointwise = any(torch.Tag.pointwise in op.tags for op in _overloads(name))
    return _pointwise if is_pointwise else _unknown

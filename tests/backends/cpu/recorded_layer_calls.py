"""The kernel calls of the conformance suite's layer cases, as compare_layers.cpp reads them."""

import ctypes
import functools
from unittest import mock

import torch

import apex_adapt
from apex_adapt import conformance
from apex_adapt.conformance import _layer_ops
from apex_adapt.dispatch._layer_contract import layer_ops
from apex_adapt.dispatch._registry import load_backend

ELEMENTS = [
    None,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.bool,
    torch.int32,
    torch.int64,
]
LARGEST = 13_000  # elements, since an emulator runs them


def encoded(name, value, is_result):
    number = value if isinstance(value, (int, float)) else 0
    words = [name, float(number), int(number), value if isinstance(value, str) else "-"]
    if not isinstance(value, torch.Tensor):
        return " ".join(map(str, [*words, 0, 0, 0])).encode() + b"\n"
    layout = list(zip(value.shape, value.stride()))
    span = 1 + sum((size - 1) * stride for size, stride in layout) if value.numel() else 0
    length = span * value.element_size()
    words += [
        ELEMENTS.index(value.dtype),
        value.dim(),
        *(n for pair in layout for n in pair),
        length,
    ]
    data = bytes(length) if is_result else ctypes.string_at(value.data_ptr(), length)
    return " ".join(map(str, words)).encode() + b"\n" + data


@functools.lru_cache(maxsize=None)
def recorded_layer_calls():
    backend, calls = load_backend("cpu"), {}
    launch = backend._launch_layer

    def record(name, device, signature, values):
        op = layer_ops()[name]
        if all(x.numel() <= LARGEST for x in values if isinstance(x, torch.Tensor)):
            kind = [(x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in values]
            named = zip([*op.arguments, *op.results], values)
            parts = [encoded(key, value, key in op.results) for key, value in named]
            calls[(name, *kind)] = f"{name} {len(parts)}\n".encode() + b"".join(parts)
        launch(name, device, signature, values)

    apex_adapt.use_profile("cpu")
    with mock.patch.object(backend, "_launch_layer", record):
        for case in conformance.cases():
            # Round a large mean, the order of a sum shows.
            if case.run.func is _layer_ops.run and "large_mean" not in case.name:
                case.run()
    assert {name for name, *_ in calls} == backend._kernels.layer_ops
    return list(calls.values())

"""Runs Triton kernels on the simulated NPU, in triton-ascend's own interpreter.

The simulated device's memory is the host's, so the interpreter works on it in place. Each launch
is logged, with the bytes that it loads and stores, and its variant is kept for `lowering.py`.
"""

import dataclasses
import functools
import inspect
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, driver, interpreter
from triton.triton_patch.language import semantic, standard

from . import VARIANTS_VARIABLE
from .kernels import _require

CORES = 40  # the vector cores of an Ascend910B3

_variants = []  # each kernel that has been launched, with its signature and its constants


def interpret_on(device):
    properties = {"num_vectorcore": CORES}
    utils = SimpleNamespace(get_device_properties=lambda index: properties)
    # torchao asks for the benchmarker as it is imported.
    driver.set_active(SimpleNamespace(utils=utils, get_benchmarker=lambda: None))
    _mend_the_interpreter()

    builder, executor = interpreter.interpreter_builder, interpreter.GridExecutor
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    run, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    moved = []

    def launch(self, *args):
        tensors = [x for x in args if torch.is_tensor(x)]
        here = torch.device("npu", torch.npu.current_device())
        _require(all(x.device == here for x in tensors), "tensors on the current device")
        _require(0 < self.grid[0] <= CORES, "a program for each core at most")
        _keep_variant(self, args)
        moved.clear()
        with np.errstate(all="ignore"):
            run(self, *args)
        device.note_launch(f"triton_{self.fn.__name__}")
        device.count_traffic(f"triton_{self.fn.__name__}", sum(moved))

    def count(pointers, mask):
        moved.append(
            np.count_nonzero(mask.data) * pointers.get_element_ty().primitive_bitwidth // 8
        )

    def counted_load(pointers, mask, *rest):
        count(pointers, mask)
        return load(pointers, mask, *rest)

    def counted_store(pointers, values, mask, *rest):
        count(pointers, mask)
        return store(pointers, values, mask, *rest)

    executor.__call__ = launch
    builder.create_masked_load, builder.create_masked_store = counted_load, counted_store


def _mend_the_interpreter():
    builder = interpreter.interpreter_builder
    # It truncates to bf16, and loses NaN, where the chip's cast rounds to the nearest even.
    interpreter._convert_float = _convert_float
    # It has no counterpart of the hint that makes a cast saturate, so the range is checked.
    semantic.compile_hint = lambda *_: None
    cast = builder.cast_impl

    def checked_cast(source, dtype):
        result = cast(source, dtype)
        if dtype.scalar in (tl.int8, tl.int16):
            _require((result.data == source.data).all(), "a cast in range")
        return result

    builder.cast_impl = checked_cast
    # For speed: at every op it would patch the language, build a table, and check for overflow.
    patch_language = interpreter._patch_lang

    @functools.lru_cache(maxsize=None)
    def patch_once(function):
        patch_language(function)
        tl.tensor.__index__ = lambda self: self.handle.data.item()  # as numpy 2.4 wants

    interpreter._patch_lang = patch_once
    np_dtype = functools.lru_cache(maxsize=None)(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda x: np_dtype(tl.uint64 if x.scalar.is_ptr() else x.scalar)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It does not know its own two maxima, and would take them element by element.
    maxima = {
        standard._elementwise_max_default: np.fmax.reduce,
        standard._elementwise_max_propagate_nan: np.max,
    }
    reduce = interpreter.ReduceOps.apply_impl

    def quick_reduce(self, inputs):
        known = maxima.get(self.combine_fn)
        return self.min_max(inputs[0], known) if known else reduce(self, inputs)

    interpreter.ReduceOps.apply_impl = quick_reduce


def _convert_float(values, source, target, rounding):
    if source == tl.bfloat16:
        return values.astype(np.uint32) << 16
    bits = np.ascontiguousarray(values).view(np.uint32)
    rounded = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _keep_variant(executor, args):
    signature, constants = {}, {}
    for name, value in zip(inspect.signature(executor.fn).parameters, args):
        if name not in executor.constexprs:
            signature[name] = JITFunction._type_of(JITFunction._key_of(value))
        else:
            constants[name] = {"dtype": value.name} if isinstance(value, tl.dtype) else value
    kernel = dict(module=executor.fn.__module__, name=executor.fn.__name__)
    variant = dict(kernel, signature=signature, constants=constants)
    if variant not in _variants and VARIANTS_VARIABLE in os.environ:
        _variants.append(variant)
        Path(os.environ[VARIANTS_VARIABLE]).write_text(json.dumps(_variants))

"""O1's casts: `torch.autocast`, left on for the thread, with its op lists made up to ours.

Outside a prepared model, a filter stands before autocast and lets plain fp32 data past it. The
filter is Python, so a model switches it off for its forward.
"""

from __future__ import annotations

import os
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch
from torch import Tensor

from .. import _torch
from ..dispatch import _patches
from . import _frames
from ._cast_lists import DISPUTED, RECURRENT, RULES
from ._nested import leaves, map_leaves

_DTYPE_NAMES = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
_FILTER = _torch.parse_dispatch_key(_patches.BEFORE_AUTOCAST)
_FILTER_KEYS = _torch.DispatchKeySet(_FILTER)

# Some device's autocast narrows these too, which torch's own layers call.
_INNER_PRODUCTS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")


class _Casts:
    """The casts of one device type, in force from construction until `remove`."""

    def __init__(
        self, device_type: str, half: torch.dtype, moved: Mapping[str, str], verbose: bool
    ) -> None:
        self.device_type, self._verbose, self._is_removed = device_type, verbose, False
        self._before = (
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_cache_enabled(),
        )
        key = "Autocast" + _torch.dispatch_key_for_device(device_type)
        self._keys = _torch.DispatchKeySet(getattr(_torch.DispatchKey, key))

        has_rule = _torch.has_kernel_for_dispatch_key
        recurrent = {} if has_rule("aten::_cudnn_rnn", key) else RECURRENT
        kernels = {
            op: self._kernel(op, rule)
            for name, rule in {**RULES, **recurrent, **moved}.items()
            for op in _overloads(name)
            # torch's own rule does not print.
            if verbose or name in moved or name in DISPUTED or not has_rule(op.name(), key)
        }
        narrowing = [name for name, x in {**RULES, **RECURRENT, **moved}.items() if x == "half"]
        # Compiled code calls this one, and other code reaches it through conv2d and its like.
        narrowing = [name for name in narrowing if name != "convolution"]
        filtered = [op for name in (*narrowing, *_INNER_PRODUCTS) for op in _overloads(name)]
        _patches.autocast_rules.apply(key, kernels)
        _patches.autocast_filter.apply({op: self._filter(op) for op in filtered})
        _patches.compiled_backward_without_autocast.apply()
        # The cache of cast weights goes stale whenever a weight changes outside a step.
        self._set(True, half, False)
        self.switch(True)

    def remove(self) -> None:
        self.switch(False)
        self._is_removed = True
        self._set(*self._before)
        _patches.autocast_rules.undo()
        _patches.autocast_filter.undo()
        _patches.compiled_backward_without_autocast.undo()

    def switch(self, on: bool) -> None:
        if not self._is_removed:  # A block of `switched` may outlast a reset.
            torch.set_autocast_enabled(self.device_type, on)
            _torch.set_key_included(_FILTER, on)

    def cast(self, rule: str, arguments: Any, function: Any) -> Any:
        """Casts the floating tensors on this device type, but never fp64 ones."""
        if rule == "promote" and not self._are_mixed(arguments):
            return arguments
        dtype = torch.get_autocast_dtype(self.device_type) if rule == "half" else torch.float32
        for x in leaves(arguments) if self._verbose else ():
            if self._is_eligible(x) and x.dtype != dtype:
                name = getattr(function, "__name__", function)
                print(f"{_DTYPE_NAMES[x.dtype]}->{_DTYPE_NAMES[dtype]} ({name})")
        return map_leaves(lambda x: x.to(dtype) if self._is_eligible(x) else x, arguments)

    def _are_mixed(self, arguments: Any) -> bool:
        return len({x.dtype for x in leaves(arguments) if self._is_eligible(x)}) > 1

    def _is_eligible(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and value.dtype in _DTYPE_NAMES
            and value.device.type == self.device_type
        )

    def _kernel(self, op: Any, rule: str) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with _torch.ExcludeDispatchKeyGuard(self._keys):
                if kwargs.get("dtype") is None:  # an explicit dtype decides for itself
                    args, kwargs = self.cast(rule, (args, kwargs), op.overloadpacket)
                return op(*args, **kwargs)

        return _frames.under(None, kernel)

    def _filter(self, op: Any) -> Callable[..., Any]:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            with _torch.ExcludeDispatchKeyGuard(_FILTER_KEYS):
                if _is_in_autocast_block():
                    return op(*args, **kwargs)
                operands = [x for x in leaves((args, kwargs)) if self._is_eligible(x)]
                half = next((x.dtype for x in operands if x.dtype is not torch.float32), None)
                if half is not None:
                    with _autocast_dtype(self.device_type, half):
                        return op(*args, **kwargs)
                if any(x.requires_grad for x in operands):
                    return op(*args, **kwargs)
                with _torch.ExcludeDispatchKeyGuard(self._keys):
                    return op(*args, **kwargs)

        return _frames.under(None, kernel)

    def _set(self, enabled: bool, dtype: torch.dtype, cache: bool) -> None:
        torch.set_autocast_enabled(self.device_type, enabled)
        torch.set_autocast_dtype(self.device_type, dtype)
        torch.set_autocast_cache_enabled(cache)


def _is_in_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@contextmanager
def _autocast_dtype(device_type: str, half: torch.dtype) -> Iterator[None]:
    before = torch.get_autocast_dtype(device_type)
    try:
        torch.set_autocast_dtype(device_type, half)
        with _torch.ExcludeDispatchKeyGuard(_FILTER_KEYS):
            yield
    finally:
        torch.set_autocast_dtype(device_type, before)


def _overloads(name: str) -> Iterator[Any]:
    """The functional forms of an op. The in-place and `out=` forms keep their given dtype."""
    packet = getattr(torch.ops.aten, name, None)  # None in a torch that predates the op
    for overload in packet.overloads() if packet else ():
        op = getattr(packet, overload)
        if _torch.has_kernel(op.name()) and not op._schema.is_mutable:
            yield op


_casts: _Casts | None = None


def install(device_type: str, half: torch.dtype, moved: Mapping[str, str], verbose: bool) -> None:
    global _casts
    remove()
    _casts = _Casts(device_type, half, moved, verbose)


def remove() -> None:
    global _casts
    if _casts is not None:
        _casts.remove()
        _casts = None


def active() -> _Casts | None:
    """The casts, if they are on in this thread."""
    return _casts if _casts is not None and torch.is_autocast_enabled(_casts.device_type) else None


def in_model(half: torch.dtype) -> ContextManager[Any]:
    """For a prepared model's forward: autocast alone, in the model's own dtype."""
    if _casts is None:
        return nullcontext()
    device_type = _casts.device_type
    if torch.compiler.is_compiling():  # which follows only torch's own context
        return torch.autocast(device_type, half, torch.is_autocast_enabled(device_type), False)
    return _autocast_dtype(device_type, half)


def is_in_model() -> bool:
    return torch.compiler.is_compiling() or _torch.is_key_excluded(_FILTER)


@contextmanager
def switched(on: bool) -> Iterator[None]:
    casts = _casts
    if casts is None:
        yield
        return
    was_on = torch.is_autocast_enabled(casts.device_type)
    try:  # In a `finally`, Ctrl-C could cut the only switch back short.
        casts.switch(on)
        yield
        casts.switch(was_on)
    except BaseException:
        casts.switch(was_on)
        raise


def disable_casts() -> ContextManager[Any]:
    """Switches O1's casts, if there are any, off in this thread for a `with` block."""
    if torch.compiler.is_compiling():  # which follows only torch's own context
        return (
            nullcontext() if _casts is None else torch.autocast(_casts.device_type, enabled=False)
        )
    return switched(False)


def _switch_off_in_child() -> None:
    if _casts is not None:
        _casts.switch(False)


os.register_at_fork(after_in_child=_switch_off_in_child)  # a data worker's maths stays fp32

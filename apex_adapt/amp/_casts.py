"""O1's casts: `torch.autocast`, left on for the thread, with its op lists made up to ours."""

from __future__ import annotations

import os
import warnings
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, ContextManager, Iterator, Mapping

import torch
from torch import Tensor

from .. import _torch
from . import _compiler
from ._cast_lists import DISPUTED, RECURRENT, RULES
from ._nested import leaves, map_leaves

_DTYPE_NAMES = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "BFloat16"}


class _Casts:
    """The casts of one device type, in force from construction until `remove`."""

    def __init__(
        self, device_type: str, half: torch.dtype, moved: Mapping[str, str], verbose: bool
    ) -> None:
        self.device_type, self.half, self._verbose = device_type, half, verbose
        self._before = (
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_cache_enabled(),
        )
        self._library = torch.library.Library("aten", "IMPL")
        self._key = "Autocast" + _torch.dispatch_key_for_device(device_type)

        has_rule = _torch.has_kernel_for_dispatch_key
        recurrent = {} if has_rule("aten::_cudnn_rnn", self._key) else RECURRENT
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered")
            for name, rule in {**RULES, **recurrent, **moved}.items():
                for op in _overloads(name):
                    replaces = verbose or name in moved or name in DISPUTED  # torch's rule is mute
                    if replaces or not has_rule(op.name(), self._key):
                        self._library.impl(op, self._kernel(op, rule), self._key)
        # The cache of cast weights goes stale whenever a weight changes outside a step.
        self._set(True, half, False)
        _compiler.trace_backward_without_casts()

    def remove(self) -> None:
        self._library._destroy()
        self._set(*self._before)

    def cast(self, rule: str, arguments: Any, function: Any) -> Any:
        """Casts the floating tensors on this device type, but never fp64 ones."""
        if rule == "promote" and not self._are_mixed(arguments):
            return arguments
        dtype = self.half if rule == "half" else torch.float32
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
        keys = _torch.DispatchKeySet(getattr(_torch.DispatchKey, self._key))

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with _torch.ExcludeDispatchKeyGuard(keys):
                if kwargs.get("dtype") is None:  # an explicit dtype decides for itself
                    args, kwargs = self.cast(rule, (args, kwargs), op.overloadpacket)
                return op(*args, **kwargs)

        return kernel

    def _set(self, enabled: bool, dtype: torch.dtype, cache: bool) -> None:
        torch.set_autocast_enabled(self.device_type, enabled)
        torch.set_autocast_dtype(self.device_type, dtype)
        torch.set_autocast_cache_enabled(cache)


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


@contextmanager
def switched(on: bool) -> Iterator[None]:
    casts = _casts
    if casts is None:
        yield
        return
    was_on = torch.is_autocast_enabled(casts.device_type)

    def restore() -> None:
        if _casts is casts:  # not after a reset inside the block
            torch.set_autocast_enabled(casts.device_type, was_on)

    try:  # In a `finally`, Ctrl-C could cut the only call of `restore` short.
        torch.set_autocast_enabled(casts.device_type, on)
        yield
        restore()
    except BaseException:
        restore()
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
        torch.set_autocast_enabled(_casts.device_type, False)


os.register_at_fork(after_in_child=_switch_off_in_child)  # a data worker's maths stays fp32

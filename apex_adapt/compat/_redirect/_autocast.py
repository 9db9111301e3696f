"""Adds to the target's autocast the ops that CUDA's runs in fp32, or in their widest dtype.

The CPU's own list is shorter. It would leave sums, powers and softmax in fp16, to overflow.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ... import _torch
from ...amp._cast_lists import RULES
from ...amp._nested import leaves, map_leaves
from ._target import Target

_NARROW = (torch.float16, torch.bfloat16)

_library = torch.library.Library("aten", "IMPL")


def redirect(target: Target) -> None:
    key = "Autocast" + _torch.dispatch_key_for_device(target.device_type)
    has_rule = _torch.has_kernel_for_dispatch_key
    for name in _torch.all_op_names():
        packet, _, overload = name.replace("aten::", "").partition(".")
        rule = RULES.get(packet)
        if rule in ("float", "promote") and has_rule(name, "AutocastCUDA"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not has_rule(name, key):
                _library.impl(op, _kernel(op, key, target.device_type, rule == "float"), key)


def _kernel(op: Any, key: str, device_type: str, always: bool) -> Callable[..., Any]:
    keys = _torch.DispatchKeySet(getattr(_torch.DispatchKey, key))

    def dtype_of(x: Any) -> torch.dtype | None:
        return x.dtype if isinstance(x, torch.Tensor) and x.device.type == device_type else None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with _torch.ExcludeDispatchKeyGuard(keys):
            if always or torch.float32 in map(dtype_of, leaves(args)):
                args = map_leaves(lambda x: x.float() if dtype_of(x) in _NARROW else x, args)
            return op(*args, **kwargs)

    return kernel

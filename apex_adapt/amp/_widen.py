"""Half matmuls on a CPU that has no instructions for them: computed in fp32, then rounded.

That is what a tensor core does, so overflows appear where they would on a GPU, and it is an order
of magnitude faster than torch's own emulation. The kernels sit just above the device's, below
autograd, so they also serve backward and O2 and leave every other op alone.
"""

from __future__ import annotations

from typing import Any, Callable, Collection

import torch
from torch import Tensor

from .. import _torch
from ..dispatch import _patches
from . import _frames

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OPS = (
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv"),
    *("convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward"),
)


def is_slow(dtype: torch.dtype) -> bool:
    """Whether torch has to emulate this CPU's matmuls in `dtype`."""
    if not torch.backends.mkldnn.is_available():
        return True
    ops = torch.ops.mkldnn
    probe = (
        ops._is_mkldnn_fp16_supported if dtype is torch.float16 else ops._is_mkldnn_bf16_supported
    )
    return not probe()


def widen(dtypes: Collection[torch.dtype]) -> None:
    """Widens the matmuls of exactly these dtypes from now on."""
    _patches.widened_matmuls.undo()
    if dtypes:
        ops = {name: getattr(torch.ops.aten, name).default for name in _OPS}
        _patches.widened_matmuls.apply({op: _kernel(op, name, dtypes) for name, op in ops.items()})


def _kernel(op: Any, name: str, dtypes: Collection[torch.dtype]) -> Callable[..., Any]:
    def kernel(keys: _torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(_torch.DispatchKey.BackendSelect)
        half = args[0].dtype
        if half not in dtypes or not _can_widen(name, args):
            return op.redispatch(keys, *args, **kwargs)

        def up(x: Any) -> Any:
            return x.float() if isinstance(x, Tensor) and x.dtype is half else x

        result = op.redispatch(keys, *map(up, args), **{k: up(v) for k, v in kwargs.items()})
        if name == _ATTENTION:
            return result[0].to(half), result[1]  # the log-sum-exp is fp32 in any case
        if isinstance(result, Tensor):
            return result.to(half)
        return tuple(x if x is None else x.to(half) for x in result)

    return _frames.under(None, kernel)


def _can_widen(name: str, args: tuple[Any, ...]) -> bool:
    """Operands of mixed dtypes go on to torch, which refuses them as it would on a GPU."""
    operands = [x for x in args if isinstance(x, Tensor)]
    if name.startswith(_ATTENTION):
        operands = operands[:3]
    return all(
        x.is_cpu and x.layout is torch.strided and x.dtype is args[0].dtype for x in operands
    )

"""Lets fp32 tensors take part in a 16-bit model: buffers, kept modules' results, and inputs.

They are plain tensors, so whatever torch does with two dtypes stands, and `half + float` is fp32.
Only the ops that torch refuses on two dtypes get a rule here, and a matmul's is to round.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..optimizers._storage import HALVES
from ._cast_lists import HALF, RECURRENT
from ._nested import SCALARS, leaves, map_leaves

WIDE = (torch.float32, torch.float64)

IS_TRACEABLE = torch.__version__ >= "2.7"

_PRODUCTS = """
    __matmul__ __rmatmul__ linalg_matmul dot vdot inner tensordot bilinear embedding_bag
    grouped_mm multi_head_attention_forward linear_cross_entropy
"""
_PROMOTED = """
    lerp index_add index_copy index_put index_reduce masked_scatter put scatter scatter_add
    scatter_reduce grid_sample grid_sampler cdist cross linalg_cross complex polar heaviside stft
    meshgrid cartesian_prod histogram histogramdd allclose isclose _weight_norm
    cholesky_solve linalg_ldl_solve linalg_lstsq linalg_lu_solve linalg_solve linalg_solve_ex
    linalg_solve_triangular linalg_tensorsolve lu_solve triangular_solve
    linalg_householder_product ormqr grid_sampler_2d grid_sampler_3d _sparse_mm _sparse_addmm
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy nll_loss mse_loss
    huber_loss smooth_l1_loss multi_margin_loss
"""
_IN_PLACE = """
    __setitem__ lerp_ index_add_ index_copy_ index_put_ index_reduce_ masked_scatter_ put_ scatter_
    scatter_add_ scatter_reduce_ heaviside_ addbmm_ addmm_ addmv_ addr_ baddbmm_
"""

_Call = Callable[..., Any]


def _product(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    out = kwargs.get("out")
    return _call_in(half if out is None else out.dtype, func, args, kwargs)


def _promoted(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    is_double = torch.float64 in _float_dtypes((args, kwargs))
    return _product(func, args, kwargs, torch.float64 if is_double else torch.float32)


def _norm(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    """The input may be beyond the range of 16 bits. The result is not."""
    return _promoted(func, args, kwargs, half).to(half)


def _norm_with_statistics(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    """The running statistics are written to, so they must not be cast."""
    mean = kwargs["running_mean"] if "running_mean" in kwargs else args[1]
    if mean is None:
        return _norm(func, args, kwargs, half)
    return _call_in(mean.dtype, func, args, kwargs).to(half)


def _in_place(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    if not args[0].is_floating_point():
        return func(*args, **kwargs)
    return _call_in(args[0].dtype, func, args, kwargs)


def _foreach_lerp(func: _Call, args: Any, kwargs: Any, half: torch.dtype) -> Any:
    starts, ends, *rest = args
    return func(starts, [end.to(start.dtype) for start, end in zip(starts, ends)], *rest, **kwargs)


_RULES = {
    **dict.fromkeys([*HALF, *RECURRENT, *_PRODUCTS.split()], _product),
    **dict.fromkeys(_PROMOTED.split(), _promoted),
    **dict.fromkeys(["layer_norm", "group_norm", "rms_norm"], _norm),
    **dict.fromkeys(["batch_norm", "instance_norm"], _norm_with_statistics),
    **dict.fromkeys(_IN_PLACE.split(), _in_place),
    **dict.fromkeys(["_foreach_lerp", "_foreach_lerp_"], _foreach_lerp),
}


def call_mixed(func: _Call, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of torch, by its rule if it has one and needs it."""
    name = func.__name__
    if name in _RULES:
        dtypes = _float_dtypes((args, kwargs))
        halves = [dtype for dtype in dtypes if dtype in HALVES]
        if halves and any(dtype != halves[0] for dtype in dtypes):
            return _RULES[name](func, args, kwargs, halves[0])
    return func(*args, **kwargs)


class _Mixing(TorchFunctionMode):
    def __torch_function__(
        self, func: _Call, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _RULES:
            return call_mixed(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


_MIXING = _Mixing()


def run(function: _Call, args: Any, kwargs: dict[str, Any], holds_wide: bool) -> Any:
    """Calls a model's code, under the rules if it holds a wide tensor or is given one.

    They cost a Python call for each op, so they are off in the rest of the model.
    """
    if torch.compiler.is_dynamo_compiling():
        if IS_TRACEABLE and (holds_wide or has_wide(args, kwargs)):
            with _Mixing():
                return function(*args, **kwargs)
        return function(*args, **kwargs)
    was_on = _is_on()
    try:
        if was_on:
            _torch.pop_function_mode()
        if holds_wide or has_wide(args, kwargs):
            _torch.push_function_mode(_MIXING)
        return function(*args, **kwargs)
    finally:
        if _is_on():
            _torch.pop_function_mode()
        if was_on:
            _torch.push_function_mode(_MIXING)


def as_now(function: _Call) -> _Call:
    """For code that checkpointing runs again in backward, which must get the same rules."""
    if not _is_on():
        return function
    return lambda *args, **kwargs: run(function, args, kwargs, holds_wide=True)


def has_wide(values: Iterable[Any], named: dict[str, Any] | None = None) -> bool:
    for value in (*values, *named.values()) if named else values:
        if isinstance(value, Tensor):
            if value.dtype in WIDE:
                return True
        elif type(value) is tuple:  # the commonest container, which `leaves` is slow on
            if has_wide(value):
                return True
        elif not isinstance(value, SCALARS) and any(x in WIDE for x in _float_dtypes(value)):
            return True
    return False


def _is_on() -> bool:
    count = _torch.function_mode_count()
    return count > 0 and _torch.function_mode_at(count - 1) is _MIXING


def _float_dtypes(values: Any) -> list[torch.dtype]:
    return [x.dtype for x in leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def _call_in(dtype: torch.dtype, func: _Call, args: Any, kwargs: Any) -> Any:
    def cast(x: Any) -> Any:
        return x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x

    return func(*map_leaves(cast, args), **map_leaves(cast, kwargs))

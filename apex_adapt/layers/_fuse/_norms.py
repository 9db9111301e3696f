"""LayerNorm and RMSNorm: torch's own, and the forms that models write by hand."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import product
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._arguments import autocast_dtype
from .._norm import normalize
from .._norm_modules import FusedLayerNorm, FusedRMSNorm
from ._swap import Fused, Swap, is_ordinary, note_unfused
from ._trial import Unproven, agree, argument_names, noise, twin, users_code

_NAMED_AS_A_NORM = re.compile("(layer|rms)_?norm", re.IGNORECASE)
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_USUAL_EPS = (1e-5, 1e-6)  # tried where a forward has its eps written in
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_RANKS = (4, 3, 2)
_ANY_WIDTH = 37  # for a norm that has no size; a prime, so that a norm over groups fails


def find_norm(module: nn.Module) -> list[Swap]:
    original = type(module)
    is_norm = any(_NAMED_AS_A_NORM.search(base.__name__) for base in original.__mro__)
    if not is_norm or isinstance(module, (FusedLayerNorm, FusedRMSNorm)):
        return []
    if next(module.children(), None) is not None:
        raise Unproven("has submodules or parametrizations")
    if original.forward is nn.LayerNorm.forward:
        return [Swap(module, TorchLayerNorm, {})]
    if original.forward is nn.RMSNorm.forward:
        return [Swap(module, TorchRMSNorm, {"_widens_eps": _widens_default_eps()})]
    return [Swap(module, WrittenNorm, _Trial(module).facts())]


class _FusedNorm(Fused):
    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        (x,) = (*args, *kwargs.values())
        if is_ordinary(x):
            return self._normalize(x)
        note_unfused("norm", x, "a nested or subclassed tensor")
        return self._own_forward(x)

    def _normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class TorchLayerNorm(_FusedNorm):
    def _normalize(self: Any, x: Tensor) -> Tensor:
        shape, dtype = self.normalized_shape, _dtype_of(F.layer_norm, x, self.weight)
        return normalize(x, self.weight, self.bias, shape, self.eps, True, False, dtype)


class TorchRMSNorm(_FusedNorm):
    _facts = ("_widens_eps",)
    _widens_eps: bool

    def _normalize(self: Any, x: Tensor) -> Tensor:
        dtype, eps = _dtype_of(F.rms_norm, x, self.weight), self.eps
        if eps is None:
            widened = torch.promote_types(x.dtype, torch.float32)
            eps = torch.finfo(widened if self._widens_eps else _dtype_of(F.rms_norm, x)).eps
        return normalize(x, self.weight, None, self.normalized_shape, eps, False, False, dtype)


def _widens_default_eps() -> bool:
    """In older versions of torch it is a 16-bit input's own epsilon, which would swamp 0.01."""
    return bool(F.rms_norm(torch.tensor([0.01]).bfloat16(), [1]) > 0.9)


def _dtype_of(norm: Callable[..., Tensor], x: Tensor, weight: Tensor | None = None) -> torch.dtype:
    """Whether torch's norm widens a 16-bit input depends on the device, the version and amp."""
    unmixed = weight is None or weight.dtype is x.dtype
    if x.element_size() > 2 or (unmixed and autocast_dtype(x) is None):
        return x.dtype
    shape = (1,) if weight is None else weight.shape
    return norm(x.new_empty(0, *shape), shape, weight).dtype


class Form(NamedTuple):
    """normalized(x) * (offset + weight) + bias. The defaults are Llama's RMSNorm."""

    centered: bool = False
    offset: float = 0.0
    eps: float | None = None
    """Used where the module has no attribute for it."""

    weight_name: str | None = "weight"
    bias_name: str | None = None
    axes: Mapping[int, int] | None = None
    """The normalized axis for each proved rank of input, unless it is always the last."""

    contiguous: bool = False
    """Whether a result over axis 1 is contiguous, as later code may then call `view` on it."""


class WrittenNorm(_FusedNorm):
    _facts = ("_form", "_eps_name", "_result_dtypes")
    _form = Form()
    _eps_name: str | None
    _result_dtypes: Mapping[tuple[torch.dtype, torch.dtype], torch.dtype]

    def _normalize(self, x: Tensor) -> Tensor:
        form = self._form
        axis = -1 if form.axes is None else form.axes.get(x.dim())
        if axis is None:
            note_unfused("norm", x, "an input of a rank that failed its trial")
            return self._own_forward(x)
        weight = getattr(self, form.weight_name) if form.weight_name else None
        bias = getattr(self, form.bias_name) if form.bias_name else None
        eps: Any = getattr(self, self._eps_name) if self._eps_name else form.eps
        dtype = self._result_dtype(x, weight)
        rows = x if axis == -1 else x.movedim(axis, -1)
        y = normalize(
            rows, weight, bias, rows.shape[-1], eps, form.centered, False, dtype, offset=form.offset
        )
        if axis == -1:
            return y
        return y.movedim(-1, axis).contiguous() if form.contiguous else y.movedim(-1, axis)

    def _result_dtype(self, x: Tensor, weight: Tensor | None) -> torch.dtype:
        """Autocast may widen a 16-bit input. The module shows whether, on an empty batch."""
        dtype = self._result_dtypes.get((x.dtype, x.dtype if weight is None else weight.dtype))
        if dtype is None or (x.element_size() == 2 and autocast_dtype(x) is not None):
            return self._own_forward(x.new_empty(0, *x.shape[1:]) if x.dim() > 1 else x).dtype
        return dtype


class _Trial:
    """Finds the `Form` of a hand-written norm."""

    def __init__(self, module: nn.Module) -> None:
        state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        shapes = {tuple(tensor.shape) for tensor in state.values()} or {_declared_shape(module)}
        if len(state) > 2 or [len(shape) for shape in shapes] != [1]:
            raise Unproven("has a forward of its own, and other state than a 1-D weight and bias")
        ((self.width,),) = shapes
        if self.width < 2:
            raise Unproven("has too small a weight for a trial; fuse the model before sharding it")
        if len(argument_names(module)) != 1:
            raise Unproven("takes more than one argument")
        self.module = module
        self.state = {name: noise(self.width).requires_grad_() for name in state}
        named = (name for name in _EPS_NAMES if isinstance(getattr(module, name, None), float))
        self.eps_name = next(named, None)

    def facts(self) -> dict[str, Any]:
        layouts, errors = list(product(_RANKS, (-1, 1))), []
        for rank, axis in layouts:
            try:
                for form in self._candidates():
                    if self._holds(form, rank, axis):
                        return self._complete(form, self._input(form, rank, axis)[1])
            except Unproven as error:
                errors.append(error)
        if len(errors) == len(layouts):
            raise errors[0]
        raise Unproven("does not compute a LayerNorm or an RMSNorm that there is a kernel for")

    def _candidates(self) -> list[Form]:
        weight, bias, *_ = *sorted(self.state, key=lambda name: name == "bias"), None, None
        centerings = (True,) if bias else (False, True)
        offsets = (0.0, 1.0) if weight else (0.0,)
        epsilons = (getattr(self.module, self.eps_name),) if self.eps_name else _USUAL_EPS
        return [
            Form(centered, offset, eps, weight, bias)
            for centered, offset, eps in product(centerings, offsets, epsilons)
        ]

    def _complete(self, form: Form, x: Tensor) -> dict[str, Any]:
        """Adds the layouts and the dtypes to a form that holds for the input `x`."""
        axes = {}
        for rank, axis in product(_RANKS, (1, -1)):
            with suppress(Unproven):
                if self._holds(form, rank, axis):
                    axes[rank] = axis
        if axes != dict.fromkeys(_RANKS, -1):
            form = form._replace(axes=axes, contiguous=self._call(x).is_contiguous())
        dtypes = {}
        for input_dtype, weight_dtype in product(_FLOATS, _FLOATS):
            with suppress(Unproven):  # torch's own ops refuse some pairs
                result = self._call(x.to(input_dtype), weight_dtype)
                dtypes[input_dtype, weight_dtype] = result.dtype
        self._call(x[:0])  # as `_result_dtype` will
        return {"_form": form, "_eps_name": self.eps_name, "_result_dtypes": dtypes}

    def _input(self, form: Any, rank: int, axis: int) -> tuple[Tensor, Tensor]:
        """Off centre, and at magnitudes where eps dominates, where it is lost, and where a clamp
        acts. The leaf comes first, whose gradient has one magnitude throughout."""
        leaf = (noise(3, *[2] * (rank - 2), self.width) + 1).requires_grad_()
        magnitudes = leaf.new_tensor([form.eps**0.5 or 1, 1, 1e5]).view(3, *[1] * (rank - 1))
        return leaf, (leaf * magnitudes).movedim(-1, axis).contiguous()

    def _holds(self, form: Any, rank: int, axis: int) -> bool:
        leaf, x = self._input(form, rank, axis)
        y = x.movedim(axis, -1)
        if form.centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * (y.square().mean(-1, keepdim=True) + form.eps).rsqrt()
        y = y * (form.offset + self.state.get(form.weight_name, 1))
        y = (y + self.state.get(form.bias_name, 0)).movedim(-1, axis)
        inputs = [leaf, *self.state.values()]
        return all(agree(self._call(x, training=mode), y, inputs) for mode in (False, True))

    def _call(self, x: Tensor, dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
        state = {name: tensor.to(dtype) for name, tensor in self.state.items()}
        with users_code():
            return twin(self.module, state, training).forward(x)


def _declared_shape(module: nn.Module) -> tuple[int, ...]:
    shape: Any = getattr(module, "normalized_shape", _ANY_WIDTH)
    return (shape,) if isinstance(shape, int) else tuple(shape)

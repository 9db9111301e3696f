"""A copy of a 16-bit model holds fp32 weights, and rounds them for each call.

So it computes what the model does, and yet can keep an average, whose small updates 16-bit weights
would round away. A copy that is made together with its optimizer is 16-bit, with masters.
A model's own momentum encoder is held in fp32 likewise.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..dispatch._walk import has_plain_storage
from ..optimizers._storage import HALVES
from ..weights._master_weight import View, is_graphs_op
from ..weights._watched import SET_DATA, Exact
from . import _frames
from ._mixed import IS_TRACEABLE, call_mixed
from ._selection import is_scripted

_trained = WeakIdKeyDictionary()  # the weights that a copied optimizer has


class TakesHalves(Tensor):
    """An fp32 tensor that takes 16-bit operands even in `lerp_`. Only its aliases are like it."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _call_uncompiled(func, args, kwargs or {})
        if not IS_TRACEABLE:
            return _call_eagerly(func, args, kwargs or {})
        # While a mode is on, the compiler would send the call back here for ever.
        with _torch.DisableTorchFunction():
            return _call(func, args, kwargs or {})


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func == SET_DATA and args[1].dtype in HALVES:
        args = args[0], args[1].float()
    return call_mixed(func, args, kwargs)


def _call_keeping_class(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.DisableTorchFunctionSubclass():
        if is_graphs_op(func):
            return _Alias._call(func, (), args, kwargs)
        result = _call(func, args, kwargs)
        if func in _ALIASES and isinstance(result, Tensor):
            return result.as_subclass(_Alias)
        return result


_call_uncompiled = _frames.under(None, _call_keeping_class)
_call_eagerly = _torch.disable_dynamo(_call_keeping_class)  # which breaks the graph
_torch.skip_frames_of(TakesHalves.__torch_function__)

_ALIASES = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class _Alias(TakesHalves, View):  # type: ignore[metaclass]
    """The `.data` of a copy's weight."""


class CopiedWeight(TakesHalves, nn.Parameter, metaclass=Exact):
    """A weight of a copy.

    Attributes:
        computes_in: the dtype that it is rounded to for a call.
    """

    computes_in: torch.dtype
    _follows_halves: bool  # The state dict of the model that it was copied from is 16-bit.

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(_values(self).clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter, (_values(self), self.requires_grad)


class Follower(CopiedWeight):  # type: ignore[metaclass]
    """A weight of a momentum encoder.

    Only the call of its own layer rounds it, because the model's `forward` may well update it.
    Anywhere else it is one of the fp32 tensors of `_mixed`.
    """


def is_follower_layer(module: nn.Module) -> bool:
    """A scripted module counts as one layer, since no Python runs inside it."""
    if is_scripted(module):
        return bool(_weights_under(module, Follower))
    kinds = [type(x) is Follower for x in module._parameters.values() if x is not None]
    return bool(kinds) and all(kinds) and not module._modules


def dtype_in_calls(tensor: Tensor) -> torch.dtype:
    return tensor.computes_in if isinstance(tensor, CopiedWeight) else tensor.dtype


def widen(
    weight: Any,
    values: Tensor | None,
    computes_in: torch.dtype,
    of_halves: bool,
    kind: type[CopiedWeight] = CopiedWeight,
) -> None:
    """Makes a weight one of that `kind`, with `values` if given."""
    if weight in _trained and kind is not Follower:
        weight.data = weight.data.to(computes_in)
    elif has_plain_storage(weight) and not isinstance(weight, CopiedWeight):
        weight.grad = None
        weight.data = (weight.data if values is None else values).to(weight.device, torch.float32)
        weight.__class__ = kind
        weight.computes_in, weight._follows_halves = computes_in, of_halves


def make_plain(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if isinstance(tensor, CopiedWeight):
            del tensor.computes_in, tensor._follows_halves
            tensor.__class__ = nn.Parameter  # type: ignore[assignment]


def keep_narrow(weights: Sequence[Any]) -> None:
    """For the weights of a copied optimizer, whether it is copied before the model or after."""
    for weight in weights:
        _trained[weight] = True
        dtype = dtype_in_calls(weight)
        make_plain([weight])
        if weight.dtype != dtype:
            weight.data = weight.data.to(dtype)


class Trained:
    """Stands in an optimizer's state, to call `keep_narrow` in a copy. It becomes None there."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [weight for weight in weights if not isinstance(weight, Follower)]

    def __reduce__(self) -> Any:
        return keep_narrow, (self._weights,)


def plain(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if type(tensor) is _Alias else tensor


class RoundedWeights:
    """Puts 16-bit tensors in the places of a copy's weights, for the time of a call."""

    def __init__(self, module: nn.Module) -> None:
        self._places = _weights_under(
            module, Follower if is_follower_layer(module) else CopiedWeight
        )
        self._rounded: list[Tensor] = []

    def __enter__(self) -> None:
        by_weight: dict[int, Tensor] = {}
        for owner, name, weight in self._places:
            if id(weight) not in by_weight:
                by_weight[id(weight)] = _rounded(weight)
            self._rounded.append(by_weight[id(weight)])
            owner._parameters[name] = by_weight[id(weight)]

    def __exit__(self, *_: object) -> None:
        is_eager = not torch.compiler.is_compiling()
        for (owner, name, weight), rounded in zip(self._places, self._rounded):
            if is_eager and getattr(owner, name, None) is not rounded:
                continue  # The call has replaced it.
            owner._parameters[name] = weight
            # A write through `.data`, as in a data-dependent initialization, leaves no version.
            if is_eager and (owner.training or rounded._version):
                _adopt(weight, rounded)


def grouping_in_the_averages_dtypes(group: Callable[..., Any]) -> Callable[..., Any]:
    """For `AveragedModel`, which groups its own tensors with the model's by dtype."""

    def grouped(lists: Sequence[Sequence[Tensor]], *args: Any, **kwargs: Any) -> Any:
        means, weights = lists
        widened = [weight.to(mean.dtype) for mean, weight in zip(means, weights)]
        return group([[plain(mean) for mean in means], widened], *args, **kwargs)

    return grouped


def _weights_under(
    module: nn.Module, kind: type[CopiedWeight]
) -> list[tuple[Any, str, CopiedWeight]]:
    found = [(module, name, x) for name, x in module._parameters.items() if type(x) is kind]
    for child in module._modules.values():
        if child is not None:
            found += _weights_under(child, kind)
    return found


def _rounded(weight: CopiedWeight) -> Tensor:
    if torch.compiler.is_compiling():
        return weight.to(weight.computes_in)
    is_recorded = torch.is_grad_enabled()
    has_a_version = torch.inference_mode(False)
    with _torch.DisableTorchFunction(), has_a_version, torch.set_grad_enabled(is_recorded):
        return weight.to(weight.computes_in)


def _adopt(weight: CopiedWeight, rounded: Tensor) -> None:
    """Each element that the call has not changed keeps its low bits."""
    values, rounded = _values(weight), rounded.detach()
    if values.shape == rounded.shape:
        torch.where(values.to(rounded.dtype) == rounded, values, rounded, out=values)


def _values(weight: CopiedWeight) -> Tensor:
    with _torch.DisableTorchFunctionSubclass():
        return weight.data

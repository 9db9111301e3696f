"""Casts a model in place, and gives it its dtypes back."""

from __future__ import annotations

import inspect
from dataclasses import replace
from itertools import chain
from typing import Any, Collection, Iterable, NamedTuple, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..optimizers._storage import HALVES
from ..weights import _watched
from ..weights._master import (
    InOptimizer,
    OnHost,
    Separate,
    drop_all_masters,
    drop_master,
    master_of,
)
from ..weights._masters import publish_all
from ..weights._weight import unmake_weight, unmake_weights
from . import _calls, _copies, _overrides, _pretrained
from ._forward import CastForward
from ._mixed import has_wide
from ._model_checks import check_names, check_tensors
from ._options import Options
from ._selection import Selection, is_scripted, own_numbers
from ._state_dict import load_masters, narrowed, own_tensors, rewrite_entries


class _Treatment(NamedTuple):
    """What `initialize` does to a model. A later call must ask for the same."""

    cast_model_type: torch.dtype | None
    cast_model_outputs: torch.dtype | None
    keep_batchnorm_fp32: bool
    keep_fp32: tuple[str | type, ...]
    keep_fp32_inputs: tuple[str, ...]

    @classmethod
    def of(cls, options: Options) -> _Treatment:
        return cls(
            options.cast_model_type,
            options.cast_model_outputs,
            bool(options.keep_batchnorm_fp32),
            options.keep_fp32,
            options.keep_fp32_inputs,
        )


_treatments: WeakKeyDictionary[nn.Module, _Treatment] = WeakKeyDictionary()
_dtypes_before = WeakIdKeyDictionary()  # of each tensor that was cast


def check(models: Sequence[nn.Module], options: Options) -> None:
    wanted = _Treatment.of(options)
    for model in models:
        for name, old, new in zip(wanted._fields, _treatments.get(model, wanted), wanted):
            if old != new:
                raise RuntimeError(
                    f"this {type(model).__name__} was initialized with {name}={old}, not {new}. "
                    "Pass the same options, or call amp.reset() first."
                )
        check_tensors(model, options)
    check_names(models, options)


def needs_cast(model: nn.Module, options: Options, followers: Collection[int]) -> bool:
    selection = Selection(model, options, followers)
    widens = any(weight in narrowed for weight in selection.followers)
    return widens or bool(_conversions(model, selection, options))


def prepare(
    model: nn.Module,
    options: Options,
    trained: Collection[int] | None,
    followers: Collection[int],
    is_narrow: bool,
) -> None:
    """Casts what has not been cast yet, so a later call takes in what was added to the model.

    `trained` holds the ids of the optimizers' parameters, if there are to be masters, and
    `followers` those of a momentum encoder's. `is_narrow` says that an optimizer keeps the masters.
    """
    selection, dtype = Selection(model, options, followers), options.cast_model_type
    is_plain = dtype is None and not options.master_weights
    overrides = _overrides.Overrides if is_plain else _overrides.CastOverrides
    for module in model.modules():
        if _overrides.take_off_copy(module):
            CastForward.take_off(module)
        overrides.put_on(module).keeps_fp32 |= module in selection.kept
    conversions = _conversions(model, selection, options)
    _watched.stop(model.parameters())
    _copies.make_plain(model.parameters())
    for tensor, new_dtype in conversions:
        _cast(tensor, new_dtype, trained)
    for weight in selection.followers:
        _follow(weight, options.half_dtype, is_narrow)
    for tensor in chain(selection.cast, selection.widened):
        _dtypes_before.setdefault(tensor, tensor.dtype)
    if options.cast_model_outputs is not None or options.keep_fp32:
        _treatments[model] = _Treatment.of(options)
    if dtype is not None:
        _flatten_rnns(model)

    for module in selection.regions:
        CastForward.put_on(module, torch.float32, None)
    if options.cast_model_outputs is not None:
        inputs = torch.float32 if model in selection.regions else dtype
        CastForward.put_on(model, inputs, options.cast_model_outputs, options.keep_fp32_inputs)
    if options.patch_torch_functions:
        _put_on_autocast(model, selection, options)
    elif dtype is options.half_dtype:
        _pretrained.save_true_dtype(model)
        _put_on_cast(model, model)


def _put_on_autocast(model: nn.Module, selection: Selection, options: Options) -> None:
    """A submodule without weights, such as a metric, is cast only when the model calls it."""
    spoils_export = _calls.forward_spoils_export(model)
    # transformers' code is written for an fp32 stream. Other code may mix it with 16-bit weights.
    owners = (module for module in model.modules() if hasattr(module, "get_input_embeddings"))
    takes_fp32 = {module for owner in owners for module in owner.modules()}
    for module in model.modules():
        is_root, is_kept = module is model, module in selection.in_fp32
        if is_root or next(module.parameters(), None) is not None:
            own = module.parameters(recurse=False)
            is_half = module in takes_fp32 and any(weight.dtype in HALVES for weight in own)
            widens = is_half and isinstance(module, nn.Embedding)
            mixes = is_half and _is_custom_layer_norm(module)
            calls = _calls.Autocast(
                id(model),
                is_root,
                is_idle=not (is_root or is_kept or widens or mixes),
                half=None if is_kept else options.half_dtype,
                has_masters=bool(options.master_weights),
                wraps_forward=is_root and not (spoils_export or is_scripted(model)),
                widens=widens,
                mixes=mixes,
            )
            _calls.put_on(module, calls)


def _is_custom_layer_norm(module: nn.Module) -> bool:
    forward = inspect.unwrap(type(module).forward) if isinstance(module, nn.LayerNorm) else None
    return forward not in (None, nn.LayerNorm.forward)


def _put_on_cast(model: nn.Module, module: nn.Module) -> bool:
    """Returns whether `module` holds a wide tensor. A batch norm's do not reach its result."""
    holds_wide = any([_put_on_cast(model, child) for child in module.children()])  # noqa: C419
    if not isinstance(module, _torch.BatchNorm):
        attributes = [x for x in vars(module).values() if isinstance(x, Tensor)]
        holds_wide |= has_wide([*attributes, *(tensor for _, tensor in own_tensors(module))])
    is_root = module is model
    is_idle, rounds = not (is_root or holds_wide), _copies.is_follower_layer(module)
    _calls.put_on(module, _calls.Cast(id(model), is_root, is_idle, holds_wide, is_copy=rounds))
    return holds_wide


def cast_tensors() -> list[Tensor]:
    return [tensor for tensor, dtype in _dtypes_before.items() if tensor.dtype != dtype]


def restore_all() -> None:
    """Gives every model its own methods and dtypes back, with the masters as its weights."""
    _watched.stop()
    for module in _overrides.remove_all():
        CastForward.take_off(module)
        _pretrained.forget(module)
        _copies.make_plain(module._parameters.values())
    for model, treatment in _treatments.items():
        for tensor in chain.from_iterable(map(own_numbers, model.modules())):
            if tensor.dtype == treatment.cast_model_type:  # it may have come since the cast
                _dtypes_before.setdefault(tensor, torch.float32)
    publish_all()
    unmake_weights()
    for tensor, dtype in _dtypes_before.items():
        if tensor.dtype != dtype:
            master = master_of(tensor)
            _retype(tensor, tensor if master is None else master.read(), dtype)
            if isinstance(master, InOptimizer):  # The weight has its low bits again.
                master.write(tensor)
    drop_all_masters()
    for model in _treatments:
        _flatten_rnns(model)
    for registry in (_treatments, _dtypes_before, narrowed):
        registry.clear()


def _conversions(
    model: nn.Module, selection: Selection, options: Options
) -> list[tuple[Tensor, Any]]:
    """The tensors to cast, with their new dtypes. What the user converted since is left alone."""
    wanted = [(tensor, options.cast_model_type) for tensor in selection.cast]
    wanted += [(tensor, torch.float32) for tensor in selection.widened if tensor.dtype.itemsize < 4]
    is_new = model not in _treatments
    return [
        (x, dtype)
        for x, dtype in wanted
        if x.dtype != dtype
        and (is_new or x not in _dtypes_before or isinstance(x, _copies.Follower))
    ]


def _cast(tensor: Tensor, dtype: torch.dtype, trained: Collection[int] | None) -> None:
    old = tensor.data
    _dtypes_before.setdefault(tensor, old.dtype)
    _retype(tensor, old, dtype)
    if dtype.itemsize >= 4 or master_of(tensor) is not None:
        return
    if old.element_size() >= 4:
        narrowed[tensor] = True
    # A parameter outside the optimizers gets a separate one too, since add_param_group may follow.
    if trained and (tensor.requires_grad or (id(tensor) in trained and tensor in narrowed)):
        Separate(tensor, old)
    elif tensor in narrowed and not old.is_meta:
        OnHost(tensor, old)


def _follow(weight: Tensor, dtype: torch.dtype, of_halves: bool) -> None:
    """An earlier call, which had no optimizer, may have cast the weight."""
    master = master_of(weight)
    values = None if master is None else master.read()
    drop_master(weight)
    narrowed.pop(weight, None)
    _dtypes_before.setdefault(weight, weight.dtype)
    _copies.widen(weight, values, dtype, of_halves, _copies.Follower)


def follow_from_now(weight: Tensor, holders: Iterable[nn.Module], of_halves: bool) -> None:
    """For a weight of a prepared model. `holders` are its layers, and the modules round those."""
    unmake_weight(weight)
    grad = weight.grad
    _follow(weight, weight.dtype, of_halves)
    weight.grad = None if grad is None else grad.to(weight.dtype)
    for module in holders:
        calls, rounds = _calls.calls_of(module), _copies.is_follower_layer(module)
        if isinstance(calls, _calls.Cast):
            _calls.put_on(module, replace(calls, is_idle=False, holds_wide=True, is_copy=rounds))


def _retype(tensor: Tensor, values: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        grad, tensor.grad = tensor.grad, None
        tensor.data = values.detach().to(tensor.device, dtype)
        tensor.grad = None if grad is None else grad.to(dtype)


def _flatten_rnns(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


# Models that earlier versions pickled carry hooks of these four names.
_prepare_forward = _calls.before_module_forward


def _save_masters(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    rewrite_entries(module, state, prefix, widen=False)


def _load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    load_masters(module, state, prefix)


def _widen_the_rest(*_: Any) -> None:
    """It did nothing in a copy."""

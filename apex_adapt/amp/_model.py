"""Casts a model in place, and makes its checkpoints carry the master weights.

The hooks are plain functions that look their tensors up, so in a copy of the model they do nothing.
They are registered through `nn.Module` itself, since a scripted module hides those methods.
"""

from __future__ import annotations

import warnings
from itertools import chain
from typing import Any, Collection, Iterator, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..dispatch._shards import any_distributed
from ..gradients._masters import Link, Masters, link_of, links_of, unlink
from ._forward import CastForward, prepare_forward
from ._options import Options


class _Treatment(NamedTuple):
    """What `initialize` does to a model. A later call must ask for the same."""

    cast_model_type: torch.dtype | None
    cast_model_outputs: torch.dtype | None
    keep_batchnorm_fp32: bool

    @classmethod
    def of(cls, options: Options) -> _Treatment:
        keep = bool(options.keep_batchnorm_fp32)
        return cls(options.cast_model_type, options.cast_model_outputs, keep)


class _Record(NamedTuple):
    treatment: _Treatment
    hooks: list[Any]


_records: WeakKeyDictionary[nn.Module, _Record] = WeakKeyDictionary()
_dtypes_before = WeakIdKeyDictionary()  # of each tensor that was cast


def check(model: nn.Module, options: Options) -> None:
    record, wanted = _records.get(model), _Treatment.of(options)
    if record is not None and record.treatment != wanted:
        name = next(n for n, old in record.treatment._asdict().items() if old != getattr(wanted, n))
        raise RuntimeError(
            f"this {type(model).__name__} was initialized with {name}="
            f"{getattr(record.treatment, name)}, not {getattr(wanted, name)}. "
            "Pass the same options, or call amp.reset() first."
        )
    for name, tensor in _named_tensors(model) if options.cast_model_type else ():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise RuntimeError(
                f"{name} has no values yet, so it cannot be cast. Materialize the model (a lazy "
                "module needs one forward pass) before amp.initialize."
            )
    if needs_cast(model, options) and any_distributed(list(model.parameters())):
        raise RuntimeError(
            "the model's parameters are DTensors, which amp cannot cast. Use O1, and give "
            "fully_shard a MixedPrecisionPolicy for 16-bit weights."
        )
    if options.cast_model_type is torch.float16 and record is None:
        _warn_of_overflow(model, options)


def _warn_of_overflow(model: nn.Module, options: Options) -> None:
    cast = set(map(id, _castable(model, options)))
    for name, tensor in _named_tensors(model):
        dense = id(tensor) in cast and tensor.layout is torch.strided
        if dense and (tensor.half().isinf() != tensor.isinf()).any():
            warnings.warn(
                f"{name} has values beyond float16's range, which become inf. If it is not a mask, "
                "use half_dtype=torch.bfloat16 or O1.",
                stacklevel=4,
            )


def needs_cast(model: nn.Module, options: Options) -> bool:
    dtype = options.cast_model_type
    return dtype is not None and any(t.dtype != dtype for t in _castable(model, options))


def prepare(model: nn.Module, options: Options, trained: Collection[int] | None) -> None:
    """`trained` holds the ids of the optimizers' parameters, if there are to be masters."""
    treatment = _Treatment.of(options)
    if treatment.cast_model_outputs is None:
        return
    if model not in _records:
        _records[model] = _Record(treatment, [])
        if treatment.cast_model_type:
            _cast(model, options, treatment.cast_model_type, trained)
            _records[model].hooks.append(
                nn.Module._register_state_dict_hook(model, _widen_the_rest)
            )
    _remove_forward(model)  # a deep copy arrives with one
    CastForward(model, treatment.cast_model_type, treatment.cast_model_outputs).install()


def watch_masters() -> None:
    """Hooks every module that has gained a master since the last call."""
    for model, record in _records.items():
        forward = vars(model).get("forward")
        if isinstance(forward, CastForward):
            forward.links = links_of(model.parameters())
        for module in model.modules():
            hooked = _save_masters in module._state_dict_hooks.values()
            if not hooked and links_of(module._parameters.values()):
                record.hooks.append(nn.Module.register_forward_pre_hook(module, _prepare_forward))
                record.hooks.append(nn.Module._register_state_dict_hook(module, _save_masters))
                record.hooks.append(
                    nn.Module._register_load_state_dict_pre_hook(module, _load_masters, True)
                )


def drop_masters(weights: list[Tensor]) -> None:
    """For an optimizer that keeps its own."""
    unlink(weights)
    watch_masters()


def cast_tensors() -> list[Tensor]:
    return [tensor for tensor, dtype in _dtypes_before.items() if tensor.dtype != dtype]


def restore_all() -> None:
    """Gives every model its own `forward` and dtypes back, with the masters as its weights."""
    for model, record in _records.items():
        _remove_forward(model)
        for hook in record.hooks:
            hook.remove()
        for _, tensor in _named_tensors(model):
            if tensor.dtype == record.treatment.cast_model_type:  # it may have come since the cast
                _dtypes_before.setdefault(tensor, torch.float32)
    Masters(links_of(_dtypes_before)).adopt_weights()
    for tensor, dtype in _dtypes_before.items():
        link = link_of(tensor)
        _retype(tensor, link.master if link else tensor, dtype)
    for model in _records:
        _flatten_rnns(model)
    _records.clear()
    _dtypes_before.clear()


def _cast(
    model: nn.Module, options: Options, dtype: torch.dtype, trained: Collection[int] | None
) -> None:
    for tensor in _castable(model, options):
        # A parameter outside the optimizers gets a master too, since add_param_group may follow.
        wanted = trained is not None and (tensor.requires_grad or id(tensor) in trained)
        if wanted and dtype.itemsize < 4 and tensor.dtype != dtype and link_of(tensor) is None:
            Link(tensor)
        _dtypes_before.setdefault(tensor, tensor.dtype)
        _retype(tensor, tensor, dtype)
    _flatten_rnns(model)


def _castable(model: nn.Module, options: Options) -> Iterator[Tensor]:
    for module in model.modules():
        is_batchnorm = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine
        if not (options.keep_batchnorm_fp32 and is_batchnorm):
            tensors = chain(module.parameters(recurse=False), module.buffers(recurse=False))
            yield from filter(Tensor.is_floating_point, tensors)


def _retype(tensor: Tensor, values: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        grad, tensor.grad = tensor.grad, None
        tensor.data = values.detach().to(dtype)
        tensor.grad = None if grad is None else grad.to(dtype)


def _flatten_rnns(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _remove_forward(model: nn.Module) -> None:
    forward = vars(model).get("forward")
    if isinstance(forward, CastForward):
        forward.remove()


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _prepare_forward(module: nn.Module, args: Any) -> None:
    """The root's `forward` covers the whole model, but some trainers never call it."""
    if not torch.compiler.is_compiling():
        prepare_forward(links_of(module._parameters.values()))


def _save_masters(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    saved = {
        prefix + name: link
        for name, weight in module._parameters.items()
        if (link := link_of(weight)) and _is_detached(state.get(prefix + name), weight)
    }
    Masters(list({id(link): link for link in saved.values()}.values())).show(as_plain_tensors=True)
    state.update({key: link.master.detach() for key, link in saved.items()})


def _load_masters(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """The module's own loader then rounds the same values into the weights."""
    for name, weight in module._parameters.items():
        link, value = link_of(weight), state.get(prefix + name)
        if link and isinstance(value, Tensor) and value.shape == link.master.shape:
            link.master.data.copy_(value.detach())
            Masters([link]).mark_equal()


def _widen_the_rest(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Saves what has no master in fp32 too, as apex does. Tied entries stay tied."""
    widened: dict[int, Tensor] = {}
    for name, tensor in _named_tensors(model) if model in _records else ():
        is_half = tensor.is_floating_point() and tensor.element_size() == 2
        if is_half and link_of(tensor) is None and _is_detached(state.get(prefix + name), tensor):
            if id(tensor) not in widened:
                widened[id(tensor)] = tensor.detach().float()
            state[prefix + name] = widened[id(tensor)]


def _is_detached(entry: Any, tensor: Tensor | None) -> bool:
    """Whether a state dict's entry is torch's usual one, and not `keep_vars`'s or a hook's."""
    if tensor is None or not isinstance(entry, Tensor) or entry is tensor:
        return False
    return (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape)

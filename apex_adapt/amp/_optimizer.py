"""Puts an optimizer under amp, by methods set on the instance, and takes it out again."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any, Callable

from torch import Tensor
from torch.optim import Optimizer

from ..gradients._masters import link_of
from ..optimizers._engine import FusedOptimizer, is_sharded, runs_on_engine
from ._combined import Flats
from ._gradients import ScaledGradients
from ._options import Options
from ._state import Call
from ._step import fused_step, stock_step
from ._swap import move_state, state_for_copying, swap_out_masters, watch_loads

_OVERRIDDEN = ("step", "zero_grad", "add_param_group")


class Stash:
    """What amp keeps for one optimizer. Trainers test for its attribute, `_amp_stash`."""

    def __init__(self, optimizer: Optimizer, call: Call) -> None:
        make = getattr(type(optimizer), "_amp_gradients", ScaledGradients)  # a sharded one's own
        self.gradients: ScaledGradients = make(optimizer, call)
        self._replaced = {name: vars(optimizer).get(name) for name in _OVERRIDDEN}
        self._optimizer = weakref.ref(optimizer)
        self._hooks = watch_loads(optimizer) if call.options.master_weights else []

    def original(self, name: str) -> Callable[..., Any]:
        optimizer = self._optimizer()
        return self._replaced[name] or getattr(type(optimizer), name).__get__(optimizer)

    def restore(self, optimizer: Optimizer) -> None:
        for hook in self._hooks:
            hook.remove()
        for name, method in self._replaced.items():
            vars(optimizer).pop(name)
            vars(optimizer).update({name: method} if method else {})


def as_list(optimizers: Any) -> list[Optimizer]:
    """One optimizer or several, each of them once."""
    listed = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    listed = [getattr(optimizer, "_amp_wrapped", optimizer) for optimizer in listed]  # as of LARC
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "optimizers must be a torch.optim.Optimizer or a list of them; got "
                f"{type(optimizer).__name__}"
            )
    return list(dict.fromkeys(listed))


def gradients_of(optimizer: Any) -> ScaledGradients | None:
    stash = getattr(optimizer, "_amp_stash", None)
    return stash.gradients if isinstance(stash, Stash) else None


def check(optimizer: Optimizer, options: Options) -> None:
    gradients = gradients_of(optimizer)
    if gradients is not None and gradients.call.options != options:
        raise RuntimeError(
            f"this {type(optimizer).__name__} was initialized with "
            f"{gradients.call.options.differences(options)}. Pass the same options, or call "
            "amp.reset() first."
        )
    if options.combine_ddp and is_sharded(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} averages the gradients by itself. Leave combine_ddp out."
        )
    if options.master_weights and _delegates(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} leaves its step to an optimizer with parameter lists of "
            "its own, which master weights would never reach. Use O1, or for sharded state "
            "apex_adapt.parallel.DistributedFusedAdam."
        )
    if options.defer_unscale and not runs_on_engine(optimizer):
        raise ValueError(
            f"defer_unscale=True needs a fused optimizer, but {type(optimizer).__name__} reads "
            ".grad for itself. Use one from apex_adapt.optimizers, or leave defer_unscale off."
        )


def _delegates(optimizer: Optimizer) -> bool:
    """As ZeroRedundancyOptimizer does. A wrapper that shares the inner one's lists does not."""
    lists = {id(group["params"]): group["params"] for group in optimizer.param_groups}
    own = {id(param) for params in lists.values() for param in params}
    return any(
        id(group["params"]) not in lists and not own.isdisjoint(map(id, group["params"]))
        for inner in vars(optimizer).values()
        if isinstance(inner, Optimizer) and gradients_of(inner) is None
        for group in inner.param_groups
    )


def attach(optimizer: Optimizer, call: Call) -> ScaledGradients:
    stash = Stash(optimizer, call)
    methods = {method.__name__: method for method in _ADDED}
    methods = {name: method for name, method in methods.items() if not hasattr(optimizer, name)}
    methods["__getstate__"] = _getstate
    methods.update({m.__name__: _posing_as(stash, m) for m in (step, zero_grad, add_param_group)})
    # Bound to a proxy, so that the optimizer is in no cycle and is freed as promptly as before.
    proxy = weakref.proxy(optimizer)
    bound = {name: types.MethodType(method, proxy) for name, method in methods.items()}
    vars(optimizer).update(bound, _amp_stash=stash)
    if isinstance(optimizer, FusedOptimizer):
        optimizer._gradients = stash.gradients
    elif call.options.cast_model_type:
        for param in stash.gradients.params:
            move_state(optimizer, param, param)  # state from before the cast follows it
    call.optimizers.add(optimizer)
    return stash.gradients


def detach(optimizer: Optimizer) -> None:
    stash: Stash = vars(optimizer).pop("_amp_stash")
    stash.gradients.zero(set_to_none=True)
    stash.restore(optimizer)
    for name in ("__getstate__", *(method.__name__ for method in _ADDED)):
        vars(optimizer).pop(name, None)
    swap_out_masters(optimizer)
    if isinstance(optimizer, FusedOptimizer):
        optimizer._start_engine()


def _posing_as(stash: Stash, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with the signature of what it replaces, and any mark that a scheduler left."""
    original = stash.original(method.__name__)

    @functools.wraps(getattr(original, "__func__", original))
    def posing(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(stash, self, *args, **kwargs)

    return posing


def step(stash: Stash, optimizer: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True  # to a scheduler, a skipped step is still a step

    def inner(*given: Any) -> Any:
        return stash.original("step")(*(given or [None] * bool(args)), *args, **kwargs)

    if stash.gradients.fused:
        return fused_step(inner, closure)
    return stock_step(inner, closure, optimizer, stash.gradients)


def zero_grad(stash: Stash, optimizer: Any, set_to_none: bool | None = None) -> None:
    if isinstance(optimizer, FusedOptimizer):
        stash.original("zero_grad")(set_to_none)
        return
    stash.gradients.zero(set_to_none is not False)
    if optimizer.__class__.zero_grad is not Optimizer.zero_grad:  # it may have more to clear
        stash.original("zero_grad")(*([] if set_to_none is None else [set_to_none]))


def add_param_group(stash: Stash, optimizer: Any, param_group: dict[str, Any]) -> None:
    stash.gradients.refresh()
    known = set(map(id, stash.gradients.params))
    stash.original("add_param_group")(param_group)
    links = filter(None, map(link_of, optimizer.param_groups[-1]["params"]))
    if any(id(link.master) in known for link in links):
        optimizer.param_groups.pop()
        raise ValueError("some parameters are already in another parameter group")
    stash.gradients.refresh()


def _getstate(self: Any) -> dict[str, Any]:
    gradients: ScaledGradients = self._amp_stash.gradients
    gradients.refresh()
    state = self.__class__.__getstate__(self)
    return state_for_copying(state, gradients.rows.masters) if gradients.rows.mastered else state


def clip_optimizer_grad_norm_fused(self: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    """Clips the total norm of the optimizer's gradients, and returns what it was."""
    gradients: ScaledGradients = self._amp_stash.gradients
    return gradients.clip(max_norm, norm_type, at_once=not gradients.fused)


def clip_model_grad_norm_fused(self: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    """The same as `clip_optimizer_grad_norm_fused`, where there are no master weights."""
    self._amp_stash.gradients.require_model_grads()
    return self.clip_optimizer_grad_norm_fused(max_norm, norm_type)


def get_optimizer_combined_grads(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_grads(of_model=False, masks=False)


def get_model_combined_grads(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_grads(of_model=True, masks=False)


def get_optimizer_combined_grad_masks(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_grads(of_model=False, masks=True)


def get_model_combined_grad_masks(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_grads(of_model=True, masks=True)


def get_optimizer_combined_params(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_params(of_model=False)


def get_model_combined_params(self: Any) -> Flats:
    return self._amp_stash.gradients.combined_params(of_model=True)


_ADDED: tuple[Callable[..., Any], ...] = (
    clip_optimizer_grad_norm_fused,
    clip_model_grad_norm_fused,
    get_optimizer_combined_grads,
    get_model_combined_grads,
    get_optimizer_combined_grad_masks,
    get_model_combined_grad_masks,
    get_optimizer_combined_params,
    get_model_combined_params,
)

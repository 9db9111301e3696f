"""Puts an optimizer under amp, and takes it out again.

Our own optimizers only get other `Gradients`. A stock one has its methods wrapped on the instance.
"""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..gradients._combined import Flats
from ..gradients._gradients import Gradients, live_gradients
from ..gradients._policy import Policy
from ..gradients._reducer import Reducer
from ..gradients._views import CombineOptions
from ..optimizers._engine import FusedOptimizer, is_sharded, runs_on_engine
from ..reduce._combine_ddp import CombinedDDP
from ..reduce._torch_ddp import TorchDDP
from ..weights._weight import gradient_of
from ._admission import admit, keeps_masters
from ._captive_grads import CaptiveGrads, captures_grads
from ._copies import Trained
from ._options import Options
from ._overflow_log import OverflowLog
from ._state import Setup
from ._step import stock_step
from ._swap import move_state, state_for_copying, swap_out_masters, watch_loads
from ._wrappers import Adapter, unwrap


class Stash:
    """What amp keeps for one optimizer. Trainers test for its attribute, `_amp_stash`."""

    def __init__(self, optimizer: Optimizer, setup: Setup) -> None:
        self.setup = setup
        self.gradients = Gradients(optimizer, _policy(optimizer, setup), _reducer(optimizer, setup))
        self.replaced: dict[str, Any] = {}  # the instance's own methods, or None, by name
        self.captives = CaptiveGrads()
        self.optimizer = weakref.ref(optimizer)
        holds_masters = setup.options.master_weights and not keeps_masters(optimizer)
        self._hooks = watch_loads(optimizer) if holds_masters else []
        self.is_stepping = False
        # A wrapper such as SAM may step its inner optimizer from any method.
        for inner in () if self.gradients.policy.fused else _inner_optimizers(optimizer):
            _guard(inner, self)

    def run_step(
        self, method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a stock `step`, unless the gradients have overflowed."""
        closure = args[0] if args else kwargs.pop("closure", None)

        def inner(guarded: Any = None) -> Any:
            with self.captives.watching(optimizer):
                if guarded is None:
                    self.captives.fill()
                if guarded is None and len(args) < 2:
                    return method(**kwargs)
                evaluate = guarded and self.captives.filling_after(guarded)
                return method(evaluate, *args[1:], **kwargs)

        optimizer._opt_called = True  # To a scheduler, a skipped step is still a step.
        return stock_step(inner, closure, optimizer, self.gradients)

    def original(self, name: str) -> Callable[..., Any]:
        optimizer = self.optimizer()
        return self.replaced[name] or getattr(type(optimizer), name).__get__(optimizer)

    def restore(self, optimizer: Optimizer) -> None:
        for hook in self._hooks:
            hook.remove()
        for name, method in self.replaced.items():
            vars(optimizer).pop(name)
            vars(optimizer).update({name: method} if method else {})


def _inner_optimizers(wrapper: Optimizer) -> list[Optimizer]:
    lists = {id(group["params"]) for group in wrapper.param_groups}
    inners = [x for x in vars(wrapper).values() if isinstance(x, Optimizer) and not setup_of(x)]
    return [x for x in inners if any(id(group["params"]) in lists for group in x.param_groups)]


def _guard(inner: Optimizer, stash: Stash) -> None:
    """After `amp.reset()` the guard passes every call on."""
    original, reference = inner.step, weakref.ref(stash)

    @_like(original)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        stash = reference()
        if stash is None or stash.is_stepping:
            return original(*args, **kwargs)
        return stash.run_step(original, self, *args, **kwargs)

    vars(inner)["step"] = types.MethodType(_torch.disable_dynamo(guarded), inner)


def _policy(optimizer: Optimizer, setup: Setup) -> Policy:
    options, fused = setup.options, runs_on_engine(optimizer)
    narrow = keeps_masters(optimizer) and getattr(optimizer, "storage", None) is not None
    combines = bool(options.combine_grad or getattr(optimizer, "is_npu_fused_optimizer", False))
    # The vendor's own fused optimizers take over the whole storage of each gradient.
    is_apart = is_sharded(optimizer) or getattr(optimizer, "offload", False)
    combines &= not (is_apart or captures_grads(optimizer))
    persistent = combines and setup.runtime.profile.combine["persistent"]
    # Whole-buffer ops cannot unscale as they read, so there it is cheaper to do so once.
    asked = options.defer_unscale or not getattr(optimizer, "materialize_master_grads", True)
    defers = fused and bool(asked or narrow or not persistent or _has_kernel(optimizer, setup))
    combine = CombineOptions(persistent, options.check_combined_tensors, defers)
    return Policy(
        device=setup.device,
        fused=fused,
        checks=options.skips_overflows,
        needs_scale=options.loss_scale != 1 and options.half_dtype is torch.float16,
        defers=defers,
        narrow=narrow,
        combine=combine if combines else None,
        scalers=setup.scalers,
        flag_groups=[] if options.overflow_group is None else [options.overflow_group],
        report=OverflowLog(),
        backend=setup.runtime.on(setup.device).backend,
        admit=functools.partial(admit, options),
    )


def _has_kernel(optimizer: Any, setup: Setup) -> bool:
    """A rule with its scalars on the accelerator is one kernel, which unscales as it reads."""
    return setup.runtime.scalar_device(optimizer.rule.op, setup.device).type != "cpu"


def _reducer(optimizer: Any, setup: Setup) -> Reducer:
    if is_sharded(optimizer):
        return optimizer._exchange
    options = setup.options
    usual = CombinedDDP(options.ddp_replica_count, None) if options.combine_ddp else TorchDDP()
    return optimizer._own_reducer(usual) if isinstance(optimizer, FusedOptimizer) else usual


def as_list(optimizers: Any) -> list[Optimizer]:
    """One optimizer or several, each of them once."""
    listed = []
    for given in optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]:
        is_attached = isinstance(given, Optimizer) and "_amp_stash" in given.__dict__
        listed.append(given if is_attached else unwrap(given))
    return list(dict.fromkeys(listed))


def gradients_of(optimizer: Any) -> Gradients | None:
    stash = getattr(optimizer, "_amp_stash", None)
    return stash.gradients if isinstance(stash, Stash) else None


def setup_of(optimizer: Any) -> Setup | None:
    stash = getattr(optimizer, "_amp_stash", None)
    return stash.setup if isinstance(stash, Stash) else None


def check(optimizer: Optimizer, options: Options) -> None:
    setup = setup_of(optimizer)
    if setup is not None and setup.options != options:
        raise RuntimeError(
            f"this {type(optimizer).__name__} was initialized with "
            f"{setup.options.differences(options)}. Pass the same options, or call "
            "amp.reset() first."
        )
    if options.combine_ddp and is_sharded(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} averages the gradients by itself. Leave combine_ddp out."
        )
    if options.combine_ddp and getattr(optimizer, "offload", False):
        raise ValueError("offload=True serves one device. Leave it or combine_ddp out.")
    if options.master_weights and _delegates(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} leaves its step to an optimizer with parameter lists of "
            "its own, which master weights would never reach. Use O1, or for sharded state "
            "apex_adapt.parallel.DistributedFusedAdam."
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


def is_part_of_another(optimizer: Optimizer) -> bool:
    """It shares its lists of parameters with one that is under amp, as a wrapper does."""
    others = [other for other, gradients in live_gradients() if gradients.policy.device is not None]
    taken = {id(group["params"]) for other in others for group in other.param_groups}
    return any(id(group["params"]) in taken for group in optimizer.param_groups)


def join(optimizer: Optimizer, setup: Setup) -> Gradients:
    check(optimizer, setup.options)
    return attach(optimizer, setup)


def attach(optimizer: Optimizer, setup: Setup) -> Gradients:
    if isinstance(optimizer, FusedOptimizer):
        optimizer._gradients.reducer.stand_down()
    stash = Stash(optimizer, setup)
    methods = {method.__name__: method for method in _ADDED}
    methods = {name: method for name, method in methods.items() if not hasattr(optimizer, name)}
    methods["__getstate__"] = _getstate
    wrappers: list[Callable[..., Any]] = [] if stash.gradients.policy.fused else [step]
    if not isinstance(optimizer, FusedOptimizer):
        wrappers += [zero_grad, add_param_group]
    if captures_grads(optimizer):
        wrappers.append(clip_grad_norm_fused_)
    for wrapper in wrappers:
        stash.replaced[wrapper.__name__] = vars(optimizer).get(wrapper.__name__)
        methods[wrapper.__name__] = _posing_as(stash, wrapper)
    # Bound to a proxy, so that the optimizer is in no cycle and is freed as promptly as before.
    proxy = weakref.proxy(optimizer)
    bound = {
        name: types.MethodType(_torch.disable_dynamo(method), proxy)
        for name, method in methods.items()
    }
    vars(optimizer).update(bound, _amp_stash=stash)
    if isinstance(optimizer, FusedOptimizer):
        optimizer._gradients = stash.gradients
    elif setup.options.cast_model_type:
        for param in stash.gradients.rows.params:
            move_state(optimizer, param, param)  # state from before the cast follows it
    if isinstance(optimizer, Adapter):
        optimizer.give_to_wrapper({**bound, "_amp_stash": stash})
    setup.optimizers.add(optimizer)
    return stash.gradients


def detach(optimizer: Optimizer) -> None:
    stash: Stash = vars(optimizer).pop("_amp_stash")
    stash.gradients.reducer.stand_down()
    stash.gradients.zero(set_to_none=True)
    for gradient in filter(None, map(gradient_of, stash.gradients.store.weights)):
        gradient.widen(None)
    stash.restore(optimizer)
    for name in ("__getstate__", *(method.__name__ for method in _ADDED)):
        vars(optimizer).pop(name, None)
    swap_out_masters(optimizer)
    if isinstance(optimizer, Adapter):
        optimizer.restore_wrapper()
    if isinstance(optimizer, FusedOptimizer):
        optimizer._start_engine()


def _like(method: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`functools.wraps`, without the compiler's marks, by which it would call `method` instead."""

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        function = getattr(method, "__func__", method)
        marks = {
            name: x for name, x in getattr(function, "__dict__", {}).items() if "dynamo" not in name
        }
        vars(wrapper).update(marks)
        return functools.update_wrapper(wrapper, function, updated=())

    return decorate


def _posing_as(stash: Stash, method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, with the signature of what it replaces, and any mark that a scheduler left."""
    original = stash.original(method.__name__)

    @_like(original)
    def posing(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(stash, self, *args, **kwargs)

    return posing


def step(stash: Stash, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        stash.is_stepping = True
        return stash.run_step(stash.original("step"), optimizer, *args, **kwargs)
    finally:
        stash.is_stepping = False


def zero_grad(stash: Stash, optimizer: Any, set_to_none: bool | None = None) -> None:
    stash.gradients.zero(set_to_none is not False)
    if optimizer.__class__.zero_grad is not Optimizer.zero_grad:  # The subclass may clear more.
        with stash.captives.watching(optimizer):
            stash.original("zero_grad")(*([] if set_to_none is None else [set_to_none]))


def clip_grad_norm_fused_(stash: Stash, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    stash.captives.fill()
    with stash.captives.watching(optimizer):
        return stash.original("clip_grad_norm_fused_")(*args, **kwargs)


def add_param_group(stash: Stash, optimizer: Any, param_group: dict[str, Any]) -> None:
    stash.original("add_param_group")(param_group)
    stash.gradients.admit_last_group()


def _getstate(self: Any) -> dict[str, Any]:
    gradients: Gradients = self._amp_stash.gradients
    rows, state = gradients.refresh(), self.__class__.__getstate__(self)
    state = {**state, "_trained": Trained(gradients.store.weights)}
    return state_for_copying(state, rows.masters) if rows.mastered else state


def clip_optimizer_grad_norm_fused(self: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    """Clips the total norm of the optimizer's gradients, and returns what it was."""
    gradients: Gradients = self._amp_stash.gradients
    return gradients.clip(max_norm, norm_type)


def clip_model_grad_norm_fused(self: Any, max_norm: float, norm_type: float = 2) -> Tensor:
    """The same as `clip_optimizer_grad_norm_fused`, since a weight has one gradient."""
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

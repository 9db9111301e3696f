"""`initialize` and `reset`."""

from __future__ import annotations

import gc
import os
from dataclasses import replace
from typing import Any, Collection

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ..combine._ranks import has_peers, require_group
from ..dispatch import _patches
from ..dispatch._runtime import Runtime, activate, home_device, prepare, runtime
from ..dispatch._shards import mesh_device
from ..dispatch._walk import has_plain_storage
from ..gradients import _arrivals, _torch_clip
from ..gradients._gradients import zero_for_module
from ..optimizers._storage import HALVES
from ..reduce import _torch_ddp as _ddp
from ..reduce._combine_ddp import AVERAGED_TWICE, forget_equal, start_equal
from ..weights._master_weight import MasterWeight, View
from ..weights._watched import WatchedWeight
from ..weights._weight import Weight
from . import (
    _casts,
    _checkpoint,
    _copies,
    _dcp,
    _followers,
    _functions,
    _mixed,
    _model,
    _optimizer,
    _outsiders,
    _widen,
)
from ._admission import keeps_masters
from ._options import Options, resolve
from ._scaler import LossScaler
from ._state import Setup, _amp_state


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    *,
    dynamic_init_scale: float | None = None,
    scale_growth_factor: float | None = None,
    scale_backoff_factor: float | None = None,
    scale_window: int | None = None,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = None,
    combine_grad: bool | None = None,
    combine_ddp: bool | None = None,
    ddp_replica_count: int = 4,
    user_cast_preferred: bool | None = None,
    check_combined_tensors: bool | None = None,
    profile: str | os.PathLike[str] | None = None,
    half_dtype: torch.dtype | str | None = None,
    keep_fp32: Collection[type[nn.Module] | str] | type[nn.Module] | str = (),
    keep_fp32_inputs: Collection[str] | str = (),
    defer_unscale: bool = False,
    overflow_group: dist.ProcessGroup | None = None,
) -> Any:
    """Sets models and optimizers up for mixed precision, in place, and returns them.

    An argument left at None takes its value from the opt level or the device profile. A bad one is
    refused before anything changes. Call it again after adding modules or parameters to a model.

    Args:
        models: a module or a list of them, already on their device.
        optimizers: an optimizer or a list of them.
        enabled: if False, nothing changes, and `scale_loss` passes the loss through.
        opt_level: "O0" is fp32. "O1" keeps fp32 weights, and ops cast their inputs. "O2" casts the
            model to 16 bits, and the optimizers update fp32 master weights. "O3" is all 16 bits.
        cast_model_type: the dtype of the model's weights and inputs, or False for no cast.
        patch_torch_functions: whether ops cast their inputs, as at O1.
        keep_batchnorm_fp32: whether batch norms stay fp32 in a cast model.
        master_weights: whether the optimizers update fp32 copies of 16-bit weights.
        loss_scale: a fixed scale, or "dynamic".
        cast_model_outputs: the dtype of the floating outputs; fp32 by default for a cast model.
        num_losses: the number of loss scalers, for `scale_loss(loss_id=)`.
        verbosity: 0 prints nothing, 1 a summary and each overflow, 2 also each of O1's casts.
        dynamic_init_scale: where a dynamic scale starts.
        scale_growth_factor: what it is multiplied by after `scale_window` clean blocks.
        scale_backoff_factor: what it is multiplied by after an overflow.
        scale_window: the number of `scale_loss` blocks without overflow before it grows.
        min_loss_scale: its floor.
        max_loss_scale: its ceiling.
        combine_grad: keep the gradients in flat buffers.
        combine_ddp: average those buffers over the ranks, in place of a DDP wrapper.
        ddp_replica_count: the number of buckets that `combine_ddp` cuts a buffer into.
        user_cast_preferred: accepted at O1, where a registered function's cast always wins.
        check_combined_tensors: warn at a step if a tensor has left its flat buffer.
        profile: a device profile's name or path. It is the process's profile until `reset`.
        half_dtype: the 16-bit dtype, `torch.float16` or `torch.bfloat16`. By default a bf16 model
            stays bf16, and any other gets the profile's.
        keep_fp32: modules that keep fp32 weights and compute in fp32, by class or by name. A name
            is one from `named_modules()` or its last parts, and may have `*` in it.
        keep_fp32_inputs: names of arguments of `forward` that are not cast, such as coordinates.
            Labels, targets and times are not cast in any case.
        defer_unscale: with a fused optimizer, never unscale the gradients before they are read.
            That is the default, but for persistent flat buffers and for O1 before torch 2.8.
        overflow_group: a process group whose ranks all skip a step if one of them overflows.

    Returns:
        `models` and `optimizers` as they were given, or `models` alone if there are no optimizers.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.disabled = True
        return result

    all_models = _as_models(models)
    all_optimizers = [] if optimizers is None else _optimizer.as_list(optimizers)
    params = [param for model in all_models for param in model.parameters()]
    device = mesh_device(params) or home_device(params)
    chosen = runtime() if profile is None else prepare(profile, "amp.initialize")
    dtypes = set(map(_copies.dtype_in_calls, params))
    options = resolve(given, chosen.on(device).profile, _amp_state.hard_override, dtypes)
    if options.opt_level == "O1" and _trains_halves(all_models, all_optimizers):
        options = replace(options, master_weights=True)  # They would round small updates away.
    _model.check(all_models, options)
    for optimizer in all_optimizers:
        _optimizer.check(optimizer, options)
    followers = _followers_in(all_models, all_optimizers, options)
    to_cast = [model for model in all_models if _model.needs_cast(model, options, followers)]
    wrappers = _ddp.wrappers_of(p for model in to_cast for p in model.parameters())
    for wrapper in wrappers:
        _ddp.check_rebuildable(wrapper)
    if options.combine_ddp:
        _start_equal(all_models, all_optimizers)

    # A refusal has left everything as it was, and nothing is refused from here on.
    if profile is not None:
        _amp_state.replaced_runtime.append(activate(chosen))
    setup = _setup_for(all_optimizers, options, chosen.on(device), device)
    trained = {id(p) for o in all_optimizers for group in o.param_groups for p in group["params"]}
    with_masters = trained if options.master_weights and trained else None
    is_narrow = any(map(keeps_masters, all_optimizers))
    for model in all_models:
        _model.prepare(model, options, with_masters, followers, is_narrow)
        setup.models.add(model)
    for wrapper in wrappers:
        _ddp.rebuild(wrapper)
    _ddp.watch_for_wrappers()
    for optimizer in all_optimizers:
        gradients = _optimizer.gradients_of(optimizer)
        if gradients is None:
            _optimizer.attach(optimizer, setup)
        elif to_cast:  # The weights that were just cast need masters.
            gradients.refresh(again=True)
    for model in all_models:
        _arrivals.watch(model.parameters())

    _amp_state.disabled, _amp_state.verbosity = False, given.get("verbosity", 1)
    _make_newest(setup)
    _followers.watch()
    _checkpoint.apply_loaded()
    if _amp_state.verbosity and not (has_peers() and dist.get_rank()):
        print(_summary(setup))
    return result


def reset() -> None:
    """Undoes every `initialize`.

    Models get their dtypes back, with the master weights as their values. Optimizers get their
    parameters and methods back, and keep their state; their gradients are cleared. O1's casts,
    registered functions and a `profile=` argument stop applying.
    """
    for setup in _amp_state.setups:
        for optimizer in list(setup.optimizers):
            _optimizer.detach(optimizer)
    wrappers = _ddp.wrappers_of(_model.cast_tensors())
    _model.restore_all()
    for wrapper in wrappers:
        _ddp.rebuild(wrapper)
    _arrivals.stop_listening()
    forget_equal()
    _followers.forget_steps()
    _functions.forget_registered()
    if _amp_state.replaced_runtime:
        activate(_amp_state.replaced_runtime[0])
    _amp_state.clear()
    _set_process_wide_effects()
    _patches.undo_all()


def _as_models(models: Any) -> list[nn.Module]:
    listed = list(models) if isinstance(models, (list, tuple)) else [models]
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"models must be a Module or a list of them; got {type(model).__name__}"
            )
    return listed


def _trains_halves(models: list[nn.Module], optimizers: list[Optimizer]) -> bool:
    """Whether there are 16-bit weights to train, of a kind that can have masters."""
    halves = [
        x for model in models for x in model.parameters() if x.requires_grad and x.dtype in HALVES
    ]
    delegates = any(map(_optimizer._delegates, optimizers))
    return bool(halves) and all(map(has_plain_storage, halves)) and not delegates


def _followers_in(
    models: list[nn.Module], optimizers: list[Optimizer], options: Options
) -> set[int]:
    if options.cast_model_type is not options.half_dtype:
        return set()
    return _followers.find(models, optimizers, options.half_dtype)


def _start_equal(models: list[nn.Module], optimizers: list[Optimizer]) -> None:
    require_group("combine_ddp=True")
    weights: list[torch.Tensor] = [param for model in models for param in model.parameters()]
    if _ddp.wrappers_of(weights):
        raise RuntimeError(AVERAGED_TWICE)
    new = (optimizer for optimizer in optimizers if _optimizer.gradients_of(optimizer) is None)
    weights += [param for o in new for group in o.param_groups for param in group["params"]]
    start_equal(weights)


def _setup_for(
    optimizers: list[Optimizer], options: Options, chosen: Runtime, device: torch.device
) -> Setup:
    """Optimizers that have all been here before carry on with their scalers."""
    theirs = set(map(_optimizer.setup_of, optimizers))
    if len(theirs) == 1 and (setup := theirs.pop()):
        return setup
    scalers = [
        LossScaler(loss_id, options, chosen, device) for loss_id in range(options.num_losses)
    ]
    if chosen.saturates:  # an overflow from before now is none of this run's
        chosen.backend.take_overflow_status(torch.zeros_like(scalers[0].found_inf))
    return Setup(options, chosen, device, scalers)


def _make_newest(setup: Setup) -> None:
    earlier = [other for other in _amp_state.setups if other is not setup]
    if not setup.options.patch_torch_functions and any(
        c.options.patch_torch_functions for c in earlier
    ):
        gc.collect()  # O1's casts must not outlive the models that asked for them
    _amp_state.setups = [setup, *(other for other in earlier if other.models or other.optimizers)]
    _set_process_wide_effects()


_OUR_TENSORS = Weight, MasterWeight, WatchedWeight, View, _copies.TakesHalves


def _set_process_wide_effects() -> None:
    setups = _amp_state.setups
    casting = next((setup for setup in setups if setup.options.patch_torch_functions), None)
    if casting is None:
        _casts.remove()
        _functions.unpatch()
    else:
        moved, verbose = casting.runtime.profile.casts, _amp_state.verbosity > 1
        _casts.install(casting.device.type, casting.options.half_dtype, moved, verbose)
        _functions.patch_registered()
    _widen.widen({setup.options.half_dtype for setup in setups if _widens(setup)})
    chosen = [setup.options for setup in setups]
    if any(x.master_weights or x.cast_model_type is x.half_dtype for x in chosen):
        _patches.averaged_model.apply(_copies.grouping_in_the_averages_dtypes)
        _patches.traced_attributes.apply()
        _patches.recomputation.apply(_mixed.as_now)
    if setups:
        _patches.foreach_types.apply(MasterWeight, Weight)
        _patches.new_parameters.apply(*_OUR_TENSORS)
        _patches.fake_gradients.apply()
        _patches.module_zero_grad.apply(zero_for_module)
        _patches.norm_clip.apply(_torch_clip.fusing)
        _patches.optimizer_steps.apply(_outsiders.before_step)
    _dcp.name_masters(any(x.master_weights for x in chosen))


def _widens(setup: Setup) -> bool:
    if setup.device.type != "cpu" or not setup.options.computes_in_half:
        return False
    wanted = setup.runtime.profile.widen_half_matmul
    return _widen.is_slow(setup.options.half_dtype) if wanted is None else wanted


def _summary(setup: Setup) -> str:
    options, profile = setup.options, setup.runtime.profile
    scale = f"{options.initial_scale:g}" + (" (dynamic)" if options.dynamic else "")
    features = (
        "master_weights",
        "keep_batchnorm_fp32",
        "combine_grad",
        "combine_ddp",
        "defer_unscale",
    )
    dtype = options.half_dtype if options.computes_in_half else options.cast_model_type
    parts = [
        str(dtype or "no casts").replace("torch.", ""),
        f"loss scale {scale}",
        *(name for name in features if getattr(options, name)),
        f"profile {profile.name} on {setup.device}",
    ]
    return f"Selected optimization level {options.opt_level}: {', '.join(parts)}"

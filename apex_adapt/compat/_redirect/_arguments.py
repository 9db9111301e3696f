"""Redirects the devices and backends that torch's functions are given, and `.cuda()` and `.npu()`.

Only functions that take a device are wrapped, so every other op runs at its usual speed.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.serialization import default_restore_location, register_package
from torch.utils._device import _device_constructors

from ._audience import Caller, caller, show
from ._target import Target
from ._vendor import TypeName, sees

_Rule = Callable[[Any], Any]

_OTHER_FACTORIES = """
    empty_like full_like ones_like rand_like randint_like randn_like zeros_like normal
"""
_TENSOR_FACTORIES = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


def redirect(target: Target) -> None:
    _redirect_factories(target)
    _redirect_moves(target)
    _redirect_classes(target)
    _redirect_mixed_precision(target)
    _redirect_fork_rng(target)
    if dist.is_available():
        _redirect_distributed(target)


def rewriting(function: Any, **rules: _Rule | tuple[int, _Rule]) -> Any:
    """`function`, with a rule for some arguments. One that may be positional has its place too."""
    placed = [
        (name, *(rule if isinstance(rule, tuple) else (sys.maxsize, rule)))
        for name, rule in rules.items()
    ]

    @functools.wraps(function, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        for name, place, rule in placed:
            if name in kwargs:
                kwargs[name] = rule(kwargs[name])
            elif place < len(args):
                args = (*args[:place], rule(args[place]), *args[place + 1 :])
        return function(*args, **kwargs)

    return rewritten


def patch(owner: Any, name: str, **rules: _Rule | tuple[int, _Rule]) -> None:
    replace(owner, name, functools.partial(rewriting, **rules))


def replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    original = getattr(owner, name)
    patched = wrap(original)
    if owner is torch:  # where pickle must look for it
        patched.__module__, patched.__qualname__ = "torch", name
    setattr(owner, name, patched)
    scripted = getattr(torch.jit, "_builtins", None)  # TorchScript knows a function by identity
    if scripted and (op := scripted._find_builtin(original)):
        scripted._register_builtin(patched, op)


def _redirect_factories(target: Target) -> None:
    rules: dict[str, _Rule] = {"device": target.device}
    if target.is_cpu:
        rules["pin_memory"] = lambda _: False
    # torch caches this set now, so `with torch.device(...)` goes on knowing the originals.
    known = {function.__name__: function for function in _device_constructors()}
    names = [name for name in known if known[name] is getattr(torch, name, None)]
    for name in (*names, *_OTHER_FACTORIES.split()):
        patch(torch, name, **rules)
    for name in _TENSOR_FACTORIES.split():
        patch(Tensor, name, **rules)
    patch(torch, "set_default_device", device=(0, target.device))
    patch(torch, "set_default_tensor_type", t=(0, target.tensor_type))


def _redirect_moves(target: Target) -> None:
    patch(Tensor, "to", device=(1, target.device))
    patch(nn.Module, "to", device=(1, target.device))
    Tensor.type = _type_method(target)  # type: ignore[method-assign]
    if hasattr(torch.jit, "load"):
        patch(torch.jit, "load", map_location=(1, target.device))

    def move(self: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
        return self.to(target.card(device), non_blocking=non_blocking, **options)

    def move_module(self: nn.Module, device: Any = None) -> nn.Module:
        return self._apply(lambda tensor: move(tensor, device))  # a subclass's `to` may call this

    def move_storage(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return default_restore_location(self, str(target.card(device)))

    def restore(storage: Any, location: str) -> Any:
        redirected = target.device(location)
        return None if redirected == location else move_storage(storage, redirected)

    register_package(0, lambda storage: None, restore)
    for vendor in target.foreign:
        setattr(Tensor, vendor, move)
        setattr(nn.utils.rnn.PackedSequence, vendor, move)
        setattr(nn.Module, vendor, move_module)
        setattr(torch.UntypedStorage, vendor, move_storage)
        setattr(Tensor, f"is_{vendor}", _is_on(vendor, target))
    if target.is_cpu:
        Tensor.pin_memory = lambda self, device=None: self  # type: ignore[assignment, return-value]
        Tensor.record_stream = lambda self, s: None  # type: ignore[method-assign]


def _type_method(target: Target) -> Any:
    original = Tensor.type

    @functools.wraps(original, updated=())
    def type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is not None:
            return original(self, target.tensor_type(dtype), *args, **kwargs)
        name, frame = original(self), sys._getframe(1)
        is_on_target = self.device.type == target.device_type and not self.is_sparse
        if is_on_target and caller(frame) is Caller.SCRIPT:
            return TypeName.of(name, frame)
        return name

    return type


def _is_on(vendor: str, target: Target) -> property:
    truth = getattr(Tensor, f"is_{vendor}", None)

    def is_on(self: Tensor) -> bool:
        frame = sys._getframe(1)
        if caller(frame) is Caller.SCRIPT:
            return self.device.type == target.device_type and sees(vendor, target, frame)
        return truth is not None and truth.__get__(self)

    return property(is_on)


def _redirect_classes(target: Target) -> None:
    real_device = torch.device

    def device(type: Any, index: int | None = None) -> torch.device:
        return real_device(target.device(type if index is None else f"{type}:{index}"))

    generator = rewriting(torch.Generator, device=(0, target.device))
    classes = {"device": _like(real_device, device), "Generator": _like(torch.Generator, generator)}
    show(torch, classes, to=Caller.SCRIPT)


def _like(real: type, construct: Callable[..., Any]) -> type:
    """Passes for `real`, a class that cannot be patched, and makes its instances by `construct`."""
    members = {
        "__call__": lambda cls, *args, **kwargs: construct(*args, **kwargs),
        "__instancecheck__": lambda cls, value: isinstance(value, real),
        "__eq__": lambda cls, other: other is cls or other is real,
        "__hash__": lambda cls: hash(real),
    }
    return type("type", (type,), members)(real.__name__, (), {"__module__": "torch"})


def _redirect_mixed_precision(target: Target) -> None:
    make_scaler, make_autocast = torch.amp.GradScaler.__init__, torch.autocast.__init__

    @functools.wraps(make_scaler)
    def scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        make_scaler(self, target.device(device), *args, **kwargs)

    @functools.wraps(make_autocast)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        # torch saves and restores each device's state by name, so its own calls must stay apart.
        own = type(self) is torch.autocast and caller(sys._getframe(1)) is Caller.FRAMEWORK
        if device_type in target.foreign and not own:
            device_type, dtype = target.device_type, dtype or torch.float16
        make_autocast(self, device_type, dtype, *args, **kwargs)

    torch.amp.GradScaler.__init__ = scaler  # type: ignore[method-assign]
    torch.autocast.__init__ = autocast  # type: ignore[method-assign]
    for name in ("custom_fwd", "custom_bwd"):
        patch(torch.amp, name, device_type=target.device)

    def is_autocast_enabled(device_type: str = "cuda") -> bool:
        return torch.is_autocast_enabled(target.device(device_type))

    show(torch, {"is_autocast_enabled": is_autocast_enabled}, to=Caller.SCRIPT)


def _redirect_fork_rng(target: Target) -> None:
    original: Any = torch.random.fork_rng

    def fork_rng(devices: Any = None, *args: Any, device_type: str = "cuda", **kwargs: Any) -> Any:
        devices = [] if target.is_cpu else devices  # the host's generator is always forked
        return original(devices, *args, device_type=target.device(device_type), **kwargs)

    show(torch.random, {"fork_rng": fork_rng}, to=Caller.LIBRARY)


def _redirect_distributed(target: Target) -> None:
    def card(given: Any) -> Any:
        return None if target.is_cpu else target.device(given)

    def cards(given: Any) -> Any:
        return None if target.is_cpu or given is None else list(map(target.device, given))

    for module in (dist, dist.distributed_c10d):
        patch(module, "init_process_group", backend=(0, target.backend), device_id=card)
        patch(module, "new_group", backend=(2, target.backend), device_id=card)
        patch(module, "barrier", device_ids=(2, cards))
    patch(dist.device_mesh, "init_device_mesh", device_type=(0, target.device))
    libraries = dict.fromkeys(["is_nccl_available", "is_hccl_available"], lambda: True)
    show(dist, libraries, to=Caller.SCRIPT)
    wrapper = nn.parallel.DistributedDataParallel
    patch(wrapper, "__init__", device_ids=(2, cards), output_device=(3, card))

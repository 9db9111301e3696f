"""The active profile, and which backend it gives each op."""

from __future__ import annotations

import logging
import os
import warnings
from collections import defaultdict
from functools import partial
from operator import is_
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from ._contract import Backend, op_names, overrides
from ._layer_contract import Kernel, LayerOp, Objection, implementation, layer_families
from ._profile import Profile, ProfileError, load_profile
from ._registry import REFERENCE, load_backend, shipped_profiles
from ._table import Table
from ._walk import is_native
from .rules import TORCH_RULE

_log = logging.getLogger("apex_adapt")

ENVIRONMENT_VARIABLE = "APEX_ADAPT_PROFILE"


class FallbackError(RuntimeError):
    """A profile with `strict: true` was about to serve an op from `reference`."""


class Runtime:
    """A profile that has been checked against this machine."""

    def __init__(self, profile: Profile, chosen_by: str) -> None:
        self.profile = profile
        self.backend = load_backend(profile.backend)
        self.chosen_by = chosen_by
        self.torch_rules: set[str] = set()  # the names of the rules without kernels that have run
        self.storage_notes: set[str] = set()  # where state is wider than `storage=` asked
        self._fallbacks: dict[str, set[str]] = defaultdict(set)
        self._for_device_type: dict[str, Runtime] = {}
        self._backends: dict[tuple[str, torch.device], Backend] = {}
        self._layer_kernels: dict[tuple[str, torch.device], tuple[Backend, Kernel, bool]] = {}
        self._least_sizes: dict[tuple[str, torch.device, torch.dtype], float] = {}

        misfit = misfit_of(profile)
        if misfit:
            raise ProfileError(f"profile {profile.name!r} does not fit this machine: {misfit}")
        check = profile.overflow_check
        self.saturates = self.backend.saturates() if check == "auto" else check != "values"
        if self.saturates and not overrides(self.backend, "take_overflow_status"):
            raise ProfileError(
                f"profile {profile.name!r} has `overflow_check: status_register`, but backend "
                f"{profile.backend!r} has no such register. Use `values`."
            )
        if check == "values" and self.backend.saturates():
            raise ProfileError(
                f"profile {profile.name!r} has `overflow_check: values`, but this hardware "
                "saturates, so no overflow would show in them. Use `auto`."
            )
        for name in {profile.backend, *profile.ops.values()}:
            reason = load_backend(name).unavailable()
            if reason:
                self._permit_fallback(f"backend {name!r} is unavailable: {reason}")
                message = (
                    f"backend {name!r} is unavailable, so its ops run in plain torch: {reason}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def on(self, device: torch.device) -> Runtime:
        """This runtime or, for a device that its backend does not serve, that device's best."""
        if self.backend.serves(device):
            return self
        if device.type not in self._for_device_type:
            self._for_device_type[device.type] = _best_match(device)
        return self._for_device_type[device.type]

    def backend_for(self, op: str, device: torch.device, table: Table | None = None) -> Backend:
        if table is None and (op, device) in self._backends:
            return self._backends[op, device]
        name, reason = self.on(device)._choose(op, device, table)
        if reason is not None:
            return self.fall_back(op, reason)
        backend = self._backends[op, device] = load_backend(name)
        return backend

    def run_layer(self, op: LayerOp, args: Sequence[Any]) -> Any:
        """Runs a layer op, or its backward, on the first argument's device."""
        key = (op.name, args[0].device)
        found = self._layer_kernels.get(key)
        if found is None:
            found = self._layer_kernels[key] = self._layer_kernel(op, args[0].device)
        backend, kernel, may_try = found
        if may_try and "run_layer" not in backend.__dict__:  # where the profiler would intercept it
            try:
                return kernel(*args)
            except (ValueError, Objection):
                pass  # The careful way below mends what it can, and raises the rest again.
        args = op.prepare(*args)
        try:
            return backend.run_layer(op, kernel, args)
        except Objection as objection:
            reason = self._blame(op, args[0].device, str(objection))
        return self.fall_back(op.family, reason).run_layer(op, op.composition or op.reference, args)

    def repeated_layer(self, op: LayerOp, args: Sequence[Any], output: Any) -> Kernel | None:
        """`run_layer` for calls just like this one, if the backend has a quicker way for those."""
        backend, _, may_try = self._layer_kernels.get((op.name, args[0].device), (None, 0, False))
        if backend is None or not may_try or not all(map(is_, op.prepare(*args), args)):
            return None
        return backend.repeated_kernel(op, args[0].device, output, partial(self.run_layer, op))

    def _layer_kernel(self, op: LayerOp, device: torch.device) -> tuple[Backend, Kernel, bool]:
        """The last is whether the kernel may be tried on arguments that were not prepared."""
        backend = self.backend_for(op.family, device)
        kernel = implementation(backend, op)
        if kernel is None:
            reason = self._blame(op, device, f"does not implement {op.name}")
            return self.fall_back(op.family, reason), op.reference, False
        checks = getattr(kernel, "checks_its_tensors", False)
        return backend, kernel, checks and not op.written and not overrides(backend, "run_layer")

    def serves_with(self, family: str, op: LayerOp, device: torch.device) -> bool:
        """Whether the backend of `family` would serve `op` too, with no fallback."""
        name, reason = chosen = self.on(device)._choose(op.family, device, None)
        is_same = reason is None and chosen == self.on(device)._choose(family, device, None)
        return is_same and implementation(load_backend(name), op) is not None

    def _blame(self, op: LayerOp, device: torch.device, objection: str) -> str:
        name, _ = self.on(device)._choose(op.family, device, None)
        return f"backend {name!r} {objection}"

    def leaves_to_torch(self, op: str, layer: str, x: Tensor) -> bool:
        """Whether x is too small for `op` to pay. A profile may insist on the op."""
        key = (layer, x.device, x.dtype)
        least = self._least_sizes.get(key)
        if least is None:
            insists = self.profile.strict or op in self.on(x.device).profile.ops
            backend = self.backend_for(op, x.device)
            least = 0 if insists else backend.torch_is_faster_below(layer, x.dtype)
            self._least_sizes[key] = least
        if x.numel() >= least:
            return False
        self._fallbacks[op].add("torch's own op is faster at their size")
        return True

    def fall_back(self, op: str, reason: str) -> Backend:
        """Returns `reference`, if the profile allows that, and keeps the reason for `explain`."""
        self._permit_fallback(f"{op}: {reason}")
        if reason not in self._fallbacks[op]:
            self._fallbacks[op].add(reason)
            _log.info("%s runs in plain torch: %s", op, reason)
        return load_backend(REFERENCE)

    def scalar_device(self, op: str, device: torch.device) -> torch.device:
        """Where `op` wants the scalars that go with tensors on `device`."""
        name, reason = self.on(device)._choose(op, device, None)
        on_host = load_backend(REFERENCE if reason else name).keeps_scalars_on_host(op)
        return torch.device("cpu") if on_host else device

    def collectives(self) -> str:
        return self.profile.collectives or self.backend.collectives()

    def servers(self) -> dict[str, tuple[str, str | None]]:
        """The backend of each op, and why, where it is not simply the profile's."""
        servers = {}
        for op in op_names() + layer_families():
            name, reason = self._choose(op, self.backend.device(), None)
            overridden = "set by the profile's `ops`" if op in self.profile.ops else None
            servers[op] = (REFERENCE, reason) if reason else (name, overridden)
        return servers

    def explain(self) -> str:
        device = self.backend.device()
        facts = _facts(self.backend)
        lines = [
            f"profile      {self.profile.name} ({self.chosen_by})",
            f"backend      {self.profile.backend}" + (f" ({facts})" if facts else ""),
            f"device       {device}",
            f"collectives  {self.collectives()}",
            f"tensor lists {'native' if is_native() else 'Python'}",
            "ops",
        ]
        for op, (name, why) in self.servers().items():
            lines.append(f"  {op:<14} {name}" + (f": {why}" if why else ""))
            for seen in sorted(self._fallbacks[op] - {why}):
                lines.append(f"  {'':<14} {REFERENCE} for some tensors: {seen}")
        name, why = self._choose(TORCH_RULE, device, None)
        for rule in sorted(self.torch_rules):
            lines.append(f"  {rule:<14} {REFERENCE if why else name}: it is written in torch")
            for seen in sorted(self._fallbacks[TORCH_RULE]):
                lines.append(f"  {'':<14} {REFERENCE} for some tensors: {seen}")
        lines += [f"storage      {note}" for note in sorted(self.storage_notes)]
        return "\n".join(lines)

    def _choose(self, op: str, device: torch.device, table: Table | None) -> tuple[str, str | None]:
        """The backend that should serve `op`, and why it cannot, if so."""
        name = self.profile.ops.get(op, self.profile.backend)
        backend = load_backend(name)
        if op == TORCH_RULE and not backend.runs_torch_forms:  # no fallback: it has no other form
            return REFERENCE, None
        if backend.unavailable():
            return name, f"backend {name!r} is unavailable: {backend.unavailable()}"
        if not backend.serves(device):
            return name, f"backend {name!r} does not run on {device.type}"
        if not overrides(backend, op):
            return name, f"backend {name!r} does not implement it"
        objection = None if table is None else backend.objection(op, table)
        return name, objection and f"backend {name!r} {objection}"

    def _permit_fallback(self, reason: str) -> None:
        if self.profile.strict:
            raise FallbackError(
                f"{reason}. Profile {self.profile.name!r} is strict; to allow plain torch, set "
                "`strict: false` or name the op under `ops`."
            )


def misfit_of(profile: Profile) -> str | None:
    backend = load_backend(profile.backend)
    facts = backend.hardware()
    if facts is None:
        return backend.unavailable() or f"backend {profile.backend!r} finds no device"
    return profile.mismatch(facts)


def _best_match(device: torch.device | None = None) -> Runtime:
    def rank(profile: Profile) -> tuple[bool, int, int]:
        backend = load_backend(profile.backend)
        accelerates = device is None and backend.device_type != "cpu"
        return accelerates, backend.priority, len(profile.match or ())

    candidates = [
        profile
        for profile in map(load_profile, shipped_profiles())
        if profile.match is not None
        if device is None or load_backend(profile.backend).serves(device)
    ]
    best = max((profile for profile in candidates if not misfit_of(profile)), key=rank)
    if best.backend == REFERENCE:
        _warn_of_unknown_hardware(candidates, device or load_backend(REFERENCE).device())
    return Runtime(best, "the best match for this hardware")


def _warn_of_unknown_hardware(profiles: list[Profile], device: torch.device) -> None:
    for name in sorted({profile.backend for profile in profiles} - {REFERENCE}):
        backend = load_backend(name)
        if not backend.serves(device):
            continue
        names = ", ".join(profile.name for profile in profiles if profile.backend == name)
        reason = backend.unavailable() or (
            f"it has {_facts(backend)}. To try backend {name!r}, write a profile that `extends` "
            f"the nearest of {names}, and set {ENVIRONMENT_VARIABLE} to its path."
        )
        message = f"no profile fits this {device.type}, so it runs in plain torch: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _facts(backend: Backend) -> str:
    return ", ".join(f"{key}={value}" for key, value in (backend.hardware() or {}).items())


_active: Runtime | None = None


def runtime() -> Runtime:
    """The active runtime. The default is chosen at the first call."""
    global _active
    if _active is None:
        name = os.environ.get(ENVIRONMENT_VARIABLE)
        _active = prepare(name, ENVIRONMENT_VARIABLE) if name else _best_match()
    return _active


def prepare(profile: str | os.PathLike[str], chosen_by: str) -> Runtime:
    """Loads and checks a profile without making it the active one."""
    loaded = load_profile(profile)
    if _active is not None and _active.profile == loaded:
        return _active
    return Runtime(loaded, f"set by {chosen_by}")


def activate(chosen: Runtime | None) -> Runtime | None:
    """Makes `chosen` the active runtime, and returns the one that it replaces."""
    global _active
    previous, _active = _active, chosen
    return previous


def home_device(tensors: Iterable[Tensor]) -> torch.device:
    """Where scalars shared by `tensors` belong: on their accelerator, if any is on one."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def use_profile(profile: str | os.PathLike[str] | None) -> None:
    """Selects a device profile for this process, by shipped name or by path.

    None returns to the default: `APEX_ADAPT_PROFILE`, or else the best match for the hardware.
    """
    activate(None if profile is None else prepare(profile, "use_profile"))


def device() -> torch.device:
    """The device that the active profile trains on."""
    return runtime().backend.device()


def collectives() -> str:
    """The active profile's backend for `torch.distributed.init_process_group`."""
    return runtime().collectives()


def explain() -> str:
    """A report of the active profile, the backend that serves each op, and every fallback seen."""
    return runtime().explain()

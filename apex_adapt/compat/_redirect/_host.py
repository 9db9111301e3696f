"""The CPU, with the interface of `torch.cuda`. Its work is done by the time that it is queued."""

from __future__ import annotations

import os
import resource
import time
from contextlib import ContextDecorator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Iterator

import torch
from torch import Tensor


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Context(ContextDecorator):
    __init__ = __enter__ = __exit__ = nothing


class _Event:
    __init__ = wait = synchronize = nothing

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: _Event) -> float:
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True


class _Stream(_Context):
    wait_stream = wait_event = synchronize = nothing

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def query(self) -> bool:
        return True


class _EveryCard:
    """The host's one generator, at any card's index."""

    def __getitem__(self, card: int) -> torch.Generator:
        return torch.default_generator

    def __len__(self) -> int:
        return _device_count()

    def __iter__(self) -> Iterator[torch.Generator]:
        return iter([torch.default_generator] * len(self))


def _device_count() -> int:
    """Each of a launcher's processes has a card."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _properties(device: Any = None) -> SimpleNamespace:
    sizes = {"total_memory": _free_and_total_bytes()[1], "multi_processor_count": os.cpu_count()}
    return SimpleNamespace(name="cpu", major=0, minor=0, **sizes)


def _free_and_total_bytes(device: Any = None) -> tuple[int, int]:
    page = resource.getpagesize()
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"cpu: {_resident_bytes() >> 20} MiB resident, {_peak_resident_bytes() >> 20} at most"


def _memory_stats(device: Any = None) -> dict[str, int]:
    figures = {"current": _resident_bytes(), "peak": _peak_resident_bytes()}
    kinds = ("active", "allocated", "reserved")
    return {f"{kind}_bytes.all.{when}": x for kind in kinds for when, x in figures.items()}


def _resident_bytes(device: Any = None) -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _peak_resident_bytes(device: Any = None) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _set_rng_state(new_state: Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)


_IDLE = """
    _sleep empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction
    set_stream set_sync_debug_mode synchronize
"""
_KINDS_OF_MEMORY = ("allocated", "cached", "reserved")
_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"

MEMBERS: dict[str, Any] = {
    **dict.fromkeys(_IDLE.split(), nothing),
    **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES.split()},
    **dict.fromkeys(["StreamContext", "device", "device_of", "stream"], _Context),
    **dict.fromkeys(["Stream", "current_stream", "default_stream"], _Stream),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], torch.manual_seed),
    **dict.fromkeys(["seed", "seed_all"], torch.seed),
    **dict.fromkeys(["is_current_stream_capturing", "is_initialized"], lambda: False),
    **dict.fromkeys(["list_gpu_processes", "memory_summary"], _memory_summary),
    **{f"memory_{kind}": _resident_bytes for kind in _KINDS_OF_MEMORY},
    **{f"max_memory_{kind}": _peak_resident_bytes for kind in _KINDS_OF_MEMORY},
    "Event": _Event,
    "can_device_access_peer": lambda device, peer_device: False,
    "current_device": lambda: 0,
    "default_generators": _EveryCard(),
    "device_count": _device_count,
    "device_memory_used": _resident_bytes,
    "get_device_capability": lambda device=None: (0, 0),
    "get_device_name": lambda device=None: "cpu",
    "get_device_properties": _properties,
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "get_sync_debug_mode": lambda: 0,
    "initial_seed": torch.initial_seed,
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_tf32_supported": lambda: False,
    "mem_get_info": _free_and_total_bytes,
    "memory_stats": _memory_stats,
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
}

NVTX = {"mark": nothing, "range": _Context, "range_pop": nothing, "range_push": nothing}
PROFILER = {"profile": _Context, "start": nothing, "stop": nothing}
CUDART = SimpleNamespace(cudaProfilerStart=nothing, cudaProfilerStop=nothing)

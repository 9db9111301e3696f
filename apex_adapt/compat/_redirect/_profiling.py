"""Ascend's profilers, as torch's own profiler on the target."""

from __future__ import annotations

import functools
import sys
from enum import Enum
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch.profiler import ProfilerActivity

from ._target import Target


def redirect(target: Target) -> None:
    """Gives the autograd profiler the keywords that Ascend's ports of torch 1 had."""
    construct = torch.autograd.profiler.profile.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, use_npu: bool = False, **kwargs: Any) -> None:
        kwargs.pop("use_npu_simple", None)  # It only shortened the NPU's part of the table.
        if use_npu and not target.is_cpu:
            kwargs["use_device"] = target.device_type
        construct(self, *args, **kwargs)

    torch.autograd.profiler.profile.__init__ = __init__  # type: ignore[method-assign]


def profiler_members(target: Target) -> dict[str, Any]:
    """The contents of `torch_npu.profiler`."""
    device = ProfilerActivity.CUDA if target.device_type == "cuda" else ProfilerActivity.CPU
    return {
        "profile": _Profile,
        "tensorboard_trace_handler": _trace_handler,
        "schedule": torch.profiler.schedule,
        "supported_activities": torch.profiler.supported_activities,
        "ProfilerAction": torch.profiler.ProfilerAction,
        "ProfilerActivity": SimpleNamespace(CPU=ProfilerActivity.CPU, NPU=device),
        "_ExperimentalConfig": SimpleNamespace,
        **{name: Enum(name, choices) for name, choices in _CANN_SETTINGS.items()},
    }


_CANN_SETTINGS = {
    "AiCMetrics": """
        AiCoreNone ArithmeticUtilization L2Cache Memory MemoryAccess MemoryL0 MemoryUB
        PipeUtilization ResourceConflictRatio
    """,
    "ExportType": "Db Text",
    "ProfilerLevel": "Level0 Level1 Level2 Level_none",
}


class _Profile(torch.profiler.profile):
    """`experimental_config` chooses among CANN's counters, which no other device has."""

    def __init__(
        self, *, activities: Any = None, experimental_config: Any = None, **options: Any
    ) -> None:
        super().__init__(activities=activities and set(activities), **options)


def _trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[Any], None]:
    """The two flags say when CANN's raw data is parsed. torch's trace needs no parsing."""
    return torch.profiler.tensorboard_trace_handler(dir_name or ".", worker_name)


class StepProfiler:
    """`torch_npu.utils.profiler.Profile`. `start` and `end` bracket each step of training.

    Given a `profile_type`, it writes a trace of step `start_step` to `save_path`, and then ends the
    process, as the original does.
    """

    _steps = 0  # All instances count together, since scripts make one for each epoch.

    def __init__(
        self,
        start_step: int = 10,
        save_path: str = "./npu_profiling",
        profile_type: str | None = None,
        use_npu: bool = True,
        record_shape: bool = True,
        experimental_config: Any = None,
        **options: Any,
    ) -> None:
        self.enable = profile_type in ("TORCH", "ASCEND_PROFILER")
        self.start_step, self.save_path = start_step, save_path
        activities = None if use_npu else [ProfilerActivity.CPU]
        self._options = {"activities": activities, "record_shapes": record_shape, **options}

    def start(self) -> None:
        StepProfiler._steps += 1
        if self._is_due():
            self.prof = _Profile(on_trace_ready=_trace_handler(self.save_path), **self._options)
            self.prof.start()

    def end(self) -> None:
        if self._is_due():
            self.prof.stop()
            sys.exit()

    def _is_due(self) -> bool:
        return self.enable and StepProfiler._steps == self.start_step

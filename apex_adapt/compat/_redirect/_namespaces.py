"""Redirects `torch.cuda` and `torch.npu` to the target's own namespace."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any, Callable

import torch

from . import _host
from ._arguments import rewriting
from ._audience import Caller, add_to_class, show
from ._target import Target
from ._vendor import sees

_QUESTIONS = {"is_available": False, "device_count": 0}
"""What a script asks to find its device, with the answers where there is none."""

# They choose among kernels, memory formats and modes of the NPU, and change no result.
_NPU_TUNING = """
    clear_npu_overflow_flag disable_graph_mode enable_graph_mode global_step_inc launch_graph
    set_aoe set_compile_mode set_mm_bmm_format_nd set_option set_start_fuzz_compile_step
"""
_NPU_SWITCHES = {
    **dict.fromkeys(_NPU_TUNING.split(), _host.nothing),
    "get_mm_bmm_format_nd": lambda: True,
    "profile": _host.PROFILER["profile"],
}


def redirect(target: Target, npu: ModuleType) -> None:
    members = _members(target)
    answers = {name: members.pop(name) for name in _QUESTIONS}
    if "cuda" in target.foreign:
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams):
            shared = members.keys() & dir(module)
            show(module, {name: members[name] for name in shared}, Caller.LIBRARY)
        about_cuda = {
            name: _about_cuda(target, answers[name], no) for name, no in _QUESTIONS.items()
        }
        show(torch.cuda, {**about_cuda, "cudart": lambda: _host.CUDART}, Caller.SCRIPT)
        show(torch.cuda.profiler, _host.PROFILER, Caller.LIBRARY)
        show(torch.cuda.nvtx, _host.NVTX, Caller.LIBRARY)
    if "npu" in target.foreign:
        show(npu, {**members, **_NPU_SWITCHES}, Caller.LIBRARY)
        show(npu, answers, Caller.SCRIPT)
        if not target.is_cpu:  # The driver assigns these when it starts, so they are read late.
            late = property(lambda _: getattr(torch, target.device_type).default_generators)
            add_to_class(npu, default_generators=late)
        show(
            npu.random, {name: members[name] for name in torch.cuda.random.__all__}, Caller.LIBRARY
        )
    else:  # Today's torch_npu has dropped some of the switches.
        vars(npu).update({**_NPU_SWITCHES, **vars(npu)})


def _about_cuda(target: Target, answer: Callable[[], Any], if_hidden: Any) -> Callable[[], Any]:
    return lambda: answer() if sees("cuda", target, sys._getframe(1)) else if_hidden


def _members(target: Target) -> dict[str, Any]:
    """The functions and classes of the target's own namespace, made to take any vendor's device."""
    if target.is_cpu:
        return dict(_host.MEMBERS)
    namespace = getattr(torch, target.device_type)
    members = {
        name: getattr(namespace, name) for name in namespace.__all__ if hasattr(namespace, name)
    }
    for name, member in members.items():
        if inspect.isfunction(member) or name in ("device", "Stream"):
            members[name] = rewriting(member, device=(0, target.device))
    return {name: member for name, member in members.items() if callable(member)}

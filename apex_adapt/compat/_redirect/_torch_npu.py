"""Stands in for a `torch_npu` that is not there, and gives its ops their older spellings."""

from __future__ import annotations

import math
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from ... import combine, optimizers
from .._npu_ops import OPS, contrib
from . import _host, _npu_classes, _profiling, _stand_ins
from ._audience import Caller, add_to_class, show
from ._target import Target

_SAME_AS_APEXS = """
    NpuFusedAdadelta NpuFusedAdam NpuFusedAdamP NpuFusedAdamW NpuFusedLamb NpuFusedRMSprop
    NpuFusedSGD
"""

_ALIASES = {"torch_npu.npu": "torch.npu", "torch_npu.contrib": "torch.contrib.npu.optimized_lib"}
"""Other paths to the same modules. The second is from Ascend's ports of torch 1."""

_CHECK_VALUES = "torch.isfinite on the gradients, or amp's loss scaling"
_ATTENTION = "torch.nn.functional.scaled_dot_product_attention"
INSTEAD = {
    "BiLSTM": "torch.nn.LSTM with bidirectional=True",
    "ModulatedDeformConv": "torchvision.ops.DeformConv2d",
    "cpp_extension": "torch.utils.cpp_extension, with sources for this device",
    "deform_conv": "torchvision.ops.DeformConv2d",
    "get_npu_overflow_flag": "torch.npu.utils.npu_check_overflow",
    "npu_flash_attention": _ATTENTION,
    "npu_fused_attention": _ATTENTION,
    "npu_fused_attention_with_layernorm": _ATTENTION,
    "npu_fused_infer_attention_score": _ATTENTION,
    "npu_get_float_status": _CHECK_VALUES,
    "npu_incre_flash_attention": _ATTENTION,
    "npu_lstm": "torch.nn.LSTM",
    "npu_multi_head_attention": "torch.nn.MultiheadAttention",
    "npu_prompt_flash_attention": _ATTENTION,
    "npu_ps_roi_pooling": "torchvision.ops.ps_roi_pool",
    "sharded_grad_scaler": "torch.distributed.fsdp.sharded_grad_scaler",
}
"""Names that only an NPU has, with what to use in their place."""


def redirect(target: Target) -> ModuleType:
    """Returns `torch.npu`, be it real or the stand-in."""
    package = sys.modules.get("torch_npu") or _install_stand_in(target)
    if target.device_type == "npu":  # Its own ops are used, wherever it still has them.
        ops = {name: getattr(package, name, op) for name, op in OPS.items()}
    else:
        ops = OPS
    vars(package).update(ops)
    # Ascend's ports of torch 1 had the ops in torch itself, and as methods.
    show(torch, ops, Caller.SCRIPT)
    for name, op in ops.items():
        setattr(Tensor, name, _as_method(op))
    return package.npu


def _as_method(op: Any) -> Any:
    return lambda self, *args, **kwargs: op(self, *args, **kwargs)


def _install_stand_in(target: Target) -> ModuleType:
    """Libraries find none of it, until the script imports it."""
    modules = _stand_ins.build(_contents(target), _explain)
    for name, module in list(modules.items()):
        for path, alias in _ALIASES.items():
            if name.startswith(path):
                modules[name.replace(path, alias)] = module
    npu = modules["torch.npu"]
    importer = _stand_ins.Importer(modules, _explain, lambda: vars(torch).update(npu=npu))
    sys.meta_path.insert(0, importer)
    # That `transfer_to_npu` is imported tells which vendor the script expects, so it starts unset.
    del modules["torch_npu.contrib"].transfer_to_npu
    show(torch, {"npu": npu}, Caller.SCRIPT)
    add_to_class(torch, __getattr__=_missing_from_torch)
    return modules["torch_npu"]


def _missing_from_torch(module: ModuleType, name: str) -> None:
    if name.startswith("npu_"):
        raise AttributeError(_explain(f"torch.{name}"))
    raise AttributeError(f"module 'torch' has no attribute {name!r}")


def _contents(target: Target) -> dict[str, dict[str, Any]]:
    """`_namespaces` adds to `torch_npu.npu` what every device's namespace has."""
    classes = _npu_classes
    return {
        "torch.contrib.npu": {},
        "torch_npu": {},
        **contrib.CONTENTS,
        "torch_npu.contrib.transfer_to_npu": {},
        "torch_npu.npu": {
            "is_available": lambda: False,
            "device_count": lambda: 0,
            **{name: SimpleNamespace() for name in ("config", "conv", "matmul")},
        },
        "torch_npu.npu.amp": {"autocast": classes.Autocast, "GradScaler": classes.GradScaler},
        "torch_npu.npu.comm": {
            name: getattr(comm, name)
            for name in ("broadcast_coalesced", "reduce_add", "reduce_add_coalesced")
        },
        "torch_npu.npu.profiler": _host.PROFILER,
        "torch_npu.npu.random": {},
        "torch_npu.npu.utils": {
            "is_support_inf_nan": lambda: True,
            "npu_check_overflow": _npu_check_overflow,
        },
        "torch_npu.optim": {
            **{name: getattr(optimizers, name) for name in _SAME_AS_APEXS.split()},
            "NpuFusedBertAdam": classes.NpuFusedBertAdam,
            "NpuFusedRMSpropTF": classes.NpuFusedRMSpropTF,
        },
        "torch_npu.profiler": _profiling.profiler_members(target),
        "torch_npu.utils": {
            "npu_combine_tensors": combine.combine_tensors,
            "get_part_combined_tensor": combine.get_part_combined_tensor,
            "is_combined_tensor_valid": combine.is_combined_tensor_valid,
        },
        "torch_npu.utils.profiler": {"Profile": _profiling.StepProfiler},
    }


def _npu_check_overflow(grad: float | Tensor) -> bool:
    return not math.isfinite(grad.detach().float().sum() if isinstance(grad, Tensor) else grad)


def _explain(name: str) -> str:
    fallback = "torch's own ops, or a layer of apex_adapt.layers"
    return (
        f"{name} exists only on an NPU, and apex-adapt run has no equal for it. "
        f"Use {INSTEAD.get(name.rpartition('.')[2], fallback)}."
    )

"""The parts of `fp16_utils` for casting a model and keeping its masters by hand."""

from __future__ import annotations

from itertools import chain
from typing import Any, Sequence, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from ..amp._model import _flatten_rnns, _retype
from ..amp._nested import cast_floats
from ..dispatch._column import Column
from ..dispatch._router import Scale
from ..optimizers import clip_grad_norm_ as clip_grad_norm
from ._torch_names import flatten, unflatten

__all__ = [
    "BN_convert_float",
    "FP16Model",
    "clip_grad_norm",
    "convert_module",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]

_Module = TypeVar("_Module", bound=nn.Module)


class tofp16(nn.Module):
    """Casts its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """`network` in fp16, with its floating inputs cast to match."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*cast_floats(inputs, torch.float16))


def network_to_half(network: nn.Module) -> nn.Sequential:
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


def convert_network(network: _Module, dtype: torch.dtype) -> _Module:
    """Casts every module but the affine batch norms, in place."""
    for module in network.modules():
        if not _is_affine_batchnorm(module):
            convert_module(module, dtype)
    _flatten_rnns(network)
    return network


def BN_convert_float(module: _Module) -> _Module:
    """Casts the affine batch norms back to fp32."""
    for batchnorm in filter(_is_affine_batchnorm, module.modules()):
        batchnorm.float()
    return module


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Casts the module's own floating parameters, gradients and buffers, but not its children's."""
    for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
        if tensor.is_floating_point():
            _retype(tensor, tensor, dtype)


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters, and fp32 copies of them: one each, or one flat one for all."""
    params = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    masters = list(map(nn.Parameter, [flatten(copies)] if flat_master else copies))
    if flat_master:
        masters[0].grad = torch.zeros_like(masters[0])
    return params, masters


def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model_params]
        master_params[0].grad = flatten([grad.detach().float() for grad in grads])
        return
    pairs = []
    for param, master in zip(model_params, master_params):
        if param.grad is None:
            master.grad = None
        else:
            master.grad = torch.empty_like(master) if master.grad is None else master.grad
            pairs.append((param.grad, master.grad))
    _copy([source for source, _ in pairs], [target for _, target in pairs])


def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    masters = unflatten(master_params[0].detach(), model_params) if flat_master else master_params
    _copy(masters, model_params)


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    Scale()(x=Column.of(sources), out=Column.of(targets))


def _is_affine_batchnorm(module: nn.Module) -> bool:
    return isinstance(module, _torch.BatchNorm) and module.affine

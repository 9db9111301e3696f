"""Builds this rank's chunks of a model, and goes through their parameters."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ... import layers
from ...dispatch import device
from .._autograd import ModelType
from . import labels, parallel_state
from .parallel_state import DATA, MODEL, PIPELINE


def build_model(
    model_provider_func: Callable[..., nn.Module],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: Any = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """One module for each of this stage's chunks, on the device.

    The provider gets `args` and `kwargs`, and `pre_process` and `post_process`, which say whether
    the chunk begins or ends the model.
    """
    interleaves = PIPELINE.size() > 1 and virtual_pipeline_model_parallel_size is not None
    count = virtual_pipeline_model_parallel_size if interleaves else None
    if count and model_type is ModelType.encoder_and_decoder:
        raise RuntimeError("a model with an encoder and a decoder cannot be interleaved")
    chunks = []
    for chunk in range(count or 1):
        if count:
            parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
        piece = chunk * PIPELINE.size() + PIPELINE.rank()
        roles = _roles(model_type, piece, (count or 1) * PIPELINE.size())
        module = model_provider_func(*args, **{**kwargs, **roles}).to(device())
        vars(module).setdefault("model_type", model_type)
        for param in module.parameters():
            labels.set_defaults_if_not_set_tensor_model_parallel_attributes(param)
        chunks.append(module)
    return [_replicated(module) for module in chunks] if wrap_with_ddp else chunks


def _roles(model_type: Any, piece: int, pieces: int) -> dict[str, bool]:
    if model_type is not ModelType.encoder_and_decoder:
        return {"pre_process": piece == 0, "post_process": piece == pieces - 1}
    split = parallel_state.get_pipeline_model_parallel_split_rank()
    if pieces > 1 and split is None:
        raise RuntimeError(
            "a pipeline with an encoder and a decoder needs the stage at which the decoder begins. "
            "Pass pipeline_model_parallel_split_rank_ to initialize_model_parallel."
        )
    return {
        "pre_process": piece in (0, split),
        "post_process": piece + 1 in (split, pieces),
        "add_encoder": parallel_state.is_pipeline_stage_before_split(),
        "add_decoder": parallel_state.is_pipeline_stage_after_split(),
    }


def _replicated(module: nn.Module) -> nn.Module:
    """torch's wrapper refuses a module with nothing to train, which needs none."""
    if not any(param.requires_grad for param in module.parameters()):
        return module
    cards = None if device().type == "cpu" else [device()]
    return DistributedDataParallel(module, cards, process_group=DATA.group())


def listify_model(model: Any) -> list[Any]:
    return model if isinstance(model, list) else [model]


def unwrap_model(model: Any, module_instances: Any = (DistributedDataParallel,)) -> Any:
    if isinstance(model, list):
        return [unwrap_model(module, module_instances) for module in model]
    while isinstance(model, module_instances):
        model = model.module
    return model


def _get_params_for_weight_decay_optimization(
    model: Any, *, no_weight_decay_modules: Any = (layers.FusedLayerNorm,)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two parameter groups. The second has every bias and those modules' parameters."""
    is_spared = {
        param: name == "bias" or isinstance(module, no_weight_decay_modules)
        for module in nn.ModuleList(listify_model(model)).modules()
        for name, param in module.named_parameters(recurse=False)
    }
    return (
        {"params": [param for param, spared in is_spared.items() if not spared]},
        {"params": [param for param, spared in is_spared.items() if spared], "weight_decay": 0.0},
    )


@torch.no_grad()
def calc_params_l2_norm(model: Any, bf16: bool = False) -> float:
    """The norm of the whole model's parameters. It is always summed in fp32, so `bf16` is moot."""
    squares = torch.zeros((), device=device())
    for param in nn.ModuleList(listify_model(model)).parameters():
        if parallel_state.counts(param):
            squares += param.float().square().sum()
    dist.all_reduce(squares, group=MODEL.group())
    return squares.sqrt().item()

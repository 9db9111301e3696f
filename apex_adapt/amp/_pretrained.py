"""Makes the config that a Hugging Face model saves name the dtype of the saved tensors.

transformers writes the dtype of the live weights. At O2 those are 16-bit while the state dict holds
their fp32 masters, so `from_pretrained` would round the masters away.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def save_true_dtype(model: nn.Module) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    for module in model.modules():
        if isinstance(module, modeling.PreTrainedModel):
            # Unlike a closure, a partial follows the module into a copy or a pickle.
            vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))


def forget(module: nn.Module) -> None:
    if getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
        del vars(module)["save_pretrained"]


def _save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: dict[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    # Read first, since saving empties the state dict that it is given.
    dtype = _first_dtype(state_dict or model.state_dict())
    save = type(model).save_pretrained
    save(model, save_directory, is_main_process, state_dict, *args, **kwargs)
    is_writer = is_main_process and not (dist.is_initialized() and dist.get_rank())
    if is_writer and Path(save_directory, "config.json").exists():  # an adapter has no config
        model.config.dtype = dtype
        model.config.save_pretrained(save_directory)


def _first_dtype(state_dict: dict[str, Any]) -> torch.dtype:
    tensors = (value for value in state_dict.values() if isinstance(value, torch.Tensor))
    return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())

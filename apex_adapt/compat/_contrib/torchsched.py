"""`torchsched`: the name of a backend of `torch.compile`. Here it is inductor, on one stream."""

from __future__ import annotations

import functools
import os
from types import SimpleNamespace
from typing import Any, Callable
from unittest import mock

import torch

from ... import _torch

_SETTINGS: dict[str, Any] = {
    "debug": os.environ.get("TORCH_SCHED_DEBUG") == "1",
    "num_streams": int(os.environ.get("TORCH_SCHED_NUM_STREAMS", 8)),
    "reuse_cuda_event": True,
    "skip_post_grad_graph_ids": set(),
    "enable_pre_grad_pass": False,
    "pre_grad_pass_options": [],
    "dump_code_backends": [],
    "dump_code_dir": "",
}


def _patch(changes: Any = (), /, **more: Any) -> Any:
    """A context or a decorator that changes settings, given as keywords or as a dict."""
    return mock.patch.multiple("apex.contrib.torchsched.config", **dict(changes), **more)


config = SimpleNamespace(**_SETTINGS, patch=_patch, __all__=[*_SETTINGS, "patch"])
"""They tune apex's scheduler, so nothing here reads them."""


def torchsched(graph: Any, inputs: Any, mode: str | None = None, options: Any = None) -> Any:
    return _torch.inductor(mode, options)(graph, inputs)


_torch.register_compiler(torchsched)


def get_backend(backend: str = "torch", scheme: str = "dwb") -> Callable[..., Any]:
    """`scheme` orders a convolution's three gradients among apex's streams."""
    if backend not in ("torch", "torchsched") or scheme not in ("dwb", "wbd"):
        raise ValueError(
            "backend must be 'torch' or 'torchsched', and scheme 'dwb' or 'wbd'; got "
            f"{backend!r} and {scheme!r}"
        )
    return torchsched


def set_default_backend(backend: str) -> None:
    """Chooses the backend of a `torch.compile` that names none."""
    if backend not in torch.compiler.list_backends(()):
        raise ValueError(
            f"torch.compile has no backend {backend!r}. Try 'torchsched' or 'inductor'."
        )
    if hasattr(torch.compiler, "set_default_backend"):
        torch.compiler.set_default_backend(backend)
    else:
        torch.compile = functools.partial(torch.compile, backend=backend)

"""The names in `apex` itself, with which its parts and its clients warn."""

from __future__ import annotations

import warnings

import torch

from ..combine._ranks import has_group

__all__ = ["DeprecatedFeatureWarning", "check_cudnn_version_and_warn", "deprecated_warning"]


class DeprecatedFeatureWarning(FutureWarning):
    pass


def deprecated_warning(msg: str) -> None:
    """Warns on the first rank only."""
    if not has_group() or torch.distributed.get_rank() == 0:
        warnings.warn(msg, DeprecatedFeatureWarning, stacklevel=2)


def check_cudnn_version_and_warn(global_option: str, required_cudnn_version: int) -> bool:
    """Whether cuDNN is there, and is at least that version."""
    version = torch.backends.cudnn.version()
    if version is not None and version >= required_cudnn_version:
        return True
    warnings.warn(
        f"{global_option} needs cuDNN {required_cudnn_version} or later; found {version or 'none'}",
        stacklevel=2,
    )
    return False

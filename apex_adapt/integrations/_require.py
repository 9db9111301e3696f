"""Refuses a framework that is missing or too old, before anything imports it."""

from __future__ import annotations

from importlib import metadata

from torch.torch_version import TorchVersion

OLDEST = {"accelerate": "1.3", "lightning": "2.2", "transformers": "5.0"}


def require(framework: str) -> None:
    oldest = OLDEST[framework]
    try:
        version = metadata.version(framework)
    except metadata.PackageNotFoundError:
        found = "it is not installed"
    else:
        if TorchVersion(version) >= oldest:  # a string that compares as a version does
            return
        found = f"{version} is installed"
    raise ImportError(
        f"this integration needs {framework} {oldest} or later, but {found}. "
        f"Run: pip install '{framework}>={oldest}'"
    )

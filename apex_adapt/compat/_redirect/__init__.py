"""What `apex-adapt run` does to a process: our `apex`, and one device under every vendor's name.

Only here is torch patched, and only for that command.
"""

from __future__ import annotations

from ...dispatch import ProfileError
from .._importer import install
from . import (
    _arguments,
    _autocast,
    _legacy,
    _leniency,
    _metadata,
    _namespaces,
    _profiling,
    _torch_npu,
)
from ._audience import script_packages
from ._target import Target

__all__ = ["Target", "redirect"]

_active: Target | None = None


def redirect(target: Target, module: str | None = None) -> None:
    """Lasts as long as the process. `module` is the one that is to run as the script, if any."""
    global _active
    if module:
        script_packages.add(module.partition(".")[0])
    if _active is None:
        _active = target
        install()
        _metadata.install()
        _legacy.install()
        _arguments.redirect(target)
        _autocast.redirect(target)
        _leniency.redirect(target)
        _profiling.redirect(target)
        _namespaces.redirect(target, npu=_torch_npu.redirect(target))
    elif target.device_type != _active.device_type:
        raise ProfileError(
            f"this process descends from an `apex-adapt run` on profile {_active.profile}, and "
            f"cannot change to {target.profile}. Give both commands the same profile."
        )

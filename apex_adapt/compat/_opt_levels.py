"""`amp.frontend.opt_levels`: what each level means, for scripts that list or print the levels."""

from __future__ import annotations

from typing import Any

from ..amp._options import resolve
from ..dispatch._runtime import runtime

__all__ = ["O0", "O1", "O2", "O3", "Properties", "opt_levels"]

_UNSET = {
    "opt_level": None,
    "cast_model_type": None,
    "patch_torch_functions": False,
    "keep_batchnorm_fp32": None,
    "master_weights": None,
    "loss_scale": 1.0,
}


class Properties:
    """A level's options, as attributes and in `options`. `amp.initialize` never reads one."""

    def __init__(self) -> None:
        vars(self).update(_UNSET, enabled=False)

    @property
    def options(self) -> dict[str, Any]:
        return vars(self)


class _Level:
    brief: str
    more = "See docs/amp.md."

    def __call__(self, properties: Properties) -> Properties:
        """Fills `properties` with what this level means on the active profile."""
        options = resolve({"opt_level": type(self).__name__}, runtime().profile)
        for name in _UNSET:
            setattr(properties, name, getattr(options, name))
        properties.options["enabled"] = True
        return properties


class O0(_Level):
    brief = "O0: plain fp32."


class O1(_Level):
    brief = "O1: fp32 weights, and ops that cast their inputs."


class O2(_Level):
    brief = "O2: 16-bit weights, with fp32 masters and batch norms."


class O3(_Level):
    brief = "O3: plain 16-bit."


opt_levels = {level.__name__: level() for level in (O3, O2, O1, O0)}

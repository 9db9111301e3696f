"""Opt levels, and the checked result of applying a profile and the user's overrides to one."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Callable, Collection, Iterator, Mapping

import torch
import torch.distributed as dist

from ..dispatch import ScalePolicy
from ..dispatch._format import HALF_DTYPES, LOSS_SCALE_RANGES
from ..dispatch._profile import Profile

_HALF = object()  # whichever 16-bit dtype is in use

_LEVEL_KEYS = (
    "cast_model_type",
    "patch_torch_functions",
    "keep_batchnorm_fp32",
    "master_weights",
    "loss_scale",
)
_LEVELS: dict[str, tuple[Any, ...]] = {
    "O0": (torch.float32, False, None, False, 1.0),
    "O1": (None, True, None, None, "dynamic"),
    "O2": (_HALF, False, True, True, "dynamic"),
    "O3": (_HALF, False, False, False, 1.0),
}

# An argument of `initialize` -> its key under a profile's `loss_scale`.
_SCALE_KEYS = {
    "dynamic_init_scale": "init",
    "scale_growth_factor": "growth_factor",
    "scale_backoff_factor": "backoff_factor",
    "scale_window": "window",
    "min_loss_scale": "min",
    "max_loss_scale": "max",
}

# The floors without `min_loss_scale`. Some models need a scale below 1; a loss that is itself NaN
# does not, and a scale that sank further would flush fp16 gradients to zero long after the cure.
_FLOOR, _FLOOR_FOR_BAD_LOSS = 2.0**-14, 1.0


@dataclass(frozen=True)
class Options:
    """What one call of `initialize` asked for, with every default filled in."""

    opt_level: str
    half_dtype: torch.dtype
    cast_model_type: torch.dtype | None
    cast_model_outputs: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    keep_fp32: tuple[str | type, ...]
    keep_fp32_inputs: tuple[str, ...]
    master_weights: bool | None
    loss_scale: float | str
    initial_scale: float
    scale_policy: ScalePolicy
    num_losses: int
    combine_grad: bool
    combine_ddp: bool
    ddp_replica_count: int
    check_combined_tensors: bool
    defer_unscale: bool
    overflow_group: dist.ProcessGroup | None

    @property
    def dynamic(self) -> bool:
        return self.loss_scale == "dynamic"

    @cached_property
    def skips_overflows(self) -> bool:
        """O0 and O3 are baselines: with a static scale they hide nothing."""
        return self.dynamic or self.opt_level in ("O1", "O2")

    @property
    def computes_in_half(self) -> bool:
        return self.patch_torch_functions or self.cast_model_type is self.half_dtype

    def differences(self, other: Options) -> str:
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return next(f"{name}={old}, not {new}" for name, old, new in pairs if old != new)


def resolve(
    given: Mapping[str, Any],
    profile: Profile,
    lenient: bool = False,
    dtypes: Collection[torch.dtype] = (),
) -> Options:
    """`given` holds the arguments of `initialize` that are not None, and `dtypes` the weights'."""
    level = given.get("opt_level")
    if not isinstance(level, str) or level not in _LEVELS:
        raise RuntimeError(
            f"Unexpected optimization level {level}. Use 'O0', 'O1', 'O2' or 'O3', which start "
            "with the letter O."
        )
    for name, why in list(_contradictions(level, given)):
        if not lenient:
            raise RuntimeError(why)
        warnings.warn(f"{why} hard_override is set, so amp has left it out.", stacklevel=3)
        given = {key: value for key, value in given.items() if key != name}
    _check_the_rest(given)
    half = half_dtype(given, profile, dtypes)
    values = {**dict(zip(_LEVEL_KEYS, _LEVELS[level])), **given}

    cast = half if values["cast_model_type"] is _HALF else _dtype(values, "cast_model_type")
    loss_scale = _loss_scale(values["loss_scale"])
    initial_scale, policy = _scaling(loss_scale, given, profile)
    combine_ddp = bool(_flag(values, "combine_ddp"))
    combines = combine_ddp or profile.combine["default"]
    return Options(
        opt_level=level,
        half_dtype=half,
        cast_model_type=cast,
        cast_model_outputs=_dtype(values, "cast_model_outputs") or (cast and torch.float32),
        patch_torch_functions=bool(_flag(values, "patch_torch_functions")),
        keep_batchnorm_fp32=_flag(values, "keep_batchnorm_fp32"),
        keep_fp32=_listed(values, "keep_fp32", _names_modules, "module classes or names"),
        keep_fp32_inputs=_listed(values, "keep_fp32_inputs", _is_name, "names of arguments"),
        master_weights=_flag(values, "master_weights"),
        loss_scale=loss_scale,
        initial_scale=initial_scale,
        scale_policy=policy,
        num_losses=_count(values, "num_losses"),
        combine_grad=bool(_flag({"combine_grad": combines, **given}, "combine_grad")),
        combine_ddp=combine_ddp,
        ddp_replica_count=_count(values, "ddp_replica_count"),
        check_combined_tensors=bool(_flag(values, "check_combined_tensors")),
        defer_unscale=bool(_flag(values, "defer_unscale")),
        overflow_group=_group(values, "overflow_group"),
    )


def _contradictions(level: str, given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if level == "O1":
        for name in ("cast_model_type", "keep_batchnorm_fp32", "master_weights"):
            harmless = name == "cast_model_type" and given.get(name) in (False, torch.float32)
            if name in given and not harmless:
                why = "does not apply at O1, where the weights stay fp32 and ops cast their inputs"
                yield name, f"{name}={given[name]} {why}. Leave it out, or use O2."
    else:
        for name in ("patch_torch_functions", "user_cast_preferred"):
            if _flag(given, name):
                yield name, f"{name}=True applies only at O1, not {level}. Leave it out."


def _check_the_rest(given: Mapping[str, Any]) -> None:
    _count(given, "verbosity", least=0)
    if _flag(given, "combine_ddp") and _flag(given, "combine_grad") is False:
        raise RuntimeError(
            "combine_ddp=True averages the combined gradients, so it cannot go with "
            "combine_grad=False. Leave one of them out."
        )


def half_dtype(
    given: Mapping[str, Any], profile: Profile, dtypes: Collection[torch.dtype]
) -> torch.dtype:
    """The one that was asked for; or else a bf16 model's own; or else the profile's."""
    named: Any = given.get("half_dtype")
    named = HALF_DTYPES.get(named, named) if isinstance(named, str) else named
    if named is not None and named not in HALF_DTYPES.values():
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16; got {named!r}")
    cast = given.get("cast_model_type")
    implied = cast if cast in HALF_DTYPES.values() else None
    if named and implied and named != implied:
        raise ValueError(f"half_dtype={named} contradicts cast_model_type={cast}. Give only one.")
    is_bfloat16 = torch.bfloat16 in dtypes and torch.float16 not in dtypes
    default = torch.bfloat16 if is_bfloat16 and profile.supports_bfloat16 else profile.half_dtype
    half: torch.dtype = named or implied or default
    if half is torch.bfloat16 and not profile.supports_bfloat16:
        raise RuntimeError(
            f"the hardware of profile {profile.name!r} has no bfloat16. "
            "Use half_dtype=torch.float16."
        )
    return half


def _loss_scale(value: Any) -> float | str:
    return value if value == "dynamic" else checked_scale("loss_scale", value, "'dynamic' or ")


def checked_scale(name: str, value: Any, alternative: str = "", key: str = "init") -> float:
    valid = LOSS_SCALE_RANGES[key]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not valid.accepts(number):
        raise ValueError(f"{name} must be {alternative}{valid.words}; got {value!r}")
    return number


def _scaling(
    loss_scale: float | str, given: Mapping[str, Any], profile: Profile
) -> tuple[float, ScalePolicy]:
    values = dict(profile.loss_scale)
    for name, key in _SCALE_KEYS.items():
        if name in given and (name, given[name]) != ("min_loss_scale", 0):  # 0 is apex's "no floor"
            values[key] = checked_scale(name, given[name], key=key)
    if values.get("min", 0) > values["max"]:
        raise ValueError(f"min_loss_scale {values['min']} is above max_loss_scale {values['max']}")
    if isinstance(loss_scale, float):
        return loss_scale, ScalePolicy(1, 1, math.inf, 0, 0, math.inf)
    policy = ScalePolicy(
        values["growth_factor"],
        values["backoff_factor"],
        values["window"],
        values.get("min", _FLOOR),
        values.get("min", _FLOOR_FOR_BAD_LOSS),
        values["max"],
    )
    return max(values.get("min", 0), min(values["init"], values["max"])), policy


def _listed(
    values: Mapping[str, Any], name: str, is_valid: Callable[[Any], bool], expected: str
) -> tuple[Any, ...]:
    """One item or a collection, in an order that does not depend on how it was given."""
    value = values.get(name, ())
    items = value if isinstance(value, (list, tuple, set, frozenset)) else [value]
    for item in items:
        if not is_valid(item):
            raise TypeError(f"{name} must be a list of {expected}; got {type(item).__name__}")
    return tuple(sorted(set(items), key=str))


def _is_name(item: Any) -> bool:
    return isinstance(item, str)


def _names_modules(item: Any) -> bool:
    return _is_name(item) or (isinstance(item, type) and issubclass(item, torch.nn.Module))


def _flag(values: Mapping[str, Any], name: str) -> bool | None:
    value = values.get(name)
    if value not in (None, True, False, "True", "False"):
        raise ValueError(f"{name} must be True or False; got {value!r}")
    return None if value is None else value in (True, "True")


def _dtype(values: Mapping[str, Any], name: str) -> torch.dtype | None:
    value = values.get(name)
    if value is None or value is False:
        return None
    if value not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise ValueError(f"{name} must be a floating dtype such as torch.float16; got {value!r}")
    return value


def _group(values: Mapping[str, Any], name: str) -> dist.ProcessGroup | None:
    value = values.get(name)
    if value is not None and not (dist.is_available() and isinstance(value, dist.ProcessGroup)):
        raise ValueError(
            f"{name} must be a process group that has this rank in it, such as "
            f"torch.distributed.group.WORLD; got {value!r}"
        )
    return value


def _count(values: Mapping[str, Any], name: str, least: int = 1) -> int:
    value = values.get(name, 1)
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return value

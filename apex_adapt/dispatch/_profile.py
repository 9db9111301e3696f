"""Device profiles: finding one, following `extends`, and whether it fits the hardware."""

from __future__ import annotations

import operator
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch

from . import _format, _yaml
from ._registry import REFERENCE, shipped_profiles
from ._yaml import ProfileError as ProfileError

MAX_EXTENDS = 16


@dataclass(frozen=True)
class Profile:
    """A profile with everything that it extends filled in. docs/profiles.md describes the keys."""

    name: str
    backend: str
    half_dtype: torch.dtype
    supports_bfloat16: bool
    overflow_check: str
    loss_scale: Mapping[str, float]
    combine: Mapping[str, Any]
    widen_half_matmul: bool | None
    matmul_multiple: int
    triton: bool
    strict: bool
    match: Mapping[str, Sequence[str]] | None = None
    collectives: str | None = None
    casts: Mapping[str, str] = field(default_factory=dict)  # op -> half, float or promote
    ops: Mapping[str, str] = field(default_factory=dict)

    def mismatch(self, facts: Mapping[str, object]) -> str | None:
        """Why this profile does not fit the hardware that `facts` describes, or None."""
        for fact, patterns in (self.match or {}).items():
            if fact not in facts:
                return f"its backend reports no {fact!r}. {_yaml.suggest(fact, facts)}"
            if not any(_matches(facts[fact], pattern) for pattern in patterns):
                return (
                    f"it wants {fact} {' or '.join(patterns)}, and this machine has {facts[fact]}"
                )
        return None


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    if not isinstance(name_or_path, (str, os.PathLike)):
        raise TypeError(f"a profile is a shipped name or a path, not {name_or_path!r}")
    path = _locate(os.fspath(name_or_path), Path())
    lineage = _lineage(path, [])
    values: dict[str, Any] = {}
    for layer in (_yaml.read_file(shipped_profiles()[REFERENCE], _format.reader()), *lineage):
        for key, value in layer.items():
            values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
    values["match"] = lineage[-1].get("match")  # what a profile fits is never inherited
    for key in ("version", "extends"):
        values.pop(key, None)

    profile = Profile(name=os.fspath(name_or_path), **values)
    if profile.half_dtype is torch.bfloat16 and not profile.supports_bfloat16:
        raise ProfileError(f"{path}: half_dtype is bfloat16, but supports_bfloat16 is false")
    if profile.loss_scale.get("min", 0) > profile.loss_scale["max"]:
        raise ProfileError(f"{path}: loss_scale: min is above max ({profile.loss_scale['max']})")
    return profile


def _locate(name: str, folder: Path) -> Path:
    shipped = shipped_profiles()
    path = shipped.get(name) or folder / os.path.expanduser(name)
    if not path.is_file():
        raise ProfileError(
            f"{name!r} is neither a shipped profile nor a file. {_yaml.suggest(name, shipped)}"
        )
    return path


def _lineage(path: Path, children: list[Path]) -> list[dict[str, Any]]:
    """The documents that make up a profile, the most basic first."""
    chain = [*children, path]
    if any(path.samefile(child) for child in children):
        raise ProfileError(f"`extends` runs in a cycle: {' -> '.join(map(str, chain))}")
    if len(children) > MAX_EXTENDS:
        raise ProfileError(f"{chain[0]}: `extends` may go at most {MAX_EXTENDS} profiles deep")
    document = _yaml.read_file(path, _format.reader())
    if "extends" not in document:
        return [document]
    name, line = document["extends"]
    try:
        parent = _locate(name, path.parent)
    except ProfileError as error:
        raise ProfileError(f"{path}:{line}: extends: {error}") from None
    return [*_lineage(parent, chain), document]


_COMPARISON = re.compile(r"(>=|<=|>|<)\s*(\d+(?:\.\d+)?)")
_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def _matches(fact: object, pattern: str) -> bool:
    comparison = _COMPARISON.fullmatch(pattern)
    if comparison and isinstance(fact, (int, float)):
        return _COMPARE[comparison[1]](fact, float(comparison[2]))
    return fnmatchcase(str(fact).lower(), pattern.lower())

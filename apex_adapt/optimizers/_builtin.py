"""The base of the optimizers that ship here, whose options have agreed names and ranges."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

from . import _ranges
from ._engine import FusedOptimizer, steps_on_engine
from ._help import with_arguments


class BuiltInOptimizer(FusedOptimizer):
    _unsupported: ClassVar[tuple[str, ...]] = ("amsgrad", "maximize")
    """Keys of torch's groups that the rule would have to ignore."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):
            cls.__doc__ = with_arguments(cls)

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        name = type(self).__name__
        if hasattr(self, "_group_step") and steps_on_engine(type(self)):
            raise TypeError(
                f"{name} defines _group_step, which apex-adapt's step never calls: it updates all "
                "groups at once. Write the update as an optimizers.Rule, or give the class a step "
                "of its own that calls _group_step (see docs/ascend-code.md)."
            )
        _ranges.check(name, {key: group[key] for key in self.defaults})
        for key in self._unsupported:
            if group.get(key):
                raise RuntimeError(
                    f"{name} does not support {key}={group[key]}. Use a torch.optim class."
                )
        for key in filter(group.__contains__, self._attributes):
            if key != "capturable" and group[key] != getattr(self, key):  # torch's groups have that
                warnings.warn(
                    f"a group has {key}={group[key]}, but {name} has one {key} for all groups. "
                    "Pass it to the constructor.",
                    stacklevel=3,
                )

"""The base of the optimizers that ship here, whose options have agreed names and ranges."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

from ..gradients._gradients import Update
from . import _ranges
from ._checkpoint import STORAGE
from ._engine import FusedOptimizer, steps_on_engine
from ._help import with_arguments


class BuiltInOptimizer(FusedOptimizer):
    _unsupported: ClassVar[tuple[str, ...]] = ("amsgrad", "maximize")
    """Keys of torch's groups that the rule would have to ignore."""

    _per_group: ClassVar[tuple[str, ...]] = ()
    """Those of `_attributes` that a group may set for itself. `_option` reads them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):
            cls.__doc__ = with_arguments(cls)

    def _option(self, group: dict[str, Any], name: str) -> Any:
        return group.get(name, getattr(self, name))

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        name = type(self).__name__
        if steps_on_engine(type(self)):
            self._refuse_group_step()
        _ranges.check(name, {key: group[key] for key in self.defaults})
        for key in self._unsupported:
            if group.get(key):
                raise RuntimeError(
                    f"{name} does not support {key}={group[key]}. Use a torch.optim class."
                )
        if (group.get("max_grad_norm") or 0) > 0 and "max_grad_norm" not in self.defaults:
            raise ValueError(
                f"a group has max_grad_norm={group['max_grad_norm']}, but {name} does not clip. "
                "Call clip_optimizer_grad_norm_fused before each step."
            )
        if not isinstance(group.get(STORAGE, {}), Mapping):  # a saved group describes its format
            raise ValueError(f"{name} has one storage for all groups. Pass it to the constructor.")
        for key in filter(group.__contains__, (*self._attributes, "master_weights")):
            # torch's groups have `capturable`, which changes no result.
            if key not in (*self._per_group, "capturable") and group[key] != getattr(self, key):
                raise ValueError(
                    f"a group has {key}={group[key]}, but {name} has one {key} for all groups. "
                    "Pass it to the constructor."
                )

    def _refuse_unsupported(self, update: Update) -> None:
        self._refuse_group_step()  # a subclass's own `step` has called ours
        super()._refuse_unsupported(update)

    def _refuse_group_step(self) -> None:
        if hasattr(self, "_group_step"):
            raise TypeError(
                f"{type(self).__name__} defines _group_step, which apex-adapt's step never calls: "
                "it updates all groups at once. Write the update as an optimizers.Rule, or give "
                "the class a step of its own that calls _group_step (see docs/ascend-code.md)."
            )

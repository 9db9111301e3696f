"""Step counts. They live on the device, so that a kernel can skip a step without the host.

The rules use one count per parameter, as torch does. NVIDIA's optimizers instead keep
`group["step"]`, which clients read and assign, so some classes keep that count as well.
"""

from __future__ import annotations

from operator import methodcaller
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from ..dispatch._walk import same_objects, versions

STEP_AS_SAVED = "step_as_saved"
"""In a state dict, a copy of the group's count.

While the two agree nobody has edited `step`, so the parameters keep their own counts. That also
holds after a spell in a torch optimizer, which advances neither.
"""


def new_counter(count: int | float | Tensor, device: torch.device) -> Tensor:
    """`count` as a 0-d int32 tensor on `device`; itself, if it is one already."""
    if isinstance(count, Tensor) and (count.dtype, count.dim()) == (torch.int32, 0):
        return count.to(device)
    return torch.full((), int(count), dtype=torch.int32, device=device)


class GroupSteps:
    """Keeps `group["step"]`, and spreads a value that a client puts there over the group."""

    def __init__(self) -> None:
        self.counters: list[Tensor] = []
        self._versions: list[int] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.counters = state["counters"]
        self.mark_counted()

    def mark_counted(self) -> None:
        """Any write to a counter after this call is a client's."""
        self._versions = versions(self.counters)

    def assigned(self, groups: Sequence[dict[str, Any]]) -> dict[int, int]:
        """The counts that clients have set, by the index of the group."""
        ours = {
            id(counter)
            for counter, version in zip(self.counters, self._versions)
            if counter._version == version
        }
        return {
            index: int(group["step"])
            for index, group in enumerate(groups)
            if "step" in group and id(group["step"]) not in ours
        }

    def are_current(self, groups: Sequence[dict[str, Any]]) -> bool:
        steps = list(map(methodcaller("get", "step"), groups))
        return same_objects(steps, self.counters) and versions(self.counters) == self._versions

    def install(
        self,
        groups: Sequence[dict[str, Any]],
        state: Mapping[Tensor, dict[str, Any]],
        device: torch.device,
    ) -> None:
        """Gives each group a counter, which starts at its value or its parameters' highest."""
        for group in groups:
            if "step" not in group:
                counts = (int(state.get(param, {}).get("step", 0)) for param in group["params"])
                group["step"] = max(counts, default=0)
            group["step"] = new_counter(group["step"], device).clone()
            # A flattened distributed checkpoint restores only the keys that the live group has.
            group[STEP_AS_SAVED] = None
        self.counters = [group["step"] for group in groups]
        self.mark_counted()

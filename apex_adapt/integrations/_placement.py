"""Lets Lightning train on the profile's device where it has no accelerator for it, as on Ascend."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch
from lightning import fabric, pytorch

from ..dispatch._runtime import collectives, device

_KNOWN_TO_LIGHTNING = ("cpu", "cuda")


def placement(devices: int | Sequence[int] | str = "auto", num_nodes: int = 1) -> dict[str, Any]:
    """The arguments that put a Lightning `Trainer` on the profile's device, with DDP for several.

    Args:
        devices: how many to use on each machine, a list of their indices, or "auto" for all.
        num_nodes: the number of machines.
    """
    return _placement(devices, num_nodes, pytorch.strategies.SingleDeviceStrategy, _TrainerDDP)


def fabric_placement(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Fabric's arguments, with the profile's device unless they choose the placement."""
    chosen = {name: x for name, x in arguments.items() if not (isinstance(x, str) and x == "auto")}
    if "accelerator" in chosen or device().type in _KNOWN_TO_LIGHTNING:
        return dict(arguments)
    if chosen.get("strategy") == "ddp":
        chosen["strategy"] = _FabricDDP(process_group_backend=collectives())
    sizes = chosen.pop("devices", "auto"), chosen.get("num_nodes", 1)
    return {**_placement(*sizes, fabric.strategies.SingleDeviceStrategy, _FabricDDP), **chosen}


def _placement(devices: Any, num_nodes: int, single: type, ddp: type) -> dict[str, Any]:
    kind = device().type
    if kind in _KNOWN_TO_LIGHTNING:
        return {"accelerator": kind, "devices": devices, "num_nodes": num_nodes}
    indices = _ProfileAccelerator.parse_devices(devices)
    if len(indices) * num_nodes > 1:
        strategy = ddp(process_group_backend=collectives())
    else:  # Lightning's own choice would be the CPU.
        strategy = single(device=torch.device(kind, indices[0]))
    chosen = {"accelerator": _ProfileAccelerator(), "strategy": strategy}
    return {**chosen, "devices": indices, "num_nodes": num_nodes}


class _ProfileAccelerator(pytorch.accelerators.Accelerator):
    """The Trainer's kind of accelerator is also Fabric's."""

    def setup_device(self, device: torch.device) -> None:
        torch.get_device_module(device).set_device(device)

    def teardown(self) -> None:
        torch.get_device_module(device()).empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return dict(torch.get_device_module(device).memory_stats(device))

    @staticmethod
    def name() -> str:
        return device().type

    @staticmethod
    def is_available() -> bool:
        return _ProfileAccelerator.auto_device_count() > 0

    @staticmethod
    def auto_device_count() -> int:
        return int(torch.get_device_module(device()).device_count())

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        present = list(range(_ProfileAccelerator.auto_device_count()))
        if devices in ("auto", -1):
            return present
        indices = list(range(devices) if isinstance(devices, int) else devices)
        if not indices or not set(indices) <= set(present):
            raise ValueError(
                f"devices must be 'auto', a count or a list of indices, of this machine's "
                f"{len(present)} {device().type} devices; got {devices!r}"
            )
        return indices

    @staticmethod
    def get_parallel_devices(devices: Sequence[int]) -> list[torch.device]:
        return [torch.device(device().type, index) for index in devices]


class _TrainerDDP(pytorch.strategies.DDPStrategy):
    def determine_ddp_device_ids(self) -> None:
        """Given any, Lightning would make a CUDA stream. It moves the batches by itself."""


class _FabricDDP(fabric.strategies.DDPStrategy):
    def _determine_ddp_device_ids(self) -> None:
        """As in `_TrainerDDP`."""

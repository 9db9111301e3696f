"""`offload=True`: the optimizer updates a twin of each weight on the host.

Gradients go there as they arrive, and the new weights come back after the step. Every copy blocks,
on the stream that computes, so none can race with a kernel.
"""

from __future__ import annotations

import re
import weakref
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..combine._flat import can_combine, packed_strides
from ..combine._overlap import GradHooks
from ..dispatch._walk import attributes, same_objects
from ..gradients._reducer import Reducer
from ..gradients._store import GradStore
from ..reduce._torch_ddp import wrappers_of
from ..weights._weight import make_weight

if TYPE_CHECKING:
    from ._engine import FusedOptimizer


_CHECKED_AT_ONCE = 2**22


class _Seen(NamedTuple):
    """A weight and its twin, when they were last equal."""

    version: int
    twin_version: int
    checksum: Tensor


class Offload(Reducer):
    is_apart = needs_weights = True

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._weights: list[Tensor] = []
        self._updated: list[Tensor] = []  # by the present step
        self._kinds: list[Any] = []
        self._twins: dict[int, Tensor] = {}  # This and the next are by the weight's id.
        self._seen: dict[int, _Seen] = {}
        self._is_checked = False

    def pieces(self) -> list[list[Tensor]]:
        groups = self._groups()
        weights = [weight for group in groups for weight in group["params"]]
        if any(map(nn.parameter.is_lazy, weights)):
            raise ValueError(
                "offload=True needs the lazy modules' shapes. Run a forward pass first."
            )
        kinds = [attributes(weights, name) for name in ("dtype", "shape", "requires_grad")]
        if kinds != self._kinds or not same_objects(weights, self._weights):
            self._twins = {id(weight): self._fitting_twin(weight) for weight in weights}
            self._weights, self._kinds, self._is_checked = weights, kinds, False
            self._hooks = GradHooks(weights, self._arrive)
        return [[self._twins[id(weight)] for weight in group["params"]] for group in groups]

    def has(self, weight: Tensor) -> bool:
        return id(weight) in self._twins

    def twin_of(self, weight: Tensor) -> Tensor:
        """The twin of one of the optimizer's weights. Only `download` gives it a value."""
        twin = self._twins.get(id(weight))
        if twin is None or (twin.dtype, twin.shape) != (weight.dtype, weight.shape):
            self.pieces()
        return self._twins[id(weight)]

    def follow(self, store: GradStore) -> None:
        self._ledger = store.ledger
        store.ledger.twins = [self._twins[id(weight)] for weight in store.weights]
        for weight, twin in zip(store.weights, store.ledger.twins):
            gradient = make_weight(twin)
            gradient.widen(make_weight(weight).dtype)
            gradient.outlives_amp = True

    def stand_down(self) -> None:
        self._hooks.remove()

    def prepare(self, store: GradStore) -> bool:
        if not self._is_checked:
            if wrappers_of(self._weights):
                raise ValueError(
                    "offload=True takes the gradients before DistributedDataParallel has averaged "
                    "them. For many devices use a sharded optimizer, or FSDP2's CPUOffloadPolicy."
                )
            self.require_memory(at_best=False)
            self._is_checked = True
        return False

    def end(self, complete: bool) -> None:
        for row in range(len(self._weights)):
            self._arrive(row)

    def before_step(self) -> None:
        self.end(complete=True)
        grads = self._own().read()[0]
        self._updated = [self._weights[row] for row in grads.present()]
        self.download(self._updated)

    @torch.no_grad()
    def after_step(self) -> None:
        for weight in self._updated:
            twin = self._twins[id(weight)]
            if self._seen[id(weight)].twin_version != twin._version:  # The step was not skipped.
                weight.detach().copy_(twin.detach())
                self._note_equal(weight)

    def require_memory(self, at_best: bool) -> None:
        """`at_best` counts each weight as 16-bit, since amp may yet cast it."""
        optimizer, needed = self._optimizer(), 0.0
        assert optimizer is not None
        storage = optimizer.storage
        for group in self._groups():
            moments = len(optimizer.slots_for(group)) * (storage.moment_bits / 8 if storage else 4)
            for weight in group["params"]:
                size = min(weight.itemsize, 2) if at_best else weight.itemsize
                master = (storage.master_bits - 16) / 8 if storage else 4 * optimizer.master_weights
                if weight.requires_grad and id(weight) not in self._seen:
                    needed += weight.numel() * (2 * size + master * (weight.itemsize < 4) + moments)
                    held = optimizer.state.get(weight, {}).values()
                    needed -= sum(x.nbytes for x in held if isinstance(x, Tensor))
        if needed > (free := free_host_memory()):
            raise MemoryError(
                f"offload=True needs {needed / 2**30:.1f} GiB of the host's memory, but "
                f"{free / 2**30:.1f} GiB is free. storage='8bit' needs the least."
            )

    def _own(self) -> GradStore:
        optimizer: Any = self._optimizer()
        return optimizer._gradients.own

    def _groups(self) -> list[dict[str, Any]]:
        optimizer = self._optimizer()
        return [] if optimizer is None else optimizer.param_groups

    @torch.inference_mode(False)
    def _fitting_twin(self, weight: Tensor) -> Tensor:
        """A new one is left unwritten, and so takes no memory until it is needed."""
        twin = self._twins.get(id(weight))
        if twin is not None and (twin.dtype, twin.shape) == (weight.dtype, weight.shape):
            return twin
        if not (can_combine(weight) and weight.stride() == packed_strides(weight)):
            raise ValueError(
                "offload=True needs parameters that are plain, dense memory. Under FSDP2, use its "
                "CPUOffloadPolicy."
            )
        self._seen.pop(id(weight), None)
        values = torch.empty_like(weight, device="cpu")
        return nn.Parameter(values, requires_grad=values.is_floating_point())

    @torch.no_grad()
    def _arrive(self, row: int) -> None:
        weight = self._weights[row]
        if weight._grad is None or make_weight(weight).ledger is not self._ledger:
            return  # In the second case, another optimizer has had the weight since.
        self.prepare(self._own())
        twin, grad, weight._grad = self._twins[id(weight)], weight._grad.cpu(), None
        twin._grad = grad if twin._grad is None else twin._grad.add_(grad)
        self._own().narrow.add(twin)

    @torch.no_grad()
    def download(self, weights: list[Tensor]) -> None:
        """Brings any write to a weight to its twin. That through `.data` shows in a checksum."""
        known = [
            x for x in weights if id(x) in self._seen and self._seen[id(x)].version == x._version
        ]
        same = [(_checksum(x) == self._seen[id(x)].checksum).all() for x in known]
        flags = torch.stack([x.to(same[0].device) for x in same]).tolist() if same else []
        unchanged = {id(weight) for weight, is_same in zip(known, flags) if is_same}
        for weight in weights:
            if id(weight) not in unchanged:
                self._twins[id(weight)].detach().copy_(weight.detach())
                self._note_equal(weight)

    def _note_equal(self, weight: Tensor) -> None:
        twin = self._twins[id(weight)]
        self._seen[id(weight)] = _Seen(weight._version, twin._version, _checksum(weight))


def _checksum(weight: Tensor) -> Tensor:
    """Sums of the weight's 16-bit words, each times a random number that goes by its place."""
    words = weight.detach().as_strided((weight.numel(),), (1,)).view(torch.int16)
    factors, pieces = _factors(weight.device), words.split(_CHECKED_AT_ONCE)
    return torch.stack([(x * factors[: len(x)]).sum(dtype=torch.int32) for x in pieces])


@lru_cache(maxsize=None)
def _factors(device: torch.device) -> Tensor:
    draws = torch.Generator().manual_seed(0)
    size = (_CHECKED_AT_ONCE,)
    return torch.randint(1, 2**15, size, generator=draws, dtype=torch.int32, device="cpu").to(
        device
    )


def free_host_memory() -> float:
    """In bytes: what Linux could give without swapping, or less under a container's limit."""
    meminfo: Any = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    free = 1024.0 * int(meminfo[1])
    with suppress(OSError, ValueError):  # There is no such limit.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free

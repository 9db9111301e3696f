"""`step_in_backward`: updates each bucket of parameters as soon as it has its gradients."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from ..combine._overlap import BackwardEnd, GradHooks
from ..combine._ranks import call_flat, into_buckets, talking
from ..dispatch import _split_model
from ..dispatch._column import ABSENT
from ..dispatch._router import GradStats, Scale
from ..dispatch._runtime import home_device, runtime
from ..dispatch._shards import any_distributed
from ..dispatch._walk import attributes
from ..gradients._arrivals import listener_of
from ..gradients._gradients import Gradients, Update, clip_factor
from ..gradients._overflow import no_overflow, share_flag
from ..gradients._reader import GradReader
from ..gradients._reducer import Opening, Reducer
from ..gradients._store import GradStore
from ..reduce._combine_ddp import CombinedDDP
from ..reduce._torch_ddp import wrappers_of

if TYPE_CHECKING:
    from ._engine import FusedOptimizer

_GONE = (
    "step_in_backward has applied the gradients and freed them, so until optimizer.step() they "
    "cannot be read, clipped, unscaled or cleared. To clip, pass max_grad_norm= to "
    "step_in_backward. It does not work with a GradScaler."
)
_ACCUMULATES = (
    "step_in_backward cannot accumulate gradients, since an update needs their whole sum. Call "
    "optimizer.step() after each backward, or use offload=True in its place."
)


class StepInBackward:
    """What `step_in_backward` returns. It also works as a context manager."""

    def __init__(
        self, optimizer: FusedOptimizer, max_grad_norm: float | None, bucket_cap_mb: float
    ) -> None:
        if not (max_grad_norm is None or max_grad_norm > 0):
            raise ValueError(f"max_grad_norm must be above 0, or None; got {max_grad_norm}")
        if not bucket_cap_mb >= 0:
            raise ValueError(f"bucket_cap_mb must be at least 0; got {bucket_cap_mb}")
        self.max_grad_norm, self.bucket_bytes = max_grad_norm, bucket_cap_mb * 2**20
        self.optimizer = weakref.ref(optimizer)

    def remove(self) -> None:
        """From now on `step()` makes the update again."""
        optimizer = self.optimizer()
        if optimizer is not None and optimizer._in_backward is self:
            stepper: Any = optimizer._gradients.reducer
            optimizer._in_backward = None
            optimizer._gradients.replace_reducer(stepper.replaced)

    def __enter__(self) -> StepInBackward:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def check(optimizer: FusedOptimizer, gradients: Gradients, reducer: Reducer) -> None:
    """Refuses, by name, whatever needs all the gradients at once."""
    policy, weights = gradients.policy, gradients.store.weights
    limit = optimizer._max_grad_norm()
    cases = [
        (reducer.is_apart, "a sharded or offloaded optimizer", "Use one of them."),
        (
            limit is not None and 0 < limit < math.inf,
            f"the optimizer's own max_grad_norm={limit}",
            "Pass None there, and the limit to step_in_backward.",
        ),
        (
            policy.needs_scale and any(scaler.dynamic for scaler in policy.scalers),
            "fp16's dynamic loss scale, whose overflows must skip whole steps",
            "Use half_dtype=torch.bfloat16.",
        ),
        (
            policy.checks and runtime().saturates,
            "a chip that saturates, where no gradient shows an overflow",
            "Use offload=True.",
        ),
        (
            policy.combine is not None and not isinstance(reducer, CombinedDDP),
            "flat buffers, which keep every gradient",
            "Pass combine_grad=False, and use no NpuFused class.",
        ),
        (
            bool(policy.flag_groups or _split_model.flag_groups()) or any_distributed(weights),
            "a model that is split over ranks",
            "Use the ordinary step.",
        ),
        (
            gradients.shares_weights,
            "a parameter that another optimizer has too",
            "Give it to one of them.",
        ),
        (
            bool(wrappers_of(weights)),
            "DistributedDataParallel, which averages only after the update",
            "Use amp.initialize(..., combine_ddp=True) in its place.",
        ),
    ]
    for applies, case, fix in cases:
        if applies:
            refuse(case, fix)


def refuse(case: str, fix: str) -> NoReturn:
    raise ValueError(f"step_in_backward does not work with {case}. {fix}")


class _Bucket:
    """Some rows, with what it takes to read and measure their gradients."""

    def __init__(self, rows: tuple[int, ...], weights: list[Tensor]) -> None:
        members = set(rows)
        self.reader = GradReader([x if row in members else ABSENT for row, x in enumerate(weights)])
        self.stats, self.scale = GradStats(), Scale()


class Stepper(Reducer):
    """Takes the gradients off the model as they arrive, in the place of the reducer `replaced`.

    Alone it fills each bucket in the order of arrival. Ranks must agree, so with `combine_ddp` the
    buckets are fixed, and follow the model from its end.
    """

    needs_weights = True

    def __init__(self, handle: StepInBackward, replaced: Reducer) -> None:
        self._handle, self.replaced = handle, replaced
        self._groups = replaced.replicas() if isinstance(replaced, CombinedDDP) else []
        self._turn = replaced.turn if isinstance(replaced, CombinedDDP) else None
        self._end = BackwardEnd(self._finish, self._turn)
        self._opening: Opening | None = None  # of the open block
        self._is_checked = self._is_running = self.has_stepped = False
        self._norm: Tensor | None = None

    def replicas(self) -> list[Any]:
        return self._groups

    def follow(self, store: GradStore) -> None:
        self._store, self._is_checked = store, False
        self._buckets: dict[tuple[int, ...], _Bucket] = {}
        self._watch()

    def stand_down(self) -> None:
        self._hooks.remove()
        self._reset()

    def prepare(self, store: GradStore) -> bool:
        if not self._is_checked:
            check(self._optimizer, self._optimizer._gradients, self.replaced)
            self._is_checked = True
        return False

    def begin(self, opening: Opening) -> None:
        """A block that does not name the optimizer leaves it ordinary gradients."""
        self._opening = opening
        if opening.is_named:
            self._start()
            if self._turn:
                self._turn.claim()
            if self._found_inf is not None:
                self._found_inf += (~opening.loss.detach().isfinite().all()).to(self._found_inf)
                share_flag(self._found_inf, self._groups)

    def end(self, complete: bool) -> None:
        if self._turn:
            self._turn.release()
        try:
            if self._is_running and complete:
                self._finish()
        finally:
            self._opening = None

    def refuse_block(self, sends: bool) -> None:
        if not sends or self.has_stepped or self._is_running or self._store.any():
            raise RuntimeError(_ACCUMULATES)

    def norm_for(self, max_norm: float, order: float) -> Tensor:
        """The answer to a clip that follows the backward pass."""
        if (
            self._norm is None
            or order != 2
            or max_norm not in (self._handle.max_grad_norm, math.inf)
        ):
            raise RuntimeError(_GONE)
        return self._norm.clone()

    def before_step(self) -> None:
        optimizer, limit = self._optimizer, self._handle.max_grad_norm
        if self.has_stepped and _as_numbers(optimizer._options()) != self._used_options:
            self._reset()
            raise RuntimeError(
                "the optimizer's options, such as lr, were changed after step_in_backward had made "
                "the update with the old ones. Set them before backward."
            )
        if not self.has_stepped and self._store.any():  # Another optimizer's block has left these.
            if self._groups:
                raise RuntimeError(_ACCUMULATES)
            if limit is not None:
                optimizer._gradients.clip(limit, 2)

    def after_step(self) -> None:
        if self.has_stepped:
            done = set(self._done)
            self._buckets = {rows: x for rows, x in self._buckets.items() if rows in done}
            self._optimizer._keep_plans(self._buckets)
        self._reset()
        if self._trainable != attributes(self._store.weights, "requires_grad"):
            self._watch()

    def discard(self) -> None:
        was_whole = self.has_stepped and not self._is_running
        if self._opening is None:
            self._reset()
            self._store.zero(set_to_none=True)  # Backward must find no gradient to add to.
        if was_whole:
            raise RuntimeError(_GONE)

    @property
    def _optimizer(self) -> FusedOptimizer:
        optimizer = self._handle.optimizer()
        assert optimizer is not None
        return optimizer

    def _watch(self) -> None:
        weights, cap = self._store.weights, self._handle.bucket_bytes
        self._hooks = GradHooks(weights, self._arrive)
        self._trainable = attributes(weights, "requires_grad")
        rows = [row for row, weight in enumerate(weights) if weight.requires_grad]
        if self._groups:
            rows.sort(key=lambda row: -listener_of(weights[row]).position)
        self._fixed = into_buckets(weights, rows, lambda n, row: n * weights[row].itemsize >= cap)

    def _reset(self) -> None:
        self._is_running = self.has_stepped = False
        self._store.ledger.refusal = None

    def _start(self) -> None:
        policy = self._optimizer._gradients.policy
        if self._optimizer._optimizer_step_pre_hooks:
            refuse("a step pre-hook, which would run after the update", "Call it before backward.")
        self._options, self._norm = self._optimizer._options(), None
        self._used_options = _as_numbers(self._options)
        self._found_inf = no_overflow(policy.device) if policy.checks and policy.device else None
        self._waiting: dict[int, None] = {}  # the rows that have arrived, in order
        self._waiting_bytes = 0
        self._done: list[tuple[int, ...]] = []
        self._stepped_rows: set[int] = set()
        self._is_running = True

    def _arrive(self, row: int) -> None:
        weights = self._store.weights
        if self._opening is None:
            self._end.expect()
            if not self._is_running:
                self._start_without_block(row)
        elif not self._is_running:
            if self._opening.is_named:
                raise RuntimeError(_ACCUMULATES)
            return
        if row in self._stepped_rows:
            raise RuntimeError(
                f"parameter {row} got a second gradient after step_in_backward had updated it, as "
                "a weight in two reentrant checkpoints does, or in two backward passes. Pass "
                "use_reentrant=False, and call backward once for each step."
            )
        self._waiting[row] = None
        self._waiting_bytes += weights[row].nbytes
        if not self._turn:
            if self._waiting_bytes >= self._handle.bucket_bytes:
                self._step(list(self._waiting))
            return
        for rows in self._fixed[len(self._done) :]:
            if not self._turn.is_mine or not all(map(self._waiting.__contains__, rows)):
                break
            self._step(rows)

    def _start_without_block(self, row: int) -> None:
        gradients, weights = self._optimizer._gradients, self._store.weights
        self.prepare(self._store)
        if self.has_stepped or sum(x._grad is not None for x in weights if x is not weights[row]):
            raise RuntimeError(_ACCUMULATES)
        if gradients.policy.needs_scale:
            refuse("an fp16 backward outside amp.scale_loss", "Call it inside the block.")
        self._start()

    def _finish(self) -> None:
        if not self._is_running:
            return
        weights, gradients = self._store.weights, self._optimizer._gradients
        left = [row for row, weight in enumerate(weights) if weight._grad is not None]
        for rows in self._fixed[len(self._done) :] if self._groups else [left] if left else []:
            self._step(rows)
        if self._turn:
            self._turn.end_round()
        if self._found_inf is not None and self._opening is not None:
            self._opening.scaler.found_inf.add_(self._found_inf).clamp_(max=1)
        elif self._found_inf is not None:
            gradients.overflow.set_skip(self._found_inf)
        self._is_running, self.has_stepped = False, True
        self._store.ledger.refusal = _GONE

    @torch.no_grad()
    def _step(self, listed: list[int]) -> None:
        rows, limit = tuple(sorted(listed)), self._handle.max_grad_norm
        bucket = self._buckets.get(rows) or _Bucket(rows, self._store.weights)
        self._buckets[rows], scaler = bucket, self._opening and self._opening.scaler
        factor = None if scaler is None or scaler.is_one else scaler.inv_scale
        with _torch.DisableAutocast():
            if self._groups:
                self._average(rows, bucket)
            grads = bucket.reader.read(is_fresh=True)
            measures = limit is not None or self._found_inf is not None
            parts = bucket.stats(grads, 2.0, factor, self._found_inf) if measures else None
            if parts is not None:
                if self._norm is not None:  # It is the norm of all the gradients so far.
                    parts = torch.cat([self._norm.to(parts.device).view(1), parts])
                self._norm, clipped = clip_factor(parts, 2.0, limit or math.inf, factor)
                factor = factor if limit is None else clipped
            self._optimizer._update(Update(grads, factor, self._found_inf), self._options, rows)
        bucket.reader.drop()
        self._done.append(rows)
        self._stepped_rows.update(rows)
        self._waiting = {row: None for row in self._waiting if row not in self._stepped_rows}
        self._waiting_bytes = 0

    def _average(self, rows: tuple[int, ...], bucket: _Bucket) -> None:
        """A rank that lacks a gradient sends zeros, and learns whether any other rank has one."""
        assert self._turn is not None
        weights, group = [self._store.weights[row] for row in rows], self._turn.group()
        present = [weight._grad is not None for weight in weights]
        for weight in weights:
            if weight._grad is None:
                weight._grad = torch.zeros_like(weight)
        grads = bucket.reader.read_for_writing(is_fresh=True)
        device = runtime().scalar_device("scale", home_device(weights))
        bucket.scale(torch.full((), 1 / dist.get_world_size(group), device=device), x=grads)
        used = weights[0].new_ones(len(rows)) if all(present) else weights[0].new_tensor(present)
        with talking("gradients"):
            tensors = [*(grads.tensors[row] for row in rows), used]
            call_flat(tensors, lambda flat: dist.all_reduce(flat, group=group))
        for weight, count in zip(weights, [] if all(present) else used.tolist()):
            if not count:
                weight._grad = None


def _as_numbers(options: list[Any]) -> list[list[Any]]:
    """The groups' options, in a form that compares. A tensor is known by its version."""
    return [
        [(id(x), x._version) if isinstance(x, Tensor) else x for x in _values(group)]
        for group in options
    ]


def _values(options: Any) -> list[Any]:
    if isinstance(options, dict):
        return [value for name, value in options.items() if name not in ("params", "step")]
    return list(options)

"""An exponential moving average of a model's weights."""

from __future__ import annotations

import math
from contextlib import ExitStack, contextmanager
from functools import reduce
from itertools import compress
from operator import not_
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import _torch
from ..dispatch._column import ABSENT, Column, SharedVersion
from ..dispatch._router import Launch, RuleRouter
from ..dispatch._runtime import runtime
from ..dispatch._shards import is_distributed
from ..dispatch._walk import attributes
from ..dispatch.formats import GROUP, Place
from ..dispatch.rules import RULES, AverageOptions
from ..weights._master import separates_of
from ..weights._masters import Masters
from ._state import write_weight
from ._trainers import Trainers

_VERSION = 1
_RULE = RULES["average"]


class _Averages(NamedTuple):
    by_name: dict[str, Tensor]
    is_tracked: list[bool]  # for each parameter of the model
    column: Column


class WeightEMA:
    """Keeps an fp32 average of each trainable weight. Call `update()` after each optimizer step.

    It reads the fp32 masters wherever amp or a fused optimizer keeps any, and ignores a step that
    was skipped. Buffers and frozen weights are not averaged.

    Args:
        model: the model that is being trained.
        decay: the share of the average that each update keeps.
        warmup: let the average follow closely at first. Update t, from 1, then has a decay of at
            most 1 - (1 + t) ** (-2 / 3).
        device: where to keep the averages, such as "cpu" to spare an accelerator's memory. Each
            update then copies the weights there, and waits for that. By default, beside them.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.999,
        *,
        warmup: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
        _check_decay(decay)
        self.model, self.decay, self.warmup = model, decay, warmup
        # A tensor's own device has the index that "cuda" lacks.
        self._device = None if device is None else torch.empty(0, device=device).device
        self._names = [name for name, _ in model.named_parameters()]
        places = [name.rpartition(".") for name in self._names]
        # Looking each weight up again follows a module that is given another, as by FSDP2.
        self._holders = [model.get_submodule(path)._parameters for path, _, _ in places]
        own_keys = {key: key for module in model.modules() for key in module._parameters}
        self._keys = [own_keys[key] for _, _, key in places]  # the same string is found soonest
        self._sharded = [module for module in model.modules() if hasattr(type(module), "unshard")]
        self._router = RuleRouter(_RULE)
        self._split_rows: list[int] = []
        self._averages = _Averages({}, [False] * len(self._names), Column.of([]))
        self._count = torch.zeros((), dtype=torch.int32, device="cpu")
        self._restarted_at: int | None = None  # the count then
        self._is_applied = False
        self._trainers = Trainers(self._weights())
        self._seen_flags = self._trainers.skip_flags()
        _live.add(self)

    @_torch.disable_dynamo
    def update(self) -> None:
        """Moves the average towards the weights, unless the latest step was skipped."""
        self._refuse_while_applied("update()")
        weights = self._weights()
        if not weights:
            return
        if not self._trainers.holds(weights):
            self._trainers = Trainers(weights)
        skip = self._new_skip(self._trainers.skip_flags())
        averages = self._averages.column
        rate = self._advance(skip, runtime().scalar_device(_RULE.op, averages.tensors[0].device))
        sources = self._trainers.columns()
        if self._device is None and not self._trainers.is_offloaded:
            self._move(averages, sources, rate, skip)
        elif not skip:
            self._move_across(averages, sources, rate)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Gives the model the averaged weights, for evaluation or export.

        Afterwards its weights, masters and buffers are exactly as they were.
        """
        self._refuse_while_applied("applied()")
        self._require_same_modules()
        weights = self._weights()
        masters = Masters(separates_of(weights))
        masters.adopt_weights()
        averages = dict(zip(weights, self._averages.column.tensors))
        averages.update(zip(masters.tensors, [averages[weight] for weight in masters.weights]))
        trainers = Trainers(weights)
        remainders = trainers.remainders()
        kept = [*averages, *remainders.values(), *self.model.buffers()]
        with ExitStack() as undo:
            copies = [tensor.detach().clone() for tensor in kept]
            undo.callback(setattr, self, "_is_applied", False)
            undo.callback(self._write, dict(zip(kept, copies)), masters)
            self._is_applied = True
            for optimizer in trainers.optimizers():
                undo.enter_context(optimizer.register_step_pre_hook(_refuse_step))
            self._write(averages, masters)
            for weight, remainder in remainders.items():
                write_weight(weight, remainder, averages[weight])
            yield self.model

    def state_dict(self) -> dict[str, Any]:
        """The averages by the weights' names, under "averages", with the count and the options."""
        self._require_same_modules()
        self._weights()
        options = dict(decay=float(self.decay), warmup=self.warmup, updates=int(self._count))
        if self._restarted_at is not None:
            options["restarted_at"] = self._restarted_at
        return {"version": _VERSION, **options, "averages": dict(self._averages.by_name)}

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._refuse_while_applied("load_state_dict()")
        self._weights()
        params = dict(zip(self._names, self._parameters()))
        _check_saved(state_dict, params, self._averages.by_name)
        self._track(list(map(state_dict["averages"].__contains__, self._names)))
        for name, average in self._averages.by_name.items():
            average.copy_(state_dict["averages"][name].detach())
        self.decay, self.warmup = state_dict["decay"], bool(state_dict["warmup"])
        self._count.fill_(state_dict["updates"])
        self._restarted_at = state_dict.get("restarted_at")

    def __getstate__(self) -> NoReturn:
        raise TypeError("WeightEMA cannot be copied or pickled. Use state_dict().")

    def _parameters(self) -> list[Any]:
        for module in self._sharded:  # FSDP2 leaves some whole after a forward
            module.reshard()  # type: ignore[operator]
        return list(map(dict.get, self._holders, self._keys))

    def _weights(self) -> list[Tensor]:
        """The weights that have an average. One gets it when it is first trainable."""
        params = self._parameters()
        is_tracked, column = self._averages.is_tracked, self._averages.column
        if not all(is_tracked):
            if any(attributes(list(compress(params, map(not_, is_tracked))), "requires_grad")):
                self._track(attributes(params, "requires_grad"))
            params = list(compress(params, self._averages.is_tracked))
        if column.tensors and column.tensors[0].device != (self._device or params[0].device):
            self._track(is_tracked)
        return params

    @torch.inference_mode(False)
    def _track(self, wanted: list[bool]) -> None:
        params, old = self._parameters(), self._averages.by_name
        is_tracked = [want or name in old for name, want in zip(self._names, wanted)]
        weights = dict(compress(zip(self._names, params), is_tracked))
        new = {name: weight for name, weight in weights.items() if name not in old}
        if self._device is not None and any(map(is_distributed, new.values())):
            raise ValueError(
                "WeightEMA keeps the average of a DTensor beside its shard. Leave device= out."
            )
        values = (x.to(self._device) for x in Trainers(list(new.values())).current_values())
        averages = {**old, **dict(zip(new, values))}
        shared_version = SharedVersion()
        tensors = shared_version.aliases(
            [averages[name].to(self._device or x.device) for name, x in weights.items()]
        )
        self._averages = _Averages(
            dict(zip(weights, tensors)), is_tracked, Column.of(tensors, shared_version)
        )

    def _new_skip(self, flags: list[Tensor]) -> Tensor | None:
        """Each flag counts once, or an optimizer that has stopped could halt the average."""
        new = [flag for flag in flags if not any(flag is seen for seen in self._seen_flags)]
        self._seen_flags = flags
        return reduce(lambda total, flag: total + flag.to(total.device), new) if new else None

    def _advance(self, skip: Tensor | None, device: torch.device) -> float | Tensor:
        """Counts this update if it is taken, and returns 1 - its decay. It needs no sync."""
        if self._count.device != device:
            with torch.inference_mode(False):
                self._count = self._count.to(device)
        # In place, so that each replay of a captured update counts.
        self._count.add_(1 if skip is None else (skip == 0).to(device))
        if self._restarted_at is not None and 0 < self.decay < 1:
            # As in Adam's bias correction, only the weights since then count.
            since = (self._count - self._restarted_at).clamp_(min=1).float()
            rate = (self.decay - 1) / since.mul_(math.log(self.decay)).expm1_()
            return rate.maximum(self._warm_rate()) if self.warmup else rate
        return self._warm_rate() if self.warmup else 1 - self.decay

    def _warm_rate(self) -> Tensor:
        return self._count.float().add_(1).pow_(-2 / 3).clamp_(min=1 - self.decay)

    @torch.no_grad()
    def _restart(self) -> None:
        values = Trainers(self._weights()).current_values()
        for average, value in zip(self._averages.column.tensors, values):
            average.copy_(value)
        self._restarted_at = int(self._count)

    @torch.no_grad()
    def _move(
        self,
        averages: Column,
        sources: Mapping[str, Column],
        rate: float | Tensor,
        skip: Tensor | None,
    ) -> None:
        # A table is led by its gradients, and a narrow one has step counts. This rule uses neither.
        columns = {"grad": sources["param"], **sources, "average": averages}
        split_rows = sources["remainder"].present() if "remainder" in sources else []
        if split_rows:
            columns["step"] = self._counts(averages)
        if split_rows != self._split_rows:
            self._router = RuleRouter(_RULE, places=dict.fromkeys(split_rows, Place(GROUP, 0, 0)))
            self._split_rows = split_rows
        for launch in self._router.launches(columns):
            if not self._takes_one_op(launch):
                self._router.run([launch], [AverageOptions(rate)], None, skip)
            elif not skip:
                for table in launch.tables:
                    state = {"average": table.tensors("average")}
                    _RULE.update(table.tensors("param"), [], state, 0, AverageOptions(rate))

    def _counts(self, averages: Column) -> Column:
        devices = attributes(averages.tensors, "device")
        counts = {x: self._count.to(runtime().scalar_device(_RULE.op, x)) for x in set(devices)}
        return Column.of(map(counts.__getitem__, devices))

    @staticmethod
    def _takes_one_op(launch: Launch) -> bool:
        """Without a kernel, one `_foreach` op on a whole table does better than the torch form."""
        if (
            not launch.backend.keeps_scalars_on_host(_RULE.op)
            or not launch.backend.runs_torch_forms
        ):
            return False
        can_combine = runtime().on(launch.device).backend.can_combine
        return all(
            len(set(table.dtypes.values())) == 1
            and (launch.device.type == "cpu" or all(map(can_combine, table.tensors("param"))))
            for table in launch.tables
        )

    def _move_across(
        self, averages: Column, sources: Mapping[str, Column], rate: float | Tensor
    ) -> None:
        """One weight at a time, so that the averages' device needs room for only one more."""
        for row, average in enumerate(averages.tensors):
            own = {role: column.tensors[row] for role, column in sources.items()}
            copies = {
                role: Column.of([x.detach().to(average.device)])
                for role, x in own.items()
                if x is not ABSENT
            }
            self._move(Column.of([average]), copies, rate, None)

    @torch.no_grad()
    def _write(self, values: dict[Tensor, Tensor], masters: Masters) -> None:
        self._parameters()
        with masters.stepping():
            for tensor, value in values.items():
                tensor.detach().copy_(value)
        masters.mark_equal()

    def _require_same_modules(self) -> None:
        """`update` does not look, since a walk over the modules would outweigh its own work."""
        known = set(map(id, self._parameters()))
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and id(weight) not in known:
                raise RuntimeError(
                    f"{name} has no average, since its module was added or replaced after this "
                    "WeightEMA was made. Make the WeightEMA after the last such edit."
                )

    def _refuse_while_applied(self, call: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"the model has the averaged weights. Call {call} after the block.")


_live: WeakSet[WeightEMA] = WeakSet()


def averages_of(weights: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (weight, average), for code that moves a weight's elements to do so in both."""
    wanted = set(map(id, weights))
    for ema in _following(wanted):
        pairs = zip(ema._weights(), ema._averages.column.tensors)
        yield from (pair for pair in pairs if id(pair[0]) in wanted)


def restart_averages(weights: Iterable[Tensor]) -> None:
    """These weights have jumped, as in pruning, so no average across the jump is a good model."""
    for ema in _following(set(map(id, weights))):
        ema._restart()


def _following(ids: set[int]) -> list[WeightEMA]:
    """One that is applied is left out, since the end of its block undoes any edit of a weight."""
    return [x for x in _live if not (x._is_applied or ids.isdisjoint(map(id, x._parameters())))]


def _refuse_step(*_: object) -> NoReturn:
    raise RuntimeError(
        "the model has the averaged weights. Step after WeightEMA.applied()'s block."
    )


def _check_decay(decay: Any) -> None:
    if not (isinstance(decay, (int, float)) and 0 <= decay <= 1):
        raise ValueError(f"decay must be a number in [0, 1]; got {decay!r}")


def _check_saved(
    saved: Mapping[str, Any], params: Mapping[str, Tensor], tracked: Mapping[str, Tensor]
) -> None:
    if not {"version", "decay", "warmup", "updates", "averages"} <= saved.keys():
        raise ValueError(f"this is no WeightEMA's state dict: it has the keys {list(saved)[:5]}")
    if saved["version"] != _VERSION:
        raise ValueError(f"the state dict has version {saved['version']}. Upgrade apex-adapt.")
    _check_decay(saved["decay"])
    if not (isinstance(saved["updates"], int) and 0 <= saved["updates"] < 2**31):
        raise ValueError(f"updates must be a whole number below 2**31; got {saved['updates']!r}")
    if saved.get("restarted_at", 0) not in range(saved["updates"] + 1):
        raise ValueError(f"restarted_at must be one of the updates; got {saved['restarted_at']!r}")
    averages = saved["averages"]
    for name in [*tracked, *averages]:
        shapes = [
            tuple(side[name].shape) if name in side else "none" for side in (averages, params)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"for {name!r} the state dict has {shapes[0]}, but the model has {shapes[1]}. It "
                "comes from another model."
            )

"""The base of every fused optimizer. A subclass gives only its options, its slots and its rule."""

from __future__ import annotations

import inspect
import itertools
import sys
from dataclasses import replace
from functools import wraps
from typing import Any, Callable, ClassVar, Collection, Mapping, Optional, Sequence, Tuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from ..dispatch._column import SharedVersion
from ..dispatch._runtime import home_device, runtime
from ..dispatch.rules import Rule
from ..gradients._gradients import Gradients, Update
from ..gradients._reducer import Reducer
from . import _checkpoint, _fp32, _impossible, _in_backward, _ranges, _storage
from ._in_backward import StepInBackward, Stepper
from ._offload import Offload
from ._plan import GroupRule, Plan, PlanKey
from ._state import MASTER, REMAINDERS, full_value, master_of
from ._steps import GroupSteps
from ._storage import Form, Storage

Rows = Optional[Tuple[int, ...]]
"""A bucket of an optimizer's parameters, by their indices, or None for all."""

_LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}


class FusedOptimizer(Optimizer):
    """An optimizer that applies a `Rule`. A subclass sets `rule`, and passes its defaults on.

    It then has loss scaling, clipping, skipped steps, master weights, flat buffers and
    checkpoints, on every backend. docs/add-an-optimizer.md has an example.

    Args:
        params: parameters or groups of them, as for any `torch.optim.Optimizer`.
        defaults: the options of a group. The engine itself applies `maximize`, and clips each
            step's gradients to `max_grad_norm`, if they are among them.
        master_weights: keep an fp32 master of each 16-bit parameter, where amp has not made one.
        storage: "fp32", "16bit", "8bit" or a `Storage`: how many bits the masters and the moments
            have. The attribute is a `Storage`, or None for "fp32". See docs/storage.md.
        offload: keep the gradients, masters and moments on the host. See docs/memory.md.
    """

    rule: Rule

    _attributes: ClassVar[tuple[str, ...]] = ()
    """The options that are attributes of the instance, rather than keys of a group."""

    _records: ClassVar[tuple[str, ...]] = ()
    """Numbers that `_record` leaves in each parameter's state, for users to read."""

    _keeps_group_step: ClassVar[bool] = False
    set_grad_none = True
    capturable = False
    master_weights = False
    offload = False
    storage: Storage | None = None
    _in_backward: StepInBackward | None = None
    _plans: dict[Rows, Plan]

    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        *,
        master_weights: bool = False,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if not isinstance(getattr(self, "rule", None), Rule):
            raise TypeError(f"{type(self).__name__} must set `rule` to an optimizers.Rule")
        if master_weights:
            self.master_weights = True
        self.storage = _storage.resolve(storage)
        if self.master_weights and self.storage is not None and self.storage.master_bits == 16:
            raise ValueError(f"{self.storage} keeps no master weights. Leave master_weights off.")
        self.offload = bool(offload)
        if self.offload and self.capturable:
            raise ValueError("a step on the host cannot be captured. Leave capturable out.")
        super().__init__(params, defaults)
        self._group_steps = GroupSteps()
        self._start_engine()
        if isinstance(self._gradients.reducer, Offload):
            self._gradients.reducer.require_memory(at_best=True)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, `GradScaler` leaves unscaling and skipping to the step, which saves a sync.

        Lightning takes it to mean that the gradients cannot be unscaled first, and refuses to
        clip. Ours can be, unless they are sharded, so beside Lightning we do without.
        """
        if "_step_supports_amp_scaling" in vars(self):
            return vars(self)["_step_supports_amp_scaling"]
        return runs_on_engine(self) and (self._is_sharded() or _LIGHTNING.isdisjoint(sys.modules))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = supports

    def rule_for(self, group: dict[str, Any]) -> Rule:
        """The rule that updates this group."""
        return self.rule

    def options_for(self, group: dict[str, Any]) -> Any:
        """What the rule gets as this group's `options`."""
        return group

    def slots_for(self, group: dict[str, Any]) -> Sequence[str]:
        """Those of the rule's slots that this group's parameters need."""
        return self.rule_for(group).slots

    def check_group(self, group: dict[str, Any]) -> None:
        """Refuses a group's options, with the defaults filled in, before it is added or loaded."""
        name = type(self).__name__
        _ranges.check(name, {key: group[key] for key in _ranges.UNIVERSAL if key in self.defaults})
        if group.get("differentiable"):
            raise RuntimeError(
                f"{name} does not support differentiable=True. Use a torch.optim class."
            )
        objection = self.storage and _storage.objection(self.storage, self.rule_for(group))
        if objection:
            raise ValueError(f"{name} cannot take {self.storage}: {objection}")
        limit = self.defaults.get("max_grad_norm")
        if "max_grad_norm" in self.defaults and group["max_grad_norm"] != limit:
            raise ValueError(
                f"a group has max_grad_norm={group['max_grad_norm']}, but {name} clips all groups "
                f"together, to its constructor's max_grad_norm={limit}. Pass it there, or clip "
                "that group with clip_grad_norm_."
            )

    def _max_grad_norm(self) -> float | None:
        """The norm that each step clips the gradients to. None or at most 0 for no clipping."""
        return self.defaults.get("max_grad_norm")

    def _record(self, sums: Tensor) -> Tensor:
        """A column for each of `_records`, from the rule's sums."""
        raise NotImplementedError

    def _is_sharded(self) -> bool:
        """Whether `_join_sums` has work to do. If not, a backend may interleave the passes."""
        return type(self)._join_sums is not FusedOptimizer._join_sums

    def _join_sums(self, sums: Tensor) -> None:
        """Between a rule's passes, turns the sums over shards into those over whole parameters.

        `sums` has a row for each parameter, and is changed in place. The row of one without a
        gradient is not written by the first pass.
        """

    def _join_norms(self, parts: Tensor | None, order: float) -> Tensor | None:
        """Turns the partial norms of this process's gradients into those of all gradients."""
        return parts

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """torch wraps `step` in its hooks with this. Under amp they run without O1's casts."""
        hooked = Optimizer.profile_hook_step(func)

        @_torch.disable_dynamo
        @wraps(hooked)
        def step(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            closure = args[0] if args else kwargs.get("closure")
            if closure is not None and self._in_backward is not None:
                _in_backward.refuse("a closure", "Call backward before step().")
            if not self._gradients.policy.fused:
                return hooked(self, *args, **kwargs)
            kwargs.pop("closure", None)
            loss = closure and torch.enable_grad()(closure)()
            with _torch.DisableAutocast():
                hooked(self, *args[1:], **kwargs)
            return loss

        return step

    def step(self, closure: Callable[[], Any] | None = None, **retired: Any) -> Any:
        """Updates every parameter that has a gradient, and returns the closure's result."""
        for name, value in retired.items():
            _refuse_retired(name, value)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        update = self._gradients.begin_step()
        under_grad_scaler = hasattr(self, "found_inf") or hasattr(self, "grad_scale")
        if under_grad_scaler:
            update = self._with_grad_scaler(update)
        self._update(update, self._options())
        self._group_steps.mark_counted()
        if under_grad_scaler:
            self._unscale_for_grad_scaler()
        self._gradients.end_step()
        return loss

    def step_in_backward(
        self, max_grad_norm: float | None = None, bucket_cap_mb: float = 64
    ) -> StepInBackward:
        """Has backward update each bucket of parameters, and free its gradients, as they arrive.

        Go on calling `step()` after each backward. See docs/memory.md.

        Args:
            max_grad_norm: clips each bucket by the norm of the gradients so far. That is the exact
                clip only with one bucket, or while the whole norm is within the limit.
            bucket_cap_mb: the size of gradients at which a bucket is updated.

        Returns:
            A handle, whose `remove()` goes back to the ordinary step.
        """
        handle = StepInBackward(self, max_grad_norm, bucket_cap_mb)
        if self._in_backward is not None:
            raise RuntimeError("step_in_backward is on already. Call remove() on its handle first.")
        if not runs_on_engine(self):
            _in_backward.refuse("a step() of the class's own", "Write the update as a Rule.")
        _in_backward.check(self, self._gradients, self._gradients.reducer)
        self._in_backward = handle
        self._gradients.replace_reducer(self._own_reducer(self._gradients.reducer))
        return handle

    @_torch.disable_dynamo
    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients or zeroes them in place; by default as `set_grad_none` says."""
        self._gradients.zero(self.set_grad_none if set_to_none is None else set_to_none)

    @_torch.disable_dynamo
    def clip_optimizer_grad_norm_fused(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clips the total norm of the gradients, and returns what it was."""
        reducer = self._gradients.reducer
        if isinstance(reducer, Stepper) and reducer.has_stepped:
            return reducer.norm_for(float(max_norm), float(norm_type))
        join = self._join_norms if reducer.is_sharded else None
        return self._gradients.clip(max_norm, norm_type, join)

    def clip_model_grad_norm_fused(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """The same as `clip_optimizer_grad_norm_fused`, since a weight has one gradient."""
        return self.clip_optimizer_grad_norm_fused(max_norm, norm_type)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self.check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        if hasattr(self, "_gradients"):
            self._gradients.admit_last_group()
            if self._in_backward is not None:
                self._gradients.refresh()  # The next backward pass must find the new hooks.
        if self.capturable:
            group = self.param_groups[-1]
            device = runtime().scalar_device(self.rule.op, home_device(group["params"]))
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32).to(device)

    def state_dict(self) -> dict[str, Any]:
        def export(_: Optimizer, state_dict: dict[str, Any]) -> None:
            _checkpoint.export(state_dict, self._assigned_steps(), self.storage)

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    @torch.inference_mode(False)  # or the state could not be written to later
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would round the state to the parameters' dtype, so it goes round torch's loader.
        unlisted: dict[Any, Any] = {}
        entries: list[_checkpoint.Checked] = []
        seeds: list[int | None] = []
        starts: dict[int, int] = {}
        rates = [group["lr"] for group in self.param_groups]

        def set_aside(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            _impossible.check_layout(saved)
            _checkpoint.check_groups(saved["param_groups"], self.param_groups, self.defaults)
            groups = [{**self.defaults, **group} for group in saved["param_groups"]]
            for group in groups:
                self.check_group(group)
            saved = {**saved, "state": _without_blanks(saved["state"]), "param_groups": groups}
            seeds.append(_checkpoint.saved_seed(groups))
            _impossible.check_values(saved, {x for g in groups for x in self.rule_for(g).slots})
            saved = self._translate(saved)
            starts.update(_checkpoint.starting_steps(saved))
            others, checked = _checkpoint.check(saved, self._targets(saved["param_groups"]))
            unlisted.update(others)
            entries.extend(checked)
            return {**saved, "state": {}}

        def put_back(_: Optimizer) -> None:
            self._plans = {}  # the old state goes with them, before the new one is copied in
            self.state.update(unlisted)
            keys = {id(self._home_of(x)): x for each in self.param_groups for x in each["params"]}
            for entry in entries:
                self.state[keys[id(entry.target.param)]] = _checkpoint.restore(entry)
            if self.storage is not None and seeds[0] is not None:
                self.storage = replace(self.storage, seed=seeds[0])
            for group, lr in zip(self.param_groups, rates):
                if isinstance(lr, Tensor):  # a captured step needs it to stay one
                    group["lr"] = torch.full_like(lr, float(group["lr"]))
            if self._keeps_group_step:
                self._install_group_steps()
                for index, start in starts.items():
                    self.param_groups[index]["step"] = start

        before = self.register_load_state_dict_pre_hook(set_aside)
        with before, self.register_load_state_dict_post_hook(put_back, prepend=True):
            super().load_state_dict(state_dict)

    def fp32_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict()` as `torch.optim` has it, whatever the storage, on the host.

        It has no masters. Those are in `fp32_model_state_dict`.
        """
        return _fp32.widen(self.state_dict())

    def fp32_model_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """A copy of `model.state_dict()`, on the host, with each weight's master in its place."""
        return _fp32.model_state_dict(model, self._whole_masters(list(model.parameters())))

    def fp32_weight(self, weight: Tensor) -> Tensor:
        """A copy of a model's weight, with the low bits that this optimizer or amp keeps of it."""
        return _fp32.read(weight, self._whole_masters([weight]).get(weight, {}))

    def set_fp32_weight(self, weight: Tensor, value: Tensor) -> None:
        """Writes `value` to one of this optimizer's weights, and its low bits to the master."""
        if value.shape != weight.shape:
            raise ValueError(
                f"the value has shape {tuple(value.shape)}, and the weight {tuple(weight.shape)}"
            )
        self._write_weight(weight, value)

    @property
    def _keeps_masters(self) -> bool:
        """If so, amp gives the weights' fp32 values to `_adopt_master`, and keeps none itself."""
        return self.storage is not None or self.offload

    def _adopt_master(self, weight: Tensor, value: Tensor) -> None:
        """Splits the fp32 value of a 16-bit weight between the weight and its state."""
        entry, key = self.state.get(weight, {}), REMAINDERS[weight.dtype]
        # A loaded remainder stays, since its weights may be loaded only after this.
        loaded = entry[key].clone() if key in entry else None
        self._write_weight(weight, full_value(entry, value) if entry else value)
        if loaded is not None and key in entry:
            entry[key].copy_(loaded)

    def _remainder_of(self, weight: Tensor) -> Tensor | None:
        """The low bits that narrow storage keeps of a weight. They start as zeros."""
        return _fp32.remainder_of(self, weight)

    def _write_weight(self, weight: Tensor, value: Tensor) -> None:
        _fp32.write(self, weight, value)

    def _whole_masters(self, weights: Sequence[Tensor]) -> Mapping[Tensor, Any]:
        """Entries that hold at least these weights' masters, by weight."""
        return self.state

    def _form(self, index: int, param: Tensor) -> Form:
        """How the state of parameter number `index` is stored."""
        return _storage.form_of(self.storage, param, index)

    def _targets(self, saved_groups: Sequence[dict[str, Any]]) -> list[list[_checkpoint.Target]]:
        targets, indices = [], itertools.count()
        for saved, group in zip(saved_groups, self.param_groups):
            rule, slots = self.rule_for(saved), self._saved_slots(saved)
            targets.append(
                [
                    _checkpoint.Target(
                        self._home_of(x), rule, slots, self._form(index, x), self.state.get(x, {})
                    )
                    for x, index in zip(group["params"], indices)
                ]
            )
        return targets

    def __getstate__(self) -> dict[str, Any]:
        names = (*self._attributes, "master_weights", "storage", "offload", "_group_steps")
        extra = {name: getattr(self, name) for name in names}
        return {**super().__getstate__(), **extra}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_gradients"):
            self._start_engine()

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Brings another library's state dict into our layout. Its groups are private copies."""
        return saved

    def _saved_slots(self, group: dict[str, Any]) -> _checkpoint.Slots:
        rule = self.rule_for(group)
        return _checkpoint.Slots(rule.slots, [*rule.slots, *self._master_slot()], rule.scalar)

    def _master_slot(self) -> list[str]:
        return [MASTER] if self.master_weights and self.storage is None else []

    def _has_fp32_master(self, param: Tensor) -> bool:
        return bool(self._master_slot()) and param.element_size() < 4

    def _master_groups(self) -> list[dict[str, Any]]:
        """NVIDIA's view of the masters: None for a parameter that has none."""

        def master(param: Tensor) -> Tensor | None:
            return master_of(param, self.state[param]) if self._has_fp32_master(param) else None

        return [{"params": list(map(master, group["params"]))} for group in self.param_groups]

    def _start_engine(self) -> None:
        self._gradients = Gradients(self, reducer=self._own_reducer(Reducer()))
        self._state_version, self._index = SharedVersion(), _fp32.Index()
        self._plans = {}

    def _own_reducer(self, usual: Reducer) -> Reducer:
        """What takes the gradients off the model during backward, if anything does."""
        if self._in_backward is not None:
            return Stepper(self._in_backward, usual)
        return Offload(self) if self.offload else usual

    def _home_of(self, param: Tensor) -> Tensor:
        """The tensor that the rule updates for a parameter, and beside which its state is."""
        reducer = self._gradients.reducer
        return reducer.twin_of(param) if isinstance(reducer, Offload) else param

    def _options(self) -> list[Any]:
        return list(map(self.options_for, self.param_groups))

    def _update(self, update: Update, options: Sequence[Any], rows: Rows = None) -> None:
        """Applies the gradients of `update`, which are those of one bucket of rows or of all."""
        plan = self._current_plan(update, rows)
        if not (update.skip is not None and update.skip.is_cpu and update.skip):
            plan.run(self, update, options)

    def _keep_plans(self, buckets: Collection[Rows]) -> None:
        self._plans = {
            rows: x for rows, x in self._plans.items() if rows is None or rows in buckets
        }

    @torch.inference_mode(False)  # what it makes outlives this step
    def _current_plan(self, update: Update, rows: Rows) -> Plan:
        rules = [
            GroupRule(self.rule_for(group), self.slots_for(group), bool(group.get("maximize")))
            for group in self.param_groups
        ]
        plan_key = PlanKey(runtime(), rules, update.grads.layout, self._gradients.rows.targets())
        recount = self._keeps_group_step and not self._group_steps.are_current(self.param_groups)
        if rows not in self._plans or recount or not self._plans[rows].holds(plan_key, self.state):
            self._plans = {} if recount else {k: x for k, x in self._plans.items() if k != rows}
            self._refuse_unsupported(update)
            if recount:
                self._spread_assigned_steps(update.grads.present() if rows is None else None)
                self._install_group_steps()
            present, is_whole = update.grads.present(), rows is None
            self._plans[rows] = Plan(self, plan_key, present, self._state_version, is_whole)
        return self._plans[rows]

    def _refuse_unsupported(self, update: Update) -> None:
        rules = map(self.rule_for, self.param_groups)
        if update.grads.survey.of_shards and any(x.by_channel or x.scalar for x in rules):
            raise RuntimeError(
                f"{type(self).__name__} needs each tensor whole, so it cannot take DTensors. Use "
                "an element-wise optimizer, or FusedLAMB."
            )
        for row in update.grads.present():
            grad = update.grads.tensors[row]
            if grad.layout is not torch.strided or grad.is_complex():
                kind = "complex" if grad.is_complex() else "sparse"
                raise RuntimeError(
                    f"{type(self).__name__} does not support {kind} gradients (parameter {row}). "
                    "Give that parameter to a torch.optim class that does."
                )

    def _assigned_steps(self) -> dict[int, int]:
        return self._group_steps.assigned(self.param_groups) if self._keeps_group_step else {}

    def _spread_assigned_steps(self, present: Collection[int] | None) -> None:
        """`present` has the rows that this step updates, or is None if any trainable one may be."""
        assigned, rows = self._assigned_steps(), self._gradients.rows
        present = None if present is None else set(present)
        for row, (key, group) in enumerate(zip(rows.keys, rows.groups)):
            is_present = key.requires_grad if present is None else row in present
            if group in assigned and (is_present or self.state.get(key)):
                self.state[key]["step"] = assigned[group]

    def _install_group_steps(self) -> None:
        params = (param for group in self.param_groups for param in group["params"])
        home = torch.device("cpu") if self.offload else home_device(params)
        device = runtime().scalar_device(self.rule.op, home)
        self._group_steps.install(self.param_groups, self.state, device)

    def _with_grad_scaler(self, update: Update) -> Update:
        """Folds in the two attributes that `GradScaler.step` sets for the length of a step."""
        grads, factor, _ = update
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if grad_scale is not None:
            factor = ((1 if factor is None else factor) / grad_scale).reshape(())
        if isinstance(found_inf, Tensor):
            self._gradients.overflow.set_skip(found_inf.reshape(()))
        return Update(grads, factor, self._gradients.overflow.skip)

    def _unscale_for_grad_scaler(self) -> None:
        """Leaves `.grad` unscaled after `GradScaler.step`, as torch's optimizers do."""
        grad_scale = getattr(self, "grad_scale", None)
        if grad_scale is not None:
            self._gradients.own.settle()
            self._gradients.own.multiply(grad_scale.reciprocal().reshape(()))


def is_sharded(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, FusedOptimizer) and optimizer._is_sharded()


def runs_on_engine(optimizer: Optimizer) -> bool:
    """False too for a subclass with a `step` of its own, all of which an overflow must skip."""
    return is_sharded(optimizer) or steps_on_engine(type(optimizer))


def steps_on_engine(kind: Any) -> bool:
    """torch wraps each class's `step` in its hooks."""
    ours = inspect.unwrap(FusedOptimizer.step)
    return issubclass(kind, FusedOptimizer) and inspect.unwrap(kind.step) is ours


def _without_blanks(state: dict[Any, Any]) -> dict[Any, Any]:
    """A flattened `torch.distributed.checkpoint` state dict has {} for what was never saved."""

    def cleaned(entry: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in entry.items() if not (isinstance(x, dict) and not x)}

    return {key: cleaned(x) if isinstance(x, dict) else x for key, x in state.items()}


def _refuse_retired(name: str, value: object) -> None:
    """NVIDIA's `step` still names these. GradScaler warns about any `step` that lists the last."""
    if name not in ("grads", "output_params", "scale", "grad_norms", "grad_scaler"):
        raise TypeError(f"step() got an unexpected keyword argument {name!r}")
    if value is not None:
        raise RuntimeError(
            f"step() no longer takes {name}. Leave the gradients in .grad and call step(), under "
            "amp or through GradScaler.step(optimizer)."
        )

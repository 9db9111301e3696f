"""A fused optimizer whose state is spread over the ranks. It takes the place of DDP.

`param_groups` holds the model's parameters, as ever. The engine sees this rank's pieces of them,
and `state` is keyed by those.
"""

from __future__ import annotations

from contextlib import contextmanager
from itertools import islice
from typing import Any, Callable, Iterator, Mapping, NoReturn, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._ranks import require_group, talking
from ..dispatch import _split_model
from ..dispatch._column import Column
from ..dispatch._router import GradStats, Scale
from ..dispatch._runtime import home_device
from ..dispatch._shards import join_norms
from ..dispatch._walk import attributes, same_objects
from ..gradients._gradients import Gradients
from ..gradients._overflow import share_flag
from ..optimizers._engine import FusedOptimizer
from ..optimizers._state import MASTER, MASTERS, REMAINDERS, full_value, master_of, write_weight
from ..optimizers._storage import Form
from ..reduce._exchange import Exchange
from ..reduce._shards import Sharding, Shards
from ..reduce._torch_ddp import broadcast_weights
from . import _sharded_state

_UNROUNDED = "unrounded_params"  # the exact values of the weights that travel in a narrower dtype


class ShardedOptimizer(FusedOptimizer):
    """Comes before a fused optimizer in the bases. Every rank must make the same calls."""

    def _shard(self, sharding: Sharding) -> None:
        """Ends the constructor."""
        require_group(type(self).__name__)
        if self.offload:
            raise ValueError("a sharded optimizer cannot be offloaded. Leave offload out.")
        self._exchange = Exchange(sharding, self._pieces)
        self._trainable: list[bool] | None = []  # None asks for a new layout.
        self._unscaled_for: object = None  # the GradScaler whose scale has been taken out
        self._start_engine()

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """Updates this rank's pieces, sends the new weights to all, and drops the gradients."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._unscale_for_step(grad_scaler)
        self._drop_needless_masters()
        if self._exchange.shards.unrounded:
            self._pieces()
            self._exchange.shards.unround()
        FusedOptimizer.step(self)  # a class between may have been given torch's hooks too
        self._forget_unscaling()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        self._forget_unscaling()

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes inside it leave their gradients on the model, for a later one to send.

        With `greedy_grad_copy` they go to the buffer of `grad_buffer_view`, if that is in use.
        """
        exchange = self._exchange
        before = exchange.syncs, exchange.is_greedy
        exchange.syncs, exchange.is_greedy = False, greedy_grad_copy
        try:
            yield
        finally:
            exchange.syncs, exchange.is_greedy = before

    def grad_sync(self) -> None:
        """Sends any gradients that are still on the model. Clipping and `step` do it anyway."""
        self._gradients.flush()

    def param_sync(self) -> None:
        """Sends every rank's pieces of the weights to all. `step` does it anyway."""
        self._pieces()
        self._exchange.shards.unround()
        self._exchange.shards.share_weights()

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def clip_grad_norm(
        self, max_norm: float, parameters: Any = None, norm_type: float = 2.0
    ) -> Tensor:
        """Scales all the averaged gradients to clip their norm, or that of `parameters` alone.

        It returns that norm as it was.
        """
        if parameters is None:
            return self.clip_optimizer_grad_norm_fused(max_norm, norm_type)
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0; got {max_norm}")
        norm = self.grad_norm(parameters, norm_type)
        # A factor of exactly 0 would wipe out the inf that caused it.
        factor = (max_norm / (norm + 1e-6)).clamp(torch.finfo(torch.float32).tiny, 1)
        self._unscale(factor, x=self._gradients.settled())
        return norm

    def grad_norm(
        self, parameters: Any = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """The norm of the averaged gradients of `parameters`, or of all. It is never cached."""
        order = float(norm_type)
        if parameters is None:
            return self._gradients.norm(order, self._join_norms)
        wanted = {parameters} if isinstance(parameters, Tensor) else set(parameters)
        if not wanted <= set(self.parameters()):
            raise ValueError("some of these parameters are in none of the optimizer's groups")
        pairs = zip(self.parameters(), self._gradients.settled().tensors)
        grads = Column.of(grad for weight, grad in pairs if weight in wanted)
        parts = self._join_norms(self._subset_stats(grads, order, None), order)
        if parts is None:
            return torch.zeros((), device=home_device(self.parameters()))
        return torch.linalg.vector_norm(parts, order)

    def unscale_grads(self, *, inv_scale: Tensor | None = None, grad_scaler: Any = None) -> None:
        """Stands in for `GradScaler.unscale_`, or multiplies the gradients by `inv_scale`.

        If any rank then has an inf or a NaN, every rank skips the next step.
        """
        if (inv_scale is None) == (grad_scaler is None):
            raise ValueError("unscale_grads needs one of inv_scale and grad_scaler")
        if grad_scaler is not None:
            if not grad_scaler.is_enabled():
                return
            record = grad_scaler._per_optimizer_states[id(self)]
            if record["stage"].name != "READY" or self._unscaled_for is grad_scaler:
                raise RuntimeError(
                    "call optimizer.unscale_grads(grad_scaler=scaler) once per step, and never "
                    "scaler.unscale_(optimizer), which cannot reach sharded gradients."
                )
            inv_scale = grad_scaler._get_scale_async().reciprocal()
        assert inv_scale is not None
        found_inf = self._unscale_and_check(inv_scale)
        if grad_scaler is not None:
            self._unscaled_for = grad_scaler
            record["found_inf_per_device"] = {found_inf.device: found_inf}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_exchange"):
            try:
                self._pieces()
            except ValueError:
                self.param_groups.pop()
                raise

    def state_dict(
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> Any:
        """The unsharded optimizer's state dict, on the host. Every rank must call it.

        With `gather_on_root` only the first rank gets it, and the others get None.
        """
        if state_dict_format not in (None, 2):
            raise ValueError("only state_dict_format=2, which fits any world size, is written")
        self._pieces()
        keep = not gather_on_root or dist.get_rank(self._exchange.sharding.everyone) == 0
        weights = self._exchange.shards.weights
        whole = {weights[row]: entry for row, entry in self._join_state(keep).items()}
        unrounded = self._exchange.shards.join_unrounded()
        if not keep:
            return None
        own, self.state = self.state, whole  # type: ignore[assignment]
        try:
            return {**super().state_dict(), **({_UNROUNDED: unrounded} if unrounded else {})}
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the whole state on every rank, and keeps this rank's pieces of it."""
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        pieces = self._pieces([row for row, key in enumerate(keys) if state_dict["state"].get(key)])
        lists = [group["params"] for group in self.param_groups]
        self._put_in_groups(pieces)
        try:
            super().load_state_dict(state_dict)
        finally:
            self._put_in_groups(lists)
        self._exchange.shards.give_unrounded(state_dict.get(_UNROUNDED, {}))

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be copied or pickled. Use state_dict().")

    def _start_engine(self) -> None:
        super()._start_engine()
        self._unscale, self._subset_stats = Scale(), GradStats()
        if hasattr(self, "_exchange"):
            self._gradients = Gradients(self, reducer=self._exchange)

    def _join_sums(self, sums: Tensor) -> None:
        with talking("the tensors' norms"):
            dist.all_reduce(sums, group=self._exchange.sharding.shards)

    def _join_norms(self, parts: Tensor | None, order: float) -> Tensor | None:
        if parts is None:  # and so it is on every rank
            return None
        with talking("the gradients' norm"):
            return join_norms(parts, order, [self._exchange.sharding.shards])

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        shards, steps = self._exchange.shards, saved["state"].get("step")
        state = {}
        keys = ((key, group) for group in saved["param_groups"] for key in group["params"])
        for row, (key, group) in enumerate(keys):
            entry = dict(saved["state"].get(key, {}))
            if steps is not None and entry:  # apex's layout
                entry.update({"step": steps, MASTER: entry.pop("param", None)})
            state[key] = _sharded_state.cut(self.storage, self.rule_for(group), shards, row, entry)
        return super()._translate({**saved, "state": state})

    def _form(self, index: int, param: Tensor) -> Form:
        return _sharded_state.form_of_piece(self.storage, self._exchange.shards, index)

    def _whole_masters(self, weights: Sequence[Tensor]) -> Mapping[Tensor, Any]:
        self._pieces()
        shards, wanted = self._exchange.shards, set(map(id, weights))
        entries: list[dict[str, Any]] = [
            self.state.get(piece, {}) if id(weight) in wanted else {}
            for weight, piece in zip(shards.weights, shards.pieces)
        ]
        joined = _sharded_state.join(shards, entries, keep=True, only=MASTERS)
        return {shards.weights[row]: entry for row, entry in joined.items()}

    def _adopt_master(self, weight: Tensor, value: Tensor) -> None:
        """A piece that was cut before the weight was cast has its master already."""
        shards = self._exchange.shards
        pieces = (piece for x, piece in zip(shards.weights, shards.pieces) if x is weight)
        if all(self.state.get(piece, {}).keys().isdisjoint(MASTERS) for piece in pieces):
            self._write_weight(weight, value)

    @torch.no_grad()
    def _write_weight(self, weight: Tensor, value: Tensor) -> None:
        rows = [row for row, x in enumerate(self.parameters()) if x is weight]
        if not rows:
            raise ValueError(f"this weight is in none of the {type(self).__name__}'s groups")
        self._pieces(rows)
        row, shards = rows[0], self._exchange.shards
        entry, remainder = self.state[shards.pieces[row]], self._form(row, weight).remainder
        for key in MASTERS:
            entry.pop(key, None)
        weight.copy_(value)
        if remainder is not None:
            low = torch.empty_like(weight, dtype=remainder)
            write_weight(weight, low, value)
            entry[REMAINDERS[weight.dtype]] = shards.cut(row, low)
        elif self._has_fp32_master(weight):
            entry[MASTER] = shards.cut(row, value.float())

    def _pieces(self, also_live: Sequence[int] = ()) -> list[list[Tensor]]:
        """This rank's pieces, by group. It lays them out afresh if the parameters have changed.

        A parameter is sharded from when it is first trainable, or has state.
        """
        weights = list(self.parameters())
        trainable = attributes(weights, "requires_grad")
        old: Shards | None = getattr(self._exchange, "shards", None)
        fits = old is not None and same_objects(weights, old.weights) and old.follow()
        fits = fits and self._trainable is not None
        if not fits or trainable != self._trainable or also_live:
            known = {id(old.weights[row]) for row in old.live} if old else set()
            live = {row for row, w in enumerate(weights) if trainable[row] or id(w) in known}
            live.update(also_live)
            if old is not None and fits and live == old.live:
                self._exchange.use(old)
            else:
                self._lay_out(weights, live, old)
            self._trainable = trainable
        pieces = iter(self._exchange.shards.pieces)
        return [list(islice(pieces, len(group["params"]))) for group in self.param_groups]

    def _lay_out(self, weights: list[Tensor], live: set[int], old: Shards | None) -> None:
        units = {row: _sharded_state.unit_of(self.storage, weights[row]) for row in live}
        new = Shards(weights, live, self._exchange.sharding, units)
        rules = [self.rule_for(group) for group in self.param_groups for _ in group["params"]]
        rows = {id(weights[row]): row for row in live}
        known = set(map(id, old.weights)) if old else set()
        broadcast_weights([w for w in weights if id(w) not in known], new.sharding.everyone)
        state: dict[Tensor, dict[str, Any]] = {}
        if old is not None:
            self._keep_precision(old)
            moved = {i: rows[id(w)] for i, w in enumerate(old.weights) if id(w) in rows}
            for row, entry in self._join_state(keep=True).items():
                if row in moved:
                    now = moved[row]
                    piece = _sharded_state.cut(self.storage, rules[now], new, now, entry)
                    state[new.pieces[now]] = piece
            for row, grad in old.join([piece.grad for piece in old.pieces]).items():
                if row in moved:
                    new.give_grad(moved[row], grad)
            new.give_unrounded({moved[i]: x for i, x in old.join_unrounded().items() if i in moved})
        self.state.clear()
        self.state.update(state)
        self._exchange.use(new)

    def _keep_precision(self, old: Shards) -> None:
        """The pieces of a weight that has just been cast to 16 bits become its master."""
        for row in old.live if self.master_weights or self.storage else ():
            if old.weights[row].itemsize < 4 <= old.pieces[row].itemsize:
                master_of(old.pieces[row], self.state[old.pieces[row]])

    def _drop_needless_masters(self) -> None:
        """Masters wait for a cast that may never come, or outlast `amp.reset()`."""
        for piece, entry in self.state.items() if not self._plans else ():
            if piece.itemsize >= 4 and MASTER in entry:
                piece.data.copy_(full_value(entry, piece))
                del entry[MASTER]

    def _join_state(self, keep: bool) -> dict[int, dict[str, Any]]:
        shards = self._exchange.shards
        return _sharded_state.join(shards, [self.state.get(x, {}) for x in shards.pieces], keep)

    def _put_in_groups(self, lists: list[list[Tensor]]) -> None:
        for group, params in zip(self.param_groups, lists):
            group["params"] = params

    def _unscale_and_check(self, inv_scale: Tensor) -> Tensor:
        """Returns the flag that skips the step, which is the same on every rank."""
        grads, device = self._gradients.settled(), home_device(self.parameters())
        found_inf = vars(self).setdefault("found_inf", torch.zeros((), device=device))
        self._unscale(inv_scale.float().reshape(()), found_inf, x=grads)
        share_flag(found_inf, [self._exchange.sharding.everyone, *_split_model.flag_groups()])
        return found_inf

    def _unscale_for_step(self, grad_scaler: Any) -> None:
        if grad_scaler not in (None, self._unscaled_for):
            self.unscale_grads(grad_scaler=grad_scaler)

    def _forget_unscaling(self) -> None:
        self._unscaled_for = None
        vars(self).pop("found_inf", None)

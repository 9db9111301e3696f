"""`combine_grad`: which of an optimizer's tensors live in flat buffers, and Ascend's getters."""

from __future__ import annotations

import warnings
from typing import Callable, List, Optional, Sequence

from torch import Tensor

from ..combine._flat import FlatBuffers
from ..combine._homes import GradHomes
from ..gradients._masters import Alias
from ..optimizers._plan import state_dtype
from ..optimizers._watch import Grads
from ._rows import Rows
from ._state import Call

Flats = List[Optional[Tensor]]
_EMPTY_KIND: Sequence[Tensor | None] = (None,)


class Combined:
    """The masters' gradients always have `homes`, since they need lasting storage in any case.

    With the profile's `combine.persistent`, backward accumulates straight into the buffers, and a
    fused optimizer's parameters and state lie in buffers of the same layout.
    """

    def __init__(self, rows: Rows, call: Call, defers: bool, ddp_owns_grads: bool) -> None:
        self._rows = rows
        self.enabled = call.options.combine_grad
        self._checks = call.options.check_combined_tensors
        self._persistent = self.enabled and call.runtime.profile.combine["persistent"]
        self._moves_model_grads = self.enabled and not ddp_owns_grads

        plain = rows.plain if self._moves_model_grads else []
        self.homes = GradHomes(rows.params, rows.trained, [*rows.mastered, *plain])
        self._half_homes = GradHomes(rows.trained, rows.trained, rows.mastered)
        # Held gradients leave the masters' unused, so they must not share a buffer with them.
        apart = defers and rows.mastered
        plain_homes = GradHomes(rows.trained, rows.trained, plain) if apart else self.homes
        self._model_homes = [self._half_homes, plain_homes] if self._moves_model_grads else []

        self._params: FlatBuffers | None = None
        self._flattened: list[int] = []
        self._alias: Alias | None = None
        self._state: dict[str, FlatBuffers] = {}
        self._exposed = False

    def model_homes(self) -> list[tuple[GradHomes, list[int]]]:
        """Where the model's gradients live: each set of homes, with the rows that it serves."""
        return list(zip(self._model_homes, (self._rows.mastered, self._rows.plain)))

    def lend(self) -> None:
        for homes in self._model_homes if self._persistent else ():
            homes.lend()

    def recall(self) -> None:
        """Follows backward. Any 16-bit gradient that arrived on its own gets a home to lend."""
        for homes in self._model_homes if self._persistent else ():
            homes.recall()
        if self._persistent and self._model_homes and self._rows.mastered:
            self._half_homes.gather(self._rows.reader.read())

    def gather_held(self) -> None:
        for homes in self._model_homes:
            if homes.rows:
                homes.gather(self._rows.reader.read())

    def zero_exposed(self) -> None:
        """A buffer that the user has been given should not go on showing cleared gradients."""
        if self._exposed:
            self.homes.zero()
            self._half_homes.zero()

    def prepare_step(self, grads: Grads, held: bool, fused: bool) -> bool:
        """Returns whether any gradient was moved."""
        if self._persistent and fused and self._housed() != self._flattened:
            self._flatten_params()
        if not self._checks:
            return False
        if self._params is not None:
            self._recombine_params()
        return not held and self._recombine_grads(grads)

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        if self._persistent and slot not in self._state:
            self._state[slot] = FlatBuffers(self._rows.params, self._flattened, state_dtype)
        return self._state.get(slot)

    def is_ready(self) -> bool:
        if not (self.enabled and self._housed()):
            when = (
                "before the first amp.scale_loss" if self.enabled else "without combine_grad=True"
            )
            warnings.warn(f"nothing is combined {when}", stacklevel=4)
        return bool(self.enabled and self._housed())

    def grads(self, grads: Grads, of_model: bool, masks: bool) -> Flats:
        """`grads` are the optimizer's, with nothing pending on them."""
        self._exposed = True
        self._recombine_grads(grads)
        first = self.homes
        if of_model and self._rows.mastered:
            first = self._half_homes
            first.gather(self._rows.reader.read())
        pick = FlatBuffers.masks if masks else FlatBuffers.spans
        return self._by_kind(pick, first.buffers, self.homes.buffers)

    def params(self, of_model: bool) -> Flats:
        if self._housed() != self._flattened:
            self._flatten_params()
        self._recombine_params()
        assert self._params is not None
        self._rows.masters.show(as_plain_tensors=True)
        return self._by_kind(FlatBuffers.spans, None if of_model else self._params, self._params)

    def _by_kind(
        self,
        pick: Callable[[FlatBuffers, Sequence[int]], list[Tensor]],
        of_mastered: FlatBuffers | None,
        of_plain: FlatBuffers,
    ) -> Flats:
        """Ascend's order: the masters' kind if there are any, then the rest; None for an empty."""
        kinds = [pick(of_plain, self._rows.plain)]
        if self._rows.mastered:
            kinds.insert(0, pick(of_mastered, self._rows.mastered) if of_mastered else [])
        return [flat for kind in kinds for flat in kind or _EMPTY_KIND]

    def _housed(self) -> list[int]:
        return self.homes.housed or [row for homes in self._model_homes for row in homes.housed]

    def _flatten_params(self) -> None:
        rows, masters = self._rows, self._rows.masters
        masters.adopt_weights()
        self._flattened, self._state = self._housed(), {}
        self._params = FlatBuffers(rows.params, self._flattened)
        self._params.move_in(rows.params)
        masters.mark_equal()
        self._alias = Alias(self._params.flats, masters.links)
        if self._persistent:
            halves = [row for row in self._flattened if rows.trained[row] is not rows.params[row]]
            FlatBuffers(rows.trained, halves).move_in(rows.trained)

    def _recombine_params(self) -> None:
        assert self._params is not None
        if not all(self._params.holds(row, self._rows.params[row]) for row in self._flattened):
            self._report("param")
            self._flatten_params()

    def _recombine_grads(self, grads: Grads) -> bool:
        strayed = self.homes.has_strays(grads)
        if strayed:
            self._report("grad")
        if strayed or not self.homes.housed:
            self.homes.gather(grads)
        return strayed

    def _report(self, kind: str) -> None:
        if self._checks:
            warnings.warn(
                f"Combined {kind} has been destroyed: a tensor was replaced, or moved out of its "
                "flat buffer. It has been combined again, and no value was lost.",
                stacklevel=2,
            )

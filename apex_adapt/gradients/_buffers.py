"""Where `.grad` lives: on the parameter itself, on a master, or in a flat buffer."""

from __future__ import annotations

from typing import Collection

from torch import Tensor

from ..combine._grad_views import GradViews
from ..combine._ranks import has_peers
from ..dispatch._router import Scale
from ._combined import Combined, CombineOptions
from ._master_grads import MasterGrads
from ._reader import Grads, any_grad
from ._rows import Rows


class GradBuffers:
    """Moves gradients between the model, where backward leaves them, and where a step reads them.

    In a block with several optimizers, `served` has the ids of the weights that an earlier one has
    too, and has already scaled or unscaled.

    Attributes:
        views: the masters' gradients always have them, since they need lasting storage anyway.
        combined: None without `combine_grad`.
    """

    def __init__(
        self,
        rows: Rows,
        shared: Collection[int],
        combine: CombineOptions | None,
        defers: bool,
        ddp_owns: bool,
    ) -> None:
        self.rows = rows
        self.master_grads = MasterGrads(rows, shared)
        plain = rows.plain if combine and not ddp_owns else []
        self.views = GradViews(rows.params, rows.weights, [*rows.mastered, *plain])
        self.combined = combine and Combined(rows, self.views, combine, defers, ddp_owns)
        self._rescale, self._unscale = Scale(), Scale()
        self._checked_layout: object = None  # of the gradients that the masters are known to fit

    def rescale(self, factor: Tensor | None, scale: Tensor, served: Collection[int]) -> None:
        """Brings the sums so far to the `scale` of the coming backward.

        The model's gradients are multiplied by `factor`. The masters' stay where they are, unless
        there are other ranks to average them with.
        """
        rows = self.rows
        if factor is not None and any_grad(rows.weights):
            self._rescale(factor, x=rows.without(rows.model_reader.read_for_writing(), served))
        if has_peers() and self.master_grads.any():
            self.master_grads.carry_into_model(scale, served)

    def unscale(
        self, factor: Tensor | None, found_inf: Tensor | None, served: Collection[int]
    ) -> Grads | None:
        """Gives the optimizer's parameters the model's gradients times `factor`.

        That is added to what a master has. Returns the model's gradients, if they stay behind.
        """
        rows, views, master_grads = self.rows, self.views, self.master_grads
        grads = rows.model_reader.read_for_writing() if rows.plain else rows.model_reader.read()
        if grads.layout is not self._checked_layout:
            rows.masters.follow_shapes()
            self._checked_layout = grads.layout
        columns = {"x": rows.without(grads, served) if served else grads}
        if views.rows:
            columns["out"] = views.fit(columns["x"])
        adds = master_grads.any()
        if adds:
            columns["addend"] = master_grads.sums()
        if rows.mastered and (views.sparse or adds):
            master_grads.split_off_sparse(columns, factor, found_inf)
        master_grads.filled = bool(rows.mastered)
        self._unscale(factor, found_inf, **columns)
        if views.rows:
            views.attach()
        if not rows.mastered:
            if views.rows:  # Free the original gradients, now that they are in the flat buffer.
                rows.reader.last = None
            return None
        if adds:
            master_grads.mark_idle_sums()
        return rows.model_reader.read() if adds or (self.combined and rows.plain) else grads

"""Adds a residual's gradient in the backward kernel of the norm that it bypasses.

In `x + f(norm(x))`, autograd sums x's two gradients in a pass of its own. Here the add hands its
share to the norm, whose kernel returns the sum. Forward and the graph stay as the model made them,
and x gets the same total, so no tensor that the model holds or hooks is any different.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ...dispatch._layer_contract import layer_ops
from ...dispatch._runtime import runtime
from .._add_norm import add_norm_backward
from .._arguments import is_transformed
from .._norm import norm_gradients
from ._recompute import NORM_NODES
from ._swap import is_autograd_compiled


def join_residual(total: Tensor) -> None:
    """Does so if `total`, which is the input of a later norm, is such a sum."""
    add: Any = total.grad_fn
    if add is None or add.name() != "AddBackward0" or is_transformed(total):
        return
    edges = add.next_functions
    for place, (branch, _) in zip((1, 0), edges):
        norm = _norm_behind(branch, edges[place])
        if norm is not None and not hasattr(norm, "backward_instead"):
            norm.backward_instead = join = _Join(norm)
            join.handle = add.register_hook(partial(join.take, place))


def _norm_behind(branch: Any, edge: tuple[Any, int]) -> Any:
    """A norm of the tensor at `edge` that `branch` leads to, and whose backward must so follow."""
    if edge[0] is None:
        return None
    oldest, nodes, seen = edge[0]._sequence_nr(), [branch], set()
    for node in nodes:
        if node is not None and node not in seen and node._sequence_nr() > oldest:
            seen.add(node)
            if node.name() in NORM_NODES and node.next_functions[0] == edge:
                saved_its_output = node.options[3]  # The kernel that adds needs the input.
                return None if saved_its_output else node
            nodes += [parent for parent, _ in node.next_functions]
    return None


def _stream_for(x: Tensor) -> Any:
    module = None if x.is_cpu else getattr(torch, x.device.type, None)
    return getattr(module, "current_stream", lambda _: None)(x.device)


class _Join:
    handle: Any  # of the add's hook

    def __init__(self, norm: Any) -> None:
        # A handle is the only way to a node's hooks, where `register_backward_hook` puts its own.
        with norm.register_hook(lambda *_: None) as handle:
            self._hooks_of_norm = handle.hooks_dict_ref
        # Each gradient with its stream. They go by backward pass, since one may be broken off.
        self._waiting: dict[int, tuple[Tensor, Any]] = {}

    def take(self, place: int, gradients: tuple[Any, ...], _: Any) -> Any:
        """The add's hook."""
        if is_autograd_compiled():
            return None  # Compiled autograd has written the sum into its graph.
        if self._hooks_of_norm() or max(self.handle.hooks_dict_ref()) != self.handle.id:
            return None  # Another hook would see the gradient that is moved, or miss it.
        dsum = gradients[place]
        if type(dsum) is not Tensor or dsum.layout is not torch.strided:
            return None
        if torch.is_grad_enabled() or is_transformed(dsum):
            return None
        if not runtime().serves_with("norm", layer_ops()["add_norm_backward"], dsum.device):
            return None
        self._waiting[_torch.current_graph_task_id()] = dsum, _stream_for(dsum)
        return tuple(None if index == place else each for index, each in enumerate(gradients))

    def __call__(self, ctx: Any, dy: Tensor | None, *of_statistics: Tensor | None) -> Any:
        """The norm's backward, or None for its own."""
        if not self._waiting or _torch.current_graph_task_id() not in self._waiting:
            return None
        dsum, its_stream = self._waiting.pop(_torch.current_graph_task_id())
        if its_stream is not None and (stream := _stream_for(dsum)) != its_stream:
            stream.wait_stream(its_stream)  # as autograd does for a gradient that it passes on
            dsum.record_stream(stream)
        if any(gradient is not None for gradient in of_statistics):
            dx, *rest = norm_gradients(ctx, dy, *of_statistics)
            return dx + dsum, *rest
        if dy is None:
            return (dsum,)
        centered, frozen = ctx.options[1], not any(ctx.needs_input_grad[1:3])
        return add_norm_backward(dy, dsum, *ctx.saved_tensors, centered, frozen)

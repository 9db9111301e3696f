"""What a backend is: a few facts about a device, and the ops that it does better than torch.

Conventions of every op:

- `tables` are on one device, and the backend has raised no objection to any of them.
- Maths runs in fp32 whatever the storage, outside autograd. A sum depends only on the values.
- `factor`, `skip` and `found_inf` are 0-d fp32 tensors, or None for 1, "go ahead" and "do not
  check". `found_inf` is set to 1 and never cleared, except by `update_scale`.
- Scalars and step counts are on the tables' device, unless the backend has `host_scalars`.
"""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ._layer_contract import LayerOps, implementation, layer_ops
from ._table import Table
from ._tracing import Tracing
from .rules import RULES, TORCH_RULE, Rule

_METHOD_OPS = (
    "scale",
    "grad_stats",
    "tensor_norms",
    "clip_factor",
    "update_scale",
    "count_steps",
    "adopt_weights",
)


def op_names() -> tuple[str, ...]:
    """The ops on gradients and weights: methods of `Backend`, and each rule that has kernels."""
    return (*_METHOD_OPS, *RULES)


class ScalePolicy(NamedTuple):
    """How a loss scale moves. A static scale has factors of 1 and an infinite window."""

    growth_factor: float
    backoff_factor: float
    window: float
    min_scale: float
    min_scale_for_bad_loss: float  # the floor while the loss itself is inf or NaN
    max_scale: float


class Backend(LayerOps, Tracing):
    """Subclass this, override some ops, and name the class in an `apex_adapt.backends` entry point.

    An op that is not overridden, or that the backend objects to, is served by `reference`.
    """

    device_type = "cpu"
    """The torch device type that this backend trains on."""

    priority = 1
    """Among profiles that match the hardware, that of the backend with the highest is chosen."""

    host_scalars = False
    """Keep the loss scale, the skip flag and the step counts on the host.

    That suits kernels that cannot skip themselves. A `factor` or a `loss` may then be in either
    place; `found_inf` stays on the device.
    """

    rules: Collection[str] = ()
    """The names of the update rules that `measure` and `update` have kernels for."""

    runs_torch_forms = False
    """Whether those two take any other rule as well, and call its `Rule.update`."""

    takes_narrow_state = False
    """Whether those two take a table with `places`, whose state is in one of `formats`."""

    def hardware(self) -> Mapping[str, object] | None:
        """The facts that a profile's `match` can test, or None if there is no such device."""
        return {}

    def unavailable(self) -> str | None:
        """Why none of the ops can run here, with the fix; None if they can."""
        return None

    def keeps_scalars_on_host(self, op: str) -> bool:
        """A backend with `host_scalars` may still have some ops that skip themselves."""
        return self.host_scalars

    def serves(self, device: torch.device) -> bool:
        return device.type == self.device_type

    def device(self) -> torch.device:
        """The device that this process should train on."""
        return torch.device(self.device_type)

    def collectives(self) -> str:
        """The device's backend for `torch.distributed`."""
        return "gloo"

    def synchronize(self, device: torch.device) -> None:
        """Waits for the work queued on `device`."""

    def read_later(self, values: Tensor) -> Callable[[bool], list[float] | None]:
        """Starts to copy a small tensor to the host.

        The result takes `wait`, and returns the values, or None if they have not arrived.
        Values that a graph is capturing are never computed for this call, and read as zeros.
        """
        result = values.tolist()
        return lambda wait: result

    def can_combine(self, tensor: Tensor) -> bool:
        """Whether a view of a flat buffer can stand in for `tensor`."""
        return True

    def storage_size(self, tensor: Tensor) -> int:
        """The elements that `tensor` takes in memory, with any padding of a private format."""
        return tensor.numel()

    def repoint(self, tensor: Tensor, flat: Tensor, offset: int) -> None:
        """Gives a tensor that `can_combine` refuses the memory from `flat[offset]` on, uncopied.

        The tensor keeps its format, and keeps `flat` alive.
        """
        raise RuntimeError(f"{type(self).__name__} cannot combine this tensor; leave it out")

    def fuses_batch_norm(self, dtype: torch.dtype) -> bool:
        """Whether torch's `batch_norm_stats` and its siblings, if the device has them, take it."""
        return True

    def saturates(self) -> bool:
        """Whether an overflow clamps and sets a status register, leaving no inf to be found."""
        return False

    def take_overflow_status(self, found_inf: Tensor) -> None:
        """Sets `found_inf` if the status register is set, and clears the register."""
        raise NotImplementedError

    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> float:
        """Under how many elements an eager layer is left to torch, whose ops cost the host less.

        `layer` is "layer_norm", "rms_norm" or "bias_act", with all its tensors of `dtype`; or
        "gated_mlp" or "gelu_mlp", which `fuse_layers` has fused, by the elements of its input.
        """
        return 0

    def objection(self, op: str, table: Table) -> str | None:
        """Why `op` cannot take `table`, or None. Asked again only when the layout changes."""
        return None

    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        """out = x * factor + addend, with the check made on the fp32 product alone.

        A table without `out` is scaled in place. `addend` is optional too, and may be `out`.
        A factor of 0 makes the product 0 even where x is inf or NaN. A factor on the host is
        never 0 for that purpose, so a backend with `host_scalars` need not look.
        """
        raise NotImplementedError

    def grad_stats(
        self,
        tables: Sequence[Table],
        order: float,
        factor: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        """Checks x * factor, and returns the norms of parts of it as a 1-D fp32 tensor.

        The backend chooses the parts. The norm of their norms is the norm of the whole.
        """
        raise NotImplementedError

    def tensor_norms(self, tables: Sequence[Table], order: float) -> Tensor:
        """The norm of each row's `x`, table after table, as a 1-D fp32 tensor."""
        raise NotImplementedError

    def clip_factor(
        self,
        partial_norms: Tensor,
        order: float,
        max_norm: float,
        factor: Tensor | None,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        """Returns the total norm, and factor * min(1, max_norm / (norm + eps))."""
        raise NotImplementedError

    def update_scale(
        self, state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor
    ) -> Tensor:
        """Advances `state`, which is [scale, 1 / scale, unskipped], and clears `found_inf`.

        Returns a new tensor beside `state`: [overflowed, the old 1 / scale, the new scale].
        """
        raise NotImplementedError

    def count_steps(self, tables: Sequence[Table], skip: Tensor | None) -> None:
        """Adds 1 to each `x`, a 0-d int32 tensor. Version counters may be left alone."""
        raise NotImplementedError

    def adopt_weights(self, tables: Sequence[Table]) -> None:
        """Copies `weight` to the master `param` wherever it is not the rounded master."""
        raise NotImplementedError

    def measure(
        self, rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
    ) -> None:
        """Writes each row's `sums`, for an `update` with the same arguments, and nothing else.

        The rows may be shards, whose sums the caller adds up between the two.
        """
        raise NotImplementedError

    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """Updates `param` and the rule's state from grad * factor. `groups` holds the options.

        `step` already counts this update, and `grad` is only read. A table with `weight` starts
        with `adopt_weights`, and ends by rounding `param` into `weight`.
        """
        raise NotImplementedError

    def measure_and_update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        """For rows that are whole tensors. Override it to interleave the two passes."""
        self.measure(rule, tables, groups, factor)
        self.update(rule, tables, groups, factor, skip)


def overrides(backend: Backend, method: str) -> bool:
    if method in RULES or method == TORCH_RULE:
        return method in backend.rules or backend.runs_torch_forms
    if method in layer_ops():
        return implementation(backend, layer_ops()[method]) is not None
    return getattr(type(backend), method) is not getattr(Backend, method)

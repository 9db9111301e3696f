"""How a backend serves the ops behind the fused layers. docs/add-a-layer.md walks through one.

Each op is declared in its layer's file in `apex_adapt/layers`, where its reference maths says what
it computes. Conventions of every op:

- It works along the last dimension; all the others together count the rows, of which there may be
  none. Tensors are on one device, and contiguous unless the op says otherwise.
- The backend allocates the results, writes only to the arguments that the schema marks, and never
  waits for a device.
- Maths runs in fp32 whatever the storage, and rounds once. A sum depends only on the values and
  the shape. Statistics and losses are fp32 and 1-D, one per row. With fp64 input, all is fp64.
- A backend that serves an op serves its `_backward` too, which a profile does not name.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ClassVar, Mapping, Sequence, TypeVar

import torch

Kernel = Callable[..., Any]
_Function = TypeVar("_Function", bound=Kernel)

ACTIVATIONS = ("relu", "sigmoid", "gelu", "exact_gelu")
"""Those of `bias_act`. `gelu` is the tanh approximation."""


class Objection(Exception):
    """Raised by a layer op that cannot take its arguments, which then go to `reference`.

    The text follows the backend's name, as in "has no kernel for torch.float64".
    """


def checking_its_tensors(kernel: _Function) -> _Function:
    """Marks a kernel that raises ValueError for a tensor that breaks the conventions.

    It is then first tried on the arguments as they come, which saves the host a pass over them.
    """
    vars(kernel)["checks_its_tensors"] = True
    return kernel


def rotary_strides(shape: Sequence[int], batch_first: bool) -> tuple[int, int, int, int]:
    """Those of `rotary`'s result: contiguous or, if `batch_first`, so with batch before tokens."""
    tokens, batch, heads, channels = shape
    row = heads * channels
    return (row, tokens * row, channels, 1) if batch_first else (batch * row, row, channels, 1)


@dataclass(frozen=True)
class LayerOp:
    """What the backends and the profiler know of an op. `layers._op.declare` explains the rest."""

    name: str
    arguments: Mapping[str, str]  # each name with its type, as torch prints it
    defaults: Mapping[str, Any]
    written: Sequence[str]
    results: Sequence[str]
    shapes: Kernel
    prepare: Kernel  # returns the arguments as the conventions promise them, or raises
    reference: Kernel
    composition: Kernel | None
    flops: int | None
    matmul: Callable[..., tuple[int, int, int]] | None

    @property
    def family(self) -> str:
        """The name by which a profile and `explain` know the op and its backward."""
        return self.name.replace("_backward", "")


_declared: dict[str, LayerOp] = {}


def add_layer_op(op: LayerOp) -> None:
    _declared[op.name] = op


def layer_ops() -> Mapping[str, LayerOp]:
    """Every op by name. Each layer adds its own when it is imported."""
    return _declared


def layer_families() -> tuple[str, ...]:
    return tuple(sorted({op.family for op in layer_ops().values()}))


class LayerOps:
    """The part of a `Backend` that serves the layers. `reference` serves what it leaves out."""

    _layer_kernels: ClassVar[dict[str, Kernel]] = {}

    row_alignment = 1
    """The bytes at whose multiples a matrix's rows should start, for its matmuls to be fast."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._layer_kernels = {}

    @classmethod
    def implements(cls, op: str) -> Callable[[_Function], _Function]:
        """A decorator that has this class, and its subclasses, serve the op named `op`.

        The function takes all the arguments of the op's schema, by position.
        """

        def register(function: _Function) -> _Function:
            cls._layer_kernels[op] = function
            return function

        return register

    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        """The function that serves `op`, or None. It is asked once per profile and device."""
        tables = (vars(base).get("_layer_kernels", {}) for base in type(self).__mro__)
        return next((table[op.name] for table in tables if op.name in table), None)

    def repeated_kernel(
        self, op: LayerOp, device: torch.device, output: Any, otherwise: Kernel
    ) -> Kernel | None:
        """A quicker kernel, if any, for arguments just like those that have led to `output`.

        It passes their tuple to `otherwise` if it cannot serve them after all.
        """
        return None

    def is_capturing(self, device: torch.device) -> bool:
        """Whether work on `device` is being recorded into a graph, so that nothing may wait."""
        return False

    def wide_matmul(self, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        """`f(a, b, out, beta)`, which sets an fp32 `out` to beta * out + a @ b for 16-bit a and b.

        It is None where the device can only do that by widening a and b.
        """
        return None

    def run_layer(self, op: LayerOp, kernel: Kernel, args: Sequence[Any]) -> Any:
        """Every layer op passes through here, where the profiler can see it."""
        return kernel(*args)


def implementation(backend: LayerOps, op: LayerOp) -> Kernel | None:
    """The backend's kernel, or else the op's own composition."""
    return backend.layer_kernel(op) or op.composition

"""What a trace holds: a few flat tables. Times are nanoseconds, from the start of the recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Tuple

FORWARD, BACKWARD, OPTIMIZER = PHASES = ("forward", "backward", "optimizer")
NO_MODULE = "(no module)"

FP16_MAX = 65504.0
FP16_NORMAL_EXPONENT = -14
LOWEST_EXPONENT, HIGHEST_EXPONENT = -48, 24
"""The span of `Gradient.histogram`. What lies beyond it is counted in the end bins."""


class Op(NamedTuple):
    """One call of an op that did work. Views and wrappers, such as `linear`, are left out."""

    name: str
    kind: str  # matmul, cast, copy, read (of a value, by the host), fused or other
    dtype: str
    shapes: str
    sizes: str  # of a matmul, as in "M=8,N=4,K=2"
    flops: int  # both come from the shapes, and are 0 where there is no formula
    bytes: int
    phase: str
    module: str  # in backward, that of the forward op
    call: str  # the outermost call that led here; in backward, that of the forward op
    labels: str  # of the enclosing "layer:" ranges, joined by colons
    stack: str  # a read's file:line; after pyprof.nvtx.init(), any op's callers, joined by commas
    sequence: int  # autograd's number for the node, or -1
    forward: int  # in backward, the index of the forward op, or -1
    thread: int
    start_ns: int
    host_ns: int
    time_ns: int  # of its kernels; without an accelerator, the host's
    wait_ns: int  # the part of `host_ns` spent waiting for the accelerator


class Kernel(NamedTuple):
    op: int
    name: str
    start_ns: int
    time_ns: int
    device: int
    stream: int
    grid: str
    block: str


class Span(NamedTuple):
    """A module's forward, a node of backward, or a range of the user's."""

    name: str
    thread: int
    start_ns: int
    host_ns: int


class Limit(NamedTuple):
    """What the device was measured to reach: FLOP/s for a dtype's matmul, or "memory" bytes/s."""

    name: str
    rate: float


class Fault(NamedTuple):
    """Where the inf or NaN of one or more iterations began."""

    kind: str
    module: str
    op: str
    phase: str
    dtype: str
    value: str  # inf or NaN
    largest_input: float  # among the op's finite inputs
    scale: float  # this and the above are from the first time
    first_iteration: int
    last_iteration: int
    iterations: int


class Scale(NamedTuple):
    """The loss scale that an iteration ran at."""

    iteration: int
    scaler: int
    scale: float
    skipped: bool


class Gradient(NamedTuple):
    """A sample of one gradient, as backward computed it: times the loss scale."""

    module: str
    tensor: str  # a parameter's name, or "output"
    dtype: str  # the narrowest that it passed through
    scale: float
    zeros: int
    histogram: Tuple[int, ...]  # noqa: UP006  # bin i is from 2**(LOWEST_EXPONENT + i) to twice that

    @property
    def underflow(self) -> float:
        """The share of the non-zero values that are below fp16's normal range; 1 if all are 0."""
        total = sum(self.histogram)
        tiny = sum(self.histogram[: FP16_NORMAL_EXPONENT - LOWEST_EXPONENT])
        return tiny / total if total else 1.0

    @property
    def mostly_underflows(self) -> bool:
        return self.dtype == "fp16" and self.underflow > 0.5

    @property
    def zero(self) -> float:
        """The share that is exactly 0, by underflow or by right."""
        return self.zeros / max(self.zeros + sum(self.histogram), 1)


@dataclass(repr=False)
class Trace:
    # From `profile`.
    device: str = ""
    steps: int = 0
    wall_ns: int = 0
    matmul_multiple: int = 1
    watched: bool = False  # `numerics` ran too, and slowed the host
    ops: list[Op] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)

    # From `numerics`.
    iterations: int = 0
    skipped: int = 0
    faults: list[Fault] = field(default_factory=list)
    scales: list[Scale] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)


NUMERICS_FIELDS = ("iterations", "skipped", "faults", "scales", "gradients")


def dtype_name(dtype: object) -> str:
    """fp16 for torch.float16, and so on."""
    name = str(dtype).replace("torch.", "")
    return name.replace("bfloat", "bf").replace("float", "fp")

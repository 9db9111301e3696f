"""How many micro-batches make up a step, and the process's one calculator of that."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Sequence

from .sizes import require


class NumMicroBatchesCalculator(ABC):
    num_micro_batches: int
    current_global_batch_size: int
    micro_batch_size: int

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    @abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None: ...


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    def __init__(
        self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int
    ) -> None:
        self.num_micro_batches = _count(global_batch_size, micro_batch_size, data_parallel_size)
        self.current_global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        """The size never changes."""


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """Grows the batch in equal steps, which are spread evenly over `ramup_samples` samples."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        growth = global_batch_size - start_batch_size
        require(
            min(start_batch_size, batch_size_increment) > 0 and min(growth, ramup_samples) >= 0,
            f"a ramp must start between 1 and the global batch size, {global_batch_size}, with a "
            f"positive increment, and last 0 samples or more; got {start_batch_size}, "
            f"{batch_size_increment} and {ramup_samples}",
        )
        require(
            growth % batch_size_increment == 0,
            f"steps of {batch_size_increment} do not lead from {start_batch_size} to "
            f"{global_batch_size}",
        )
        self.start_batch_size, self.batch_size_increment = start_batch_size, batch_size_increment
        self.ramup_samples, self.global_batch_size = ramup_samples, global_batch_size
        self.micro_batch_size, self.data_parallel_size = micro_batch_size, data_parallel_size
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        size, start, step = self.global_batch_size, self.start_batch_size, self.batch_size_increment
        if consumed_samples < self.ramup_samples:
            steps = (size - start) // step
            size = start + step * int(consumed_samples * steps // self.ramup_samples)
        self.num_micro_batches = _count(
            size, self.micro_batch_size, self.data_parallel_size, exact=consistency_check
        )
        self.current_global_batch_size = size


def _count(batch: int, micro_batch: int, replicas: int, exact: bool = True) -> int:
    require(
        min(batch, micro_batch, replicas) > 0 and not (exact and batch % (micro_batch * replicas)),
        f"the global batch size, {batch}, must be a positive multiple of the micro-batch size, "
        f"{micro_batch}, times the data-parallel size, {replicas}",
    )
    return batch // (micro_batch * replicas)


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[int | str] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> NumMicroBatchesCalculator:
    """`rampup_batch_size` is a start, an increment and samples. In apex, `rank` chose who logs."""
    sizes = global_batch_size, micro_batch_size, data_parallel_size
    if rampup_batch_size is None:
        return ConstantNumMicroBatches(*sizes)
    require(
        len(rampup_batch_size) == 3,
        f"rampup_batch_size must be a start, an increment and samples; got {rampup_batch_size}",
    )
    start, increment, samples = map(int, rampup_batch_size)
    return RampupBatchsizeNumMicroBatches(start, increment, samples, *sizes)


_calculator: NumMicroBatchesCalculator | None = None


def _use(calculator: NumMicroBatchesCalculator | None) -> None:
    global _calculator
    _calculator = calculator


_GLOBAL_NUM_MICROBATCHES_CALCULATOR = property(lambda _: _calculator, lambda _, new: _use(new))


def _current() -> NumMicroBatchesCalculator:
    if _calculator is None:
        raise AttributeError("there are no micro-batches yet. Call setup_microbatch_calculator.")
    return _calculator


def _ensure_var_is_not_initialized(var: object, name: str) -> None:
    require(var is None, f"{name} is set up already")


def setup_microbatch_calculator(*args: Any, **kwargs: Any) -> None:
    """Takes the arguments of `build_num_microbatches_calculator`, once."""
    _ensure_var_is_not_initialized(_calculator, "the micro-batch calculator")
    _reconfigure_microbatch_calculator(*args, **kwargs)


def _reconfigure_microbatch_calculator(*args: Any, **kwargs: Any) -> None:
    _use(build_num_microbatches_calculator(*args, **kwargs))


def get_num_microbatches() -> int:
    return _current().get()


def get_micro_batch_size() -> int:
    return _current().micro_batch_size


def get_current_global_batch_size() -> int:
    return _current().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    _current().update(consumed_samples, consistency_check)

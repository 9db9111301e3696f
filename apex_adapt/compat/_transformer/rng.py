"""Named random streams, so that dropout can differ between the tensor-parallel ranks."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint
from torch import Tensor

from ...dispatch import device
from .parallel_state import TENSOR

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"


def _generator() -> Any:
    """The module whose functions seed, read and write the device's random state."""
    kind = device().type
    return torch if kind == "cpu" else getattr(torch, kind)


class CudaRNGStatesTracker:
    """It serves any device. A state is replaced, and never written to."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"a random stream has the name {name!r} or the seed {seed} already")
        generator = _generator()
        default = generator.get_rng_state()
        _seed(seed)
        self.states_[name] = generator.get_rng_state()
        self.seeds_.add(seed)
        generator.set_rng_state(default)

    @contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        """Draws from that stream, and leaves the device's default one where it was."""
        if name not in self.states_:
            raise ValueError(
                f"there is no random stream {name!r}. Call model_parallel_cuda_manual_seed first, "
                "or the tracker's add."
            )
        generator = _generator()
        default = generator.get_rng_state()
        generator.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_rng_state()
            generator.set_rng_state(default)


def _seed(seed: int) -> None:
    (torch.default_generator if device().type == "cpu" else _generator()).manual_seed(seed)


_tracker = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Gives all tensor ranks one default stream, and each its own in the tracker."""
    own_seed = seed + 2718 + TENSOR.rank()
    _tracker.reset()
    _seed(seed)
    _tracker.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """torch's checkpoint, which also replays the tracker's streams.

    A bool before the function's own arguments is apex's `distribute_saved_activations`, which has
    no effect there either. Callers from before 2022 leave it out.
    """
    if args and (args[0] is None or isinstance(args[0], bool)):
        args = args[1:]
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), _Replay())
    )


class _Replay:
    """Winds the tracker back to when this was made, each time that it is entered."""

    def __init__(self) -> None:
        self._then = _tracker.get_states()

    def __enter__(self) -> None:
        self._now = _tracker.get_states()
        _tracker.set_states(self._then)

    def __exit__(self, *error: object) -> None:
        _tracker.set_states(self._now)


def init_checkpointed_activations_memory_buffer(*args: Any, **kwargs: Any) -> None:
    """apex allocates a buffer here that nothing reads."""


def reset_checkpointed_activations_memory_buffer() -> None:
    """There is no buffer to rewind."""

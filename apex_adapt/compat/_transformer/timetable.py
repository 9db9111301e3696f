"""When each stage of a pipeline computes, sends and receives.

Time is cut into ticks. In a tick a stage runs at most one pass, and then sends its result, which
the neighbour asks for in that same tick. So no send waits for a later receive, and the pipeline
cannot deadlock, whatever the collective library.
"""

from __future__ import annotations

from collections import deque
from functools import lru_cache
from typing import NamedTuple


class Pass(NamedTuple):
    """Chunk c of stage s is piece c * stages + s of the model."""

    is_forward: bool
    chunk: int
    microbatch: int


class Tick(NamedTuple):
    """One stage's part of a tick."""

    work: Pass | None
    send_to: int | None  # the stage that takes the result
    arrivals: tuple[tuple[int, Pass], ...]  # each sender, with the pass that needs what it sends


class Pipeline(NamedTuple):
    stages: int
    chunks: int
    microbatches: int
    forward_only: bool

    def warm_up(self, stage: int) -> int:
        """How many forward passes the stage runs before it starts to alternate."""
        later_stages, total = self.stages - stage - 1, self.chunks * self.microbatches
        if self.chunks == 1:
            return min(later_stages, total)
        return min(2 * later_stages + (self.chunks - 1) * self.stages, total)

    def order(self, stage: int) -> list[Pass]:
        """One forward, one backward. Each chunk in turn takes as many micro-batches as stages."""
        forwards = [
            Pass(True, chunk, microbatch)
            for start in range(0, self.microbatches, self.stages)
            for chunk in range(self.chunks)
            for microbatch in range(start, min(start + self.stages, self.microbatches))
        ]
        if self.forward_only:
            return forwards
        backwards = [Pass(False, self.chunks - 1 - x.chunk, x.microbatch) for x in forwards]
        ahead = self.warm_up(stage)
        steady = [x for pair in zip(forwards[ahead:], backwards) for x in pair]
        return forwards[:ahead] + steady + backwards[len(forwards) - ahead :]

    def neighbour(self, stage: int, work: Pass, step: int) -> tuple[int, Pass] | None:
        """The stage and the pass that follow (1) or precede (-1) this one, if there are any."""
        piece = work.chunk * self.stages + stage + (step if work.is_forward else -step)
        chunk, other = divmod(piece, self.stages)
        return (other, work._replace(chunk=chunk)) if 0 <= chunk < self.chunks else None


@lru_cache(maxsize=8)
def timetable(pipeline: Pipeline, own_stage: int) -> list[Tick]:
    """Plays the whole pipeline through, with each pass as early as its input allows."""
    queues = [deque(pipeline.order(stage)) for stage in range(pipeline.stages)]
    delivered: set[tuple[int, Pass]] = set()
    ticks = []

    def is_ready(stage: int, work: Pass) -> bool:
        return (stage, work) in delivered or not pipeline.neighbour(stage, work, -1)

    while any(queues):
        done = {
            stage: queue.popleft()
            for stage, queue in enumerate(queues)
            if queue and is_ready(stage, queue[0])
        }
        assert done, "the stages wait for each other"
        takers = {stage: pipeline.neighbour(stage, work, 1) for stage, work in done.items()}
        sent = {stage: taker for stage, taker in takers.items() if taker}
        delivered.update(sent.values())
        arrivals = tuple((stage, work) for stage, (to, work) in sent.items() if to == own_stage)
        send_to = sent[own_stage][0] if own_stage in sent else None
        ticks.append(Tick(done.get(own_stage), send_to, arrivals))
    return ticks

"""The process groups of a world that is a grid of pipeline stages, replicas and tensor shards."""

from __future__ import annotations

from typing import Any, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from ...combine._ranks import has_group, talking
from ...dispatch import _split_model
from .sizes import require

_BACKENDS = (None, "nccl", "ucc", "hccl", "gloo")


class Axis:
    """One kind of group. The rank and the size can be set by hand, even where there is no group."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.clear()

    def clear(self) -> None:
        self._group: Any = None
        self._rank: int | None = None
        self._size: int | None = None

    def create(self, rows: Tensor, backend: str | None) -> None:
        """Makes a group of the global ranks in each row."""
        if rows.numel():
            self._group, _ = dist.new_subgroups_by_enumeration(rows.tolist(), backend=backend)

    def has_this_rank(self) -> bool:
        return self._group is not None

    def group(self) -> Any:
        require(
            self.has_this_rank(),
            f"this rank is in no {self._name} group. initialize_model_parallel makes the groups.",
        )
        return self._group

    def member(self, index: int) -> int:
        """A global rank. The index wraps around."""
        members = dist.get_process_group_ranks(self.group())
        return members[index % len(members)]

    def rank(self) -> int:
        return self.group().rank() if self._rank is None else self._rank

    def size(self) -> int:
        return self.group().size() if self._size is None else self._size

    def set_rank(self, rank: int | None) -> None:
        self._rank = rank

    def set_size(self, world_size: int | None) -> None:
        self._size = world_size


_AXES = TENSOR, PIPELINE, DATA, MODEL, _AMAX, _EMBEDDING, _POSITIONS, _ENCODER, _DECODER = (
    Axis("tensor-parallel"),
    Axis("pipeline"),
    Axis("data-parallel"),
    Axis("model-parallel"),
    Axis("amax reduction"),
    Axis("embedding"),
    Axis("position embedding"),
    Axis("encoder's relative position embedding"),
    Axis("decoder's relative position embedding"),
)

_virtual_rank: int | None = None
_virtual_size: int | None = None
_split_rank: int | None = None


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Makes every group, so all ranks must call it. A backend of None is the world's.

    A global rank is (stage * replicas + replica) * shards + shard.
    """
    global _virtual_rank, _virtual_size, _split_rank
    require(has_group(), "call torch.distributed.init_process_group first")
    require(is_unitialized(), "the groups exist already. Call destroy_model_parallel first.")
    for backend in (default_backend, p2p_backend):
        require(backend in _BACKENDS, f"a backend must be one of {_BACKENDS}; got {backend!r}")
    world = dist.get_world_size()
    shards = min(tensor_model_parallel_size_, world)
    stages = min(pipeline_model_parallel_size_, world)
    if min(shards, stages) < 1 or world % (shards * stages):
        raise RuntimeError(
            f"the world size, {world}, must be a multiple of the tensor-parallel size, {shards}, "
            f"times the pipeline's size, {stages}"
        )
    chunks, split = virtual_pipeline_model_parallel_size_, pipeline_model_parallel_split_rank_
    require(chunks is None or stages > 2, f"interleaving needs over 2 stages; got {stages}")
    splits = split is not None and stages > 1
    require(not splits or split in range(stages), f"{split} is none of the {stages} stages")

    grid = torch.arange(world, device="cpu").view(stages, -1, shards)
    pipelines = grid.flatten(1).T
    first_stages = {0, split} if split and splits else {0}
    for axis, rows in {
        DATA: grid.transpose(1, 2).flatten(0, 1),
        TENSOR: grid.flatten(0, 1),
        MODEL: grid.transpose(0, 1).flatten(1),
        _AMAX: grid.flatten(1) if use_fp8_ else grid[:0],
        _EMBEDDING: pipelines[:, sorted({*first_stages, stages - 1})],
        _POSITIONS: pipelines[:, sorted(first_stages)],
        _ENCODER: pipelines[:, :split] if splits else pipelines[:, :1],
        _DECODER: pipelines[:, split:] if splits else pipelines[:, :1],
    }.items():
        axis.create(rows, default_backend)
    PIPELINE.create(pipelines, p2p_backend)
    if init_mpi_proc_group:  # Transformer Engine needs MPI to have started.
        dist.new_group(backend="mpi")
    _virtual_rank, _virtual_size, _split_rank = None if chunks is None else 0, chunks, split
    if MODEL.size() > 1:
        cut_across = TENSOR.group() if shards > 1 else None
        _split_model.declare(_split_model.SplitModel(MODEL.group(), cut_across, counts, _is_cut))


def destroy_model_parallel() -> None:
    global _virtual_rank, _virtual_size, _split_rank
    _virtual_rank = _virtual_size = _split_rank = None
    for axis in _AXES:
        axis.clear()
    _split_model.declare(None)


def _is_cut(param: Tensor) -> bool:
    return getattr(param, "tensor_model_parallel", False)


def param_is_not_tensor_parallel_duplicate(param: Tensor) -> bool:
    return _is_cut(param) or TENSOR.rank() == 0


def param_is_not_shared(param: Tensor) -> bool:
    """A trainer marks as `shared` the last stage's copy of a tied embedding."""
    return not getattr(param, "shared", False)


def counts(param: Tensor) -> bool:
    """Whether this rank is the one that adds the parameter to a norm of the whole model."""
    return param_is_not_tensor_parallel_duplicate(param) and param_is_not_shared(param)


def take_largest(values: Tensor, axes: Iterable[Axis], about: str) -> None:
    """Replaces each value by its maximum over those of the axes that exist."""
    for axis in axes:
        if axis.has_this_rank() and axis.group().size() > 1:
            with talking(about):
                dist.all_reduce(values, dist.ReduceOp.MAX, axis.group())


model_parallel_is_initialized = MODEL.has_this_rank

get_tensor_model_parallel_group = TENSOR.group
get_tensor_model_parallel_rank = TENSOR.rank
get_tensor_model_parallel_world_size = TENSOR.size
set_tensor_model_parallel_rank = TENSOR.set_rank
set_tensor_model_parallel_world_size = TENSOR.set_size

get_pipeline_model_parallel_group = PIPELINE.group
get_pipeline_model_parallel_rank = PIPELINE.rank
get_pipeline_model_parallel_world_size = PIPELINE.size
set_pipeline_model_parallel_rank = PIPELINE.set_rank
set_pipeline_model_parallel_world_size = PIPELINE.set_size

get_data_parallel_group = DATA.group
get_data_parallel_rank = DATA.rank
get_data_parallel_world_size = DATA.size

get_model_parallel_group = MODEL.group
get_amax_reduction_group = _AMAX.group
get_embedding_group = _EMBEDDING.group
get_position_embedding_group = _POSITIONS.group
get_encoder_relative_position_embedding_group = _ENCODER.group
get_decoder_relative_position_embedding_group = _DECODER.group

is_rank_in_position_embedding_group = _POSITIONS.has_this_rank
is_rank_in_encoder_relative_position_embedding_group = _ENCODER.has_this_rank
is_rank_in_decoder_relative_position_embedding_group = _DECODER.has_this_rank


def is_unitialized() -> bool:
    return not model_parallel_is_initialized()


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    """At either end of the pipeline, only the outermost chunk counts, unless `ignore_virtual`."""
    if not _EMBEDDING.has_this_rank():
        return False
    if is_pipeline_first_stage(True) or is_pipeline_last_stage(True):
        return is_pipeline_first_stage(ignore_virtual) or is_pipeline_last_stage(ignore_virtual)
    return True


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _virtual_rank


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    global _virtual_rank
    _virtual_rank = rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _virtual_size


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    global _virtual_size
    _virtual_size = size


def get_pipeline_model_parallel_split_rank() -> int | None:
    return _split_rank


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    global _split_rank
    _split_rank = pipeline_model_parallel_split_rank


def get_tensor_model_parallel_src_rank() -> int:
    return TENSOR.member(0)


def get_data_parallel_src_rank() -> int:
    return DATA.member(0)


def get_pipeline_model_parallel_first_rank() -> int:
    return PIPELINE.member(0)


def get_pipeline_model_parallel_last_rank() -> int:
    return PIPELINE.member(-1)


def get_pipeline_model_parallel_next_rank() -> int:
    return PIPELINE.member(PIPELINE.rank() + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return PIPELINE.member(PIPELINE.rank() - 1)


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    is_first_chunk = ignore_virtual or _virtual_size is None or _virtual_rank == 0
    return is_first_chunk and PIPELINE.rank() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    is_last_chunk = ignore_virtual or _virtual_size is None or _virtual_rank == _virtual_size - 1
    return is_last_chunk and PIPELINE.rank() == PIPELINE.size() - 1


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether the stage has a part of the encoder."""
    stage = PIPELINE.rank() if rank is None else rank
    return _split_rank is None or PIPELINE.size() == 1 or stage < _split_rank


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether the stage has a part of the decoder."""
    stage = PIPELINE.rank() if rank is None else rank
    return _split_rank is None or PIPELINE.size() == 1 or stage >= _split_rank


def is_pipeline_stage_at_split() -> bool:
    return is_pipeline_stage_before_split() and is_pipeline_stage_after_split(PIPELINE.rank() + 1)


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data, tensor, pipeline and virtual ranks."""
    if is_unitialized():
        return 0, 0, 0, 0
    return DATA.rank(), TENSOR.rank(), PIPELINE.rank(), _virtual_rank


__all__ = [
    name
    for name in dir()
    if name.startswith(("get_", "set_", "is_", "initialize_", "destroy_", "model_"))
]

"""Cuts sizes and tensors into equal parts."""

from __future__ import annotations

from torch import Tensor


def require(holds: object, message: str) -> None:
    """`assert`, which `python -O` would not run."""
    if not holds:
        raise AssertionError(message)


def ensure_divisibility(numerator: int, denominator: int) -> None:
    require(numerator % denominator == 0, f"{numerator} is not divisible by {denominator}")


def divide(numerator: int, denominator: int) -> int:
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def share(what: str, size: int, ranks: int) -> int:
    """One tensor rank's part of `size`."""
    require(
        size % ranks == 0,
        f"{what}, {size}, is not divisible by the {ranks} tensor-parallel parts. Pad it.",
    )
    return size // ranks


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    parts = tensor.split(divide(tensor.shape[-1], num_partitions), -1)
    return tuple(part.contiguous() for part in parts) if contiguous_split_chunks else parts


class VocabUtility:
    """The ids that a rank holds, from the first up to but not including the second."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(
        global_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        size = share("the vocabulary's size", global_vocab_size, world_size)
        return rank * size, (rank + 1) * size

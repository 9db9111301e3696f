"""`gpu_direct_storage`: a file that is one tensor's raw bytes."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import IO, Any, Iterator

import torch
from torch import Tensor

_CHUNK = 1 << 26  # the bytes that pass through the host at a time


@contextmanager
def GDSFile(filename: str, mode: str) -> Iterator[_File]:
    """The mode is "w" or "r", or "wn" or "rn" for the methods that go through the host."""
    file = _File(filename, mode)
    try:
        yield file
    finally:
        file.close()


class _File:
    """Each call starts at the file's beginning, and writing does not truncate."""

    def __init__(self, filename: str, mode: str) -> None:
        self._file: IO[bytes] | None = None
        self.open(filename, mode)

    def open(self, filename: str, mode: str) -> None:
        if mode not in ("r", "w", "rn", "wn"):
            raise RuntimeError(f"the mode must be 'r', 'w', 'rn' or 'wn'; got {mode!r}")
        flags = os.O_RDONLY if mode[0] == "r" else os.O_WRONLY | os.O_CREAT
        try:
            descriptor = os.open(filename, flags, 0o666)
        except OSError as error:
            raise RuntimeError(f"cannot open {filename}: {error.strerror}") from error
        self.close()
        self._file = os.fdopen(descriptor, f"{mode[0]}b")
        self._name, self._mode, self._flags = os.path.abspath(filename), mode, flags

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def save_data(self, tensor: Tensor) -> None:
        self._save(tensor, "w")

    def save_data_no_gds(self, tensor: Tensor) -> None:
        self._save(tensor, "wn")

    def load_data(self, tensor: Tensor) -> None:
        self._load(tensor, "r")

    def load_data_no_gds(self, tensor: Tensor) -> None:
        self._load(tensor, "rn")

    def _save(self, tensor: Tensor, mode: str) -> None:
        file, flat = self._rewound(mode), _in_memory_order(tensor)
        if direct := self._direct(flat):
            direct.save_storage((flat if _fills_storage(flat) else flat.clone()).untyped_storage())
            return
        for part, buffer, staged in _through_host(flat):
            staged.copy_(part)
            file.write(buffer)
        file.flush()

    def _load(self, tensor: Tensor, mode: str) -> None:
        file, flat = self._rewound(mode), _in_memory_order(tensor)
        size = os.fstat(file.fileno()).st_size
        if size < flat.nbytes:
            raise RuntimeError(f"{self._name} has {size} bytes, and the tensor needs {flat.nbytes}")
        if direct := self._direct(flat):
            staged = flat if _fills_storage(flat) else torch.empty_like(flat)
            direct.load_storage(staged.untyped_storage())
            flat.copy_(staged)
            return
        for part, buffer, staged in _through_host(flat):
            file.readinto(buffer)
            part.copy_(staged)

    def _rewound(self, mode: str) -> Any:
        if self._file is None or mode != self._mode:
            state = f"is open in mode {self._mode!r}" if self._file else "is closed"
            raise RuntimeError(f"this method needs mode {mode!r}, but {self._name} {state}")
        self._file.seek(0)
        return self._file

    def _direct(self, flat: Tensor) -> Any:
        """torch's direct file, or None if this device, build or file system has none."""
        driver: Any = getattr(torch, flat.device.type, None)
        if self._mode.endswith("n") or not hasattr(driver, "gds") or not flat.numel():
            return None
        try:
            direct = driver.gds.GdsFile(self._name, self._flags)
        except (OSError, RuntimeError):
            return None
        driver.synchronize(flat.device)  # cuFile is on no stream.
        return direct


def _in_memory_order(tensor: Tensor) -> Tensor:
    ordered = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not ordered.is_contiguous():
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} is not one run "
            "of memory. Pass a contiguous one."
        )
    return ordered.view(-1)


def _fills_storage(flat: Tensor) -> bool:
    return flat.nbytes == flat.untyped_storage().nbytes()


def _through_host(flat: Tensor) -> Iterator[tuple[Tensor, bytearray, Tensor]]:
    """Each part of `flat`, with a host buffer of its size, as bytes and as a tensor."""
    for part in flat.split(_CHUNK // flat.itemsize) if flat.numel() else ():
        buffer = bytearray(part.nbytes)
        yield part, buffer, torch.frombuffer(buffer, dtype=flat.dtype)

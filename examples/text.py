"""Training text: a file of the user's, or the English of Python's own language reference."""

from __future__ import annotations

import codecs
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"{path}: {error.strerror}") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None


class Windows:
    """Seeded batches of token windows, each with the tokens that follow."""

    def __init__(self, tokens: Tensor, batch_size: int, length: int, seed: int = 0) -> None:
        if len(tokens) <= length:
            raise SystemExit(f"the text has {len(tokens)} tokens; training needs over {length}")
        self._windows = tokens.unfold(0, length + 1, 1)
        self._batch_size = batch_size
        self._generator = torch.Generator().manual_seed(seed)

    def sample(self, device: torch.device) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self._windows), (self._batch_size,), generator=self._generator)
        batch = self._windows[rows].to(device).long()
        return batch[:, :-1], batch[:, 1:]

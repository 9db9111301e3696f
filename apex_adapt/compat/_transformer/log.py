"""`log_util`: the logger that clients of apex know by the name `apex`."""

from __future__ import annotations

import logging
import os


def get_transformer_logger(name: str) -> logging.Logger:
    return logging.getLogger(os.path.splitext(name)[0])


def set_logging_level(verbosity: int | str) -> None:
    logging.getLogger("apex").setLevel(verbosity)

"""The tests in this folder need the current trainers, which `.ci/trainers.sh` installs.

`.venv-trainers/bin/python -m pytest tests/trainers` runs them. Any other Python leaves them out,
and tests/test_trainers.py runs that command for it.
"""

import os
import sys
from pathlib import Path

import torch

HAS_TRAINERS = Path(sys.prefix).name == ".venv-trainers"

if HAS_TRAINERS:
    os.environ.update(HF_HUB_OFFLINE="1", APEX_ADAPT_PROFILE="cpu", CUDA_VISIBLE_DEVICES="")
    # PyPI's torchvision is built for another torch, and registers fakes for ops that it failed
    # to load.
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor x, Tensor y, float iou) -> Tensor")
else:
    collect_ignore_glob = ["*"]


def pytest_configure(config):
    if HAS_TRAINERS:
        # The libraries' warnings are not ours to fail on.
        config.addinivalue_line("filterwarnings", "default")
        config.addinivalue_line("filterwarnings", "error:::apex_adapt")

"""The tests in this folder need the current trainers, which `.ci/trainers.sh` installs.

`.venv-trainers/bin/python -m pytest tests/trainers` runs them. Any other Python leaves them out,
and tests/test_trainers.py runs that command for it.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import pytest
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


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its mixed precision and its loaders' state for the whole process."""
    yield
    if loops := sys.modules.get("tests.trainers.loops"):
        loops.forget_accelerate()


@pytest.fixture
def two_ranks(tmp_path_factory):
    from tests.parallel.world import World

    # The ranks are forked from one process, which imports the frameworks once.
    multiprocessing.set_forkserver_preload([__name__, "tests.trainers.loops"])
    world = World(2, tmp_path_factory.mktemp("world"))
    yield world
    world.close()

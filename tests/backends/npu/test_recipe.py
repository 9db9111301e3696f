"""transformers' Trainer with `with_amp`, `fuse_layers` and 8-bit state, on the simulated A2."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.backends.cuda.tools import skip_for
from tests.backends.npu.environment import TRITON, needs_torch_npu, needs_triton, simulate
from tests.training import ROOT, run_python

pytestmark = [needs_torch_npu, pytest.mark.exhaustive]

RECIPE = "-m", "tests.backends.npu.recipe"
TRAINERS_PYTHON = ROOT / ".venv-trainers/bin/python"


@pytest.fixture(scope="module")
def trainers():
    """The folder with their packages."""
    skip_for(None if TRAINERS_PYTHON.exists() else "needs the trainers: run `bash .ci/trainers.sh`")
    script = "from importlib.util import find_spec; print(find_spec('transformers').origin)"
    return Path(run_python("-c", script, python=TRAINERS_PYTHON)).parents[1]


@pytest.fixture(scope="module")
def stock(trainers, tmp_path_factory):
    output = tmp_path_factory.mktemp("stock")
    return last_line(run_python(*RECIPE, output, "stock", python=TRAINERS_PYTHON))


def last_line(output):
    return json.loads(output.splitlines()[-1])


def two_ranks():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    world = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    return [dict(world, WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank) for rank in "01"]


@pytest.mark.parametrize(
    ("how", "triton", "expected"),
    [
        ("plain", False, ["aclnnCrossEntropyLoss"]),
        pytest.param("plain", True, ["triton_update", "triton_logit_loss"], marks=needs_triton),
        ("ddp", False, ["HcclAllReduce"]),
        pytest.param("fsdp2", True, ["HcclReduceScatter", "triton_update"], marks=needs_triton),
    ],
)
def test_it_trains_as_stock_fp32_does(how, triton, expected, trainers, stock, tmp_path):
    def train(rank):
        path = f"{trainers}:{TRITON}" if triton else str(trainers)
        return simulate("a2", *RECIPE, tmp_path, how, env={**rank, "PYTHONPATH": path})

    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(train, [{}] if how == "plain" else two_ranks()))
    assert stock["loss"][-1] < 0.9 * stock["loss"][0]
    for result in map(last_line, outputs):
        assert result["loss"] == pytest.approx(stock["loss"], rel=0.01)
        assert result["grad_norm"] == pytest.approx(stock["grad_norm"], rel=0.05)
        launched = {line.split()[1] for line in result["log"]}
        assert {"aclnnRmsNorm", "aclnnRotaryPositionEmbeddingV2", *expected} <= launched

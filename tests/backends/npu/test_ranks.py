"""Two ranks on the simulated NPU, whose collectives move their data through gloo."""

import pytest

from tests.backends.npu.environment import count_passed, needs_torch_npu

pytestmark = [needs_torch_npu, pytest.mark.exhaustive]

SCHEMES = ["combine_ddp", "torch_ddp", "sync_batchnorm", "sharded", "on_npu"]
SELECTION = """not 3 and (
    never_drift and plain or converted_network or uneven_batches or under_amp_ranks and each
    or resuming_is_exact and model_first or on_npu
)"""


def test_each_scheme_trains_as_one_process_does():
    files = [f"tests/parallel/test_{name}.py" for name in SCHEMES]
    options = ["-k", " ".join(SELECTION.split())]
    assert count_passed("a2", *files, *options) >= 15


def test_the_first_generation_averages_weights_in_a_private_format():
    assert count_passed("910a", "tests/parallel/test_on_npu.py") == 6

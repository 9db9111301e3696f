"""apex.transformer's tensor-parallel layers, on two ranks of the simulated NPU."""

import pytest

from tests.backends.npu.environment import count_passed, needs_torch_npu

pytestmark = [needs_torch_npu, pytest.mark.exhaustive]


def test_the_layers_match_whole_ones():
    selection = "match_whole_ones or errors_on_every_rank"
    assert count_passed("a2", "tests/parallel/test_tensor_parallel.py", "-k", selection) >= 3

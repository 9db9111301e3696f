import pytest
import torch

pytest.importorskip("safetensors")

from tests.amp.saving import assert_saves_whole, tied_model


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_weights_in_flat_buffers_save_whole(level, tmp_path):
    """torch_npu 2.7.1 saves each name of any tied tensor apart."""
    assert_saves_whole(tied_model(level), tmp_path, torch.__version__ >= "2.8")

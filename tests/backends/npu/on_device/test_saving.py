import pytest

pytest.importorskip("safetensors")

from tests.amp.saving import assert_saves_whole, tied_model


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_weights_in_flat_buffers_save_whole(level, tmp_path):
    assert_saves_whole(tied_model(level), tmp_path)

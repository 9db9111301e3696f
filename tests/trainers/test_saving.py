"""What `state_dict()` returns saves whole, also where the weights are views of a flat buffer."""

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

from tests.amp.saving import assert_saves_whole, tied_model
from tests.training import assert_identical


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_way_of_saving_keeps_every_weight(level, combine_grad, tmp_path):
    model = tied_model(level, combine_grad=combine_grad)
    assert_saves_whole(model, tmp_path)
    Accelerator().save_model(model, tmp_path / "accelerate")
    saved, state = load_file(tmp_path / "accelerate/model.safetensors"), model.state_dict()
    assert len(saved) == len(state) - 1  # it keeps one name of a tied weight
    assert_identical(saved, {name: state[name] for name in saved})
    assert all(x.dtype is torch.float32 for x in saved.values())

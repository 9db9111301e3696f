"""Saves a trained model with a tied weight in each format, on any device."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_model
from torch import nn

import apex_adapt
from tests.training import backward, build, initialize


def tied_model(level, **options):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)).to(apex_adapt.device())
    model[1].weight = model[0].weight
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level=level, **options)
    for _ in range(2):
        optimizer.zero_grad()
        backward(sum(weight.float().sum() for weight in model.parameters()), optimizer)
        optimizer.step()
    return model


def assert_saves_whole(model, folder, torch_save_keeps_ties=True):
    expected = {name: x.cpu().clone() for name, x in model.state_dict().items()}

    def check(loaded):
        wanted = {name: expected[name] for name in loaded}
        torch.testing.assert_close(dict(loaded), wanted, rtol=0, atol=0, check_device=False)

    torch.save(model.state_dict(), folder / "model.pt")
    loaded = torch.load(folder / "model.pt", map_location="cpu", weights_only=True)
    check(loaded)
    if torch_save_keeps_ties:
        storages = {x.untyped_storage().data_ptr() for x in loaded.values()}
        assert len(storages) == len(expected) - 1
        assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()

    save_model(model, folder / "model.safetensors")
    loaded = load_file(folder / "model.safetensors")
    check(loaded)
    assert len(loaded) == len(expected) - 1

    loaded = {name: torch.zeros_like(x) for name, x in expected.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable")
        dcp.save(model.state_dict(), checkpoint_id=folder / "distributed")
        dcp.load(loaded, checkpoint_id=folder / "distributed")
    check(loaded)

"""`fuse_layers(model, loss=True)` under FSDP2 and DDP, against an unfused model on all data."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import apex_adapt
from apex_adapt import layers
from examples.tiny_llama import TinyLlama

fsdp = pytest.importorskip("torch.distributed.fsdp")
if not hasattr(fsdp, "fully_shard"):
    pytest.skip("FSDP2 needs torch 2.6", allow_module_level=True)


def model_and_tokens(rank):
    """The model, this rank's batch, and the gradients of all ranks' batches."""
    torch.manual_seed(0)
    model = TinyLlama(23, width=16, hidden=24, layers=1, heads=2).to(apex_adapt.device())
    tokens = torch.randint(23, (dist.get_world_size(), 5)).to(apex_adapt.device())
    whole = copy.deepcopy(model)
    whole(tokens, tokens).loss.backward()
    return model, tokens[rank, None], [param.grad for param in whole.parameters()]


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("head", ["in the root", "alone", "with the norm"])
def test_fsdp_gathers_the_head_for_the_fused_loss(rank, head, fuse_first):
    model, tokens, expected = model_and_tokens(rank)
    units = {"alone": [model.lm_head], "with the norm": [[model.norm, model.lm_head]]}
    if fuse_first:
        layers.fuse_layers(model, loss=True)
    for unit in (*model.blocks, *units.get(head, []), model):
        fsdp.fully_shard(unit)
    assert not layers.fuse_layers(model, loss=True).skipped
    for _ in range(2):
        output = model(tokens, tokens)
        assert output.logits is None
        (output.loss / 2).backward()
    assert_close([param.grad.full_tensor() for param in model.parameters()], expected)

    layers.unfuse_layers(model)
    assert isinstance(model, fsdp.FSDPModule)
    assert_close(model(tokens, tokens).loss, output.loss)
    assert "Fused" not in repr(model)


def test_ddp_averages_the_gradients_of_a_fused_model(rank):
    model, tokens, expected = model_and_tokens(rank)
    layers.fuse_layers(model, loss=True)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(tokens, tokens).loss.backward()
    assert_close([param.grad for param in model.parameters()], expected)


def test_fsdp_may_free_a_norms_weight_before_its_result_is_made_again(rank):
    def gradients(recompute):
        torch.manual_seed(0)
        model = TinyLlama(23, width=64, hidden=64, layers=2, heads=2).to(apex_adapt.device())
        tokens = torch.randint(23, (dist.get_world_size(), 8, 32)).to(apex_adapt.device())[rank]
        layers.fuse_layers(model, recompute=recompute)
        for unit in (model.blocks[1].mlp_norm, *model.blocks, model):
            fsdp.fully_shard(unit)
        model(tokens, tokens).loss.backward()
        return [param.grad.full_tensor() for param in model.parameters()]

    assert_close(gradients(True), gradients(False), rtol=0, atol=0)

"""The fused loss where FSDP2 casts what the head returns."""

import pytest
import torch

from apex_adapt import layers
from examples.tiny_llama import TinyLlama

fsdp = pytest.importorskip("torch.distributed.fsdp")
if not hasattr(fsdp, "fully_shard"):
    pytest.skip("FSDP2 needs torch 2.6", allow_module_level=True)


def test_a_sum_of_losses_beyond_fp16_is_not_cast_to_it(rank):
    torch.manual_seed(0)
    model = TinyLlama(23, width=16, hidden=24, layers=1, heads=2)
    with torch.no_grad():
        model.lm_head.weight.mul_(2000)
    tokens = torch.randint(23, (8, 16))
    expected = model(tokens, tokens).loss
    assert expected * 100 > torch.finfo(torch.float16).max

    layers.fuse_layers(model, loss=True)
    fsdp.fully_shard(model.lm_head, mp_policy=fsdp.MixedPrecisionPolicy(output_dtype=torch.float16))
    output = fsdp.fully_shard(model)(tokens, tokens)
    output.loss.backward()
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected)

"""Fused models of transformers under the rarer uses of backward."""

import copy

import pytest
import torch
from torch.testing import assert_close

from apex_adapt import layers

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "attn_implementation": "eager",
    "use_cache": False,
}


def both(model):
    fused = copy.deepcopy(model)
    assert layers.fuse_layers(fused).fused
    return fused, model


def test_a_vectorized_jacobian_is_the_unfused_one():
    def jacobian(model):
        def last(x):
            return model(inputs_embeds=x).last_hidden_state[0, -1, :2]

        return torch.autograd.functional.jacobian(last, embedded, vectorize=True)

    embedded = torch.randn(2, 5, 32)
    model = transformers.LlamaModel(transformers.LlamaConfig(**SIZES))
    assert_close(*map(jacobian, both(model)), rtol=1e-4, atol=1e-4)

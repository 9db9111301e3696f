"""The head's layers in transformers' models, under Accelerate's hooks, and beside TRL's own."""

import copy

import accelerate
import pytest
import torch
import transformers
from torch.testing import assert_close
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

from apex_adapt import layers


def outcome(model, **batch):
    output = model(**batch)
    return output.loss, torch.autograd.grad(output.loss, model.get_output_embeddings().weight)


@pytest.mark.parametrize("family", ["bart", "marian", "pegasus"])
def test_the_loss_of_barts_family_is_fused_with_its_bias(family):
    sizes = dict(vocab_size=61, d_model=16, encoder_layers=1, decoder_layers=1, dropout=0.0)
    widths = dict(encoder_ffn_dim=8, decoder_ffn_dim=8, pad_token_id=0, decoder_start_token_id=0)
    config = transformers.AutoConfig.for_model(family, **sizes, **widths)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    model.final_logits_bias.normal_()
    fused, tokens = copy.deepcopy(model), torch.randint(3, 61, (2, 7))
    layers.fuse_layers(fused, loss=True)
    batch = {"input_ids": tokens, "labels": tokens}
    assert fused(**batch).logits is None
    assert_close(outcome(fused, **batch), outcome(model, **batch))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_the_loss_of_a_dispatched_model_is_fused(place, tmp_path):
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=61, **sizes))
    tokens, places = torch.randint(61, (2, 7)), {"model": "cpu", "lm_head": place}
    fused = accelerate.dispatch_model(
        copy.deepcopy(model), places, offload_dir=tmp_path, force_hooks=True
    )
    assert not layers.fuse_layers(fused, loss=True).skipped
    outputs = [each(tokens, labels=tokens) for each in (fused, model)]
    assert outputs[0].logits is None
    results = [
        (output.loss, torch.autograd.grad(output.loss, each.model.norm.weight))
        for output, each in zip(outputs, (fused, model))
    ]
    assert_close(*results)


def test_log_probabilities_agree_with_trls():
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ([33, 16], [101, 16], [101])]
    labels, upstream = torch.randint(101, (33,)), tuple(torch.randn(2, 33))
    labels[::3] = torch.nn.functional.linear(*inputs).argmax(1)[::3]
    options = dict(temperature=0.7, softcap=9.0, logit_scale=0.5, entropy=True, chunk_size=8)
    ours = layers.linear_log_probs(*inputs[:2], labels, inputs[2], **options)
    log_probs, entropy, _, _, is_top1, _ = ChunkedLogProbFunction.apply(
        *inputs, labels, 0.7, 32, 9.0, 0.5
    )
    assert_close(tuple(ours), (log_probs, entropy, is_top1))
    gradients = [torch.autograd.grad(y, inputs, upstream) for y in (ours[:2], (log_probs, entropy))]
    assert_close(*gradients)

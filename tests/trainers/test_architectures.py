"""Current architectures under amp, beside the same model in fp32 with torch's AdamW."""

import copy
import functools

import diffusers
import pytest
import torch
import transformers as hf

from apex_adapt import amp, layers, optimizers
from tests.storage.narrow import through_a_file
from tests.training import assert_identical, backward, initialize

ADAM = {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1}
DECODER = dict(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    pad_token_id=0,
)


def tokens():
    x = torch.randint(1, 96, (2, 24))
    return {"input_ids": x, "labels": x}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def speech():
    return {"input_features": torch.randn(2, 8, 32), "labels": torch.randint(3, 96, (2, 6))}


def noisy_images():
    return {"sample": torch.randn(2, 3, 16, 16), "timestep": torch.tensor([997.3, 12.7])}


def causal(config, **more):
    return lambda: hf.AutoModelForCausalLM.from_config(config(**DECODER, **more))


def whisper():
    sizes = dict(layers=1, attention_heads=2, ffn_dim=64)
    config = hf.WhisperConfig(
        **{f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()},
        **dict(vocab_size=96, d_model=32, num_mel_bins=8, max_source_positions=16),
        **dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1),
    )
    return hf.WhisperForConditionalGeneration(config)


def t5():
    sizes = dict(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))


def unet():
    return diffusers.UNet2DModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )


def classifier(config, **sizes):
    return lambda: hf.AutoModelForImageClassification.from_config(config(**sizes))


ENCODER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
# Every expert is chosen, since a rounding may change which of them rank highest.
EXPERTS = dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=16)
MODELS = {
    "Llama": (causal(hf.LlamaConfig), tokens),
    "Qwen3-MoE": (causal(hf.Qwen3MoeConfig, **EXPERTS), tokens),
    "Gemma 3": (causal(hf.Gemma3TextConfig, sliding_window=8), tokens),
    "Phi-3": (causal(hf.Phi3Config, eos_token_id=2), tokens),
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=96, **ENCODER)), tokens),
    "T5": (t5, tokens),
    "Whisper": (whisper, speech),
    "U-Net": (unet, noisy_images),
    "ViT": (classifier(hf.ViTConfig, image_size=32, patch_size=8, **ENCODER), images),
    "ConvNeXt": (
        classifier(hf.ConvNextConfig, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4),
        images,
    ),
    "ResNet": (classifier(hf.ResNetConfig, hidden_sizes=[16, 32], depths=[1, 1]), images),
}


def start(name):
    """Dropout is off, since 16-bit tensors draw other masks."""
    torch.manual_seed(0)
    model = MODELS[name][0]()
    return model.train(name == "ResNet"), MODELS[name][1]()


def output_and_loss(model, batch):
    output = model(**batch)
    if "labels" in batch:
        return output.logits.float(), output.loss
    return output.sample.float(), (output.sample.float() - batch["sample"]).square().mean()


@functools.lru_cache(maxsize=None)
def in_fp32(name):
    model, batch = start(name)
    optimizer, losses = torch.optim.AdamW(model.parameters(), **ADAM), []
    output = output_and_loss(model, batch)[0].detach()
    for _ in range(4):
        optimizer.zero_grad()
        loss = output_and_loss(model, batch)[1]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return output, torch.tensor(losses)


def train(model, optimizer, batch, steps):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = output_and_loss(model, batch)[1]
        backward(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 0.005), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", MODELS)
def test_it_follows_fp32_and_resumes_exactly(name, level, dtype, error):
    def under_amp():
        model, batch = start(name)
        optimizer = optimizers.FusedAdamW(model.parameters(), **ADAM)
        return *initialize(model, optimizer, opt_level=level, half_dtype=dtype), batch

    expected_output, expected_losses = in_fp32(name)
    model, optimizer, batch = under_amp()
    output = output_and_loss(model, batch)[0]
    assert (output - expected_output).norm() <= error * expected_output.norm()

    losses = train(model, optimizer, batch, 2)
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    losses += train(model, optimizer, batch, 2)
    progress = expected_losses[0] - expected_losses[-1]
    torch.testing.assert_close(
        torch.tensor(losses), expected_losses, rtol=error / 4, atol=float(4 * error * progress)
    )
    trained = copy.deepcopy(model.state_dict())
    amp.reset()

    model, optimizer, batch = under_amp()
    for part, state in zip((model, optimizer, amp), saved):
        part.load_state_dict(state)
    assert train(model, optimizer, batch, 2) == losses[2:]
    assert_identical(model.state_dict(), trained)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kept", ["gate_proj", "embed_tokens", "lm_head", "model.norm", "layers.0"])
def test_any_part_of_a_llama_can_be_kept_in_fp32(kept, fused):
    model, batch = start("Llama")
    if fused:
        layers.fuse_layers(model.train(), loss=True)
    optimizer = optimizers.FusedAdamW(model.parameters(), **ADAM)
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16, keep_fp32=kept)
    output = model(**batch)
    backward(output.loss, optimizer)
    assert (output.logits is None) == fused
    assert output.loss.item() == pytest.approx(in_fp32("Llama")[1][0].item(), rel=0.005)

"""`fuse_layers` on the current transformers' and timm's architectures, at tiny sizes."""

import copy

import onnxruntime
import peft
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from apex_adapt import layers, optimizers, profiler
from apex_adapt.layers._fuse._sandbox import Sandbox
from benchmarks.activations import saved_widths

VOCABULARY = 61
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    initializer_range=0.2,
)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
ALL = ("Norm", "MLP", "(rotary)")

# The config's options, what must be fused besides the loss, and what is left.
FAMILIES = {
    "llama": ({}, ALL, ()),
    "qwen3": ({"head_dim": 16}, ALL, ()),
    "qwen3_moe": ({**EXPERTS, "output_router_logits": True}, ("Norm", "Experts", "(rotary)"), ()),
    "mistral": ({"sliding_window": 4}, ALL, ()),
    "gemma3_text": ({"head_dim": 16, "final_logit_softcapping": 2.0}, ALL, ()),
    "phi3": ({"partial_rotary_factor": 0.5}, ALL, ()),
    "gpt2": ({}, ("LayerNorm", "NewGELUActivation"), ()),
    "granite": ({"logits_scaling": 4.0}, ALL, ()),
    "cohere": ({}, ("Norm", "MLP"), ("CohereAttention",)),  # it rotates neighbouring channels
}


def build(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    return with_random_norms(transformers.AutoModelForCausalLM.from_config(config))


def with_random_norms(model):
    with torch.no_grad():
        for param in model.parameters():
            if param.dim() == 1:
                param.add_(0.2 * torch.randn_like(param))
    return model.train()


def fused_copy(model):
    model = copy.deepcopy(model)
    assert not layers.fuse_layers(model, loss=True).skipped
    return model


@pytest.fixture
def batch():
    """With a masked prompt, and padding."""
    tokens, mask = torch.randint(3, VOCABULARY, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[1, -2:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[0, :3] = -100
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def outcome(model, batch, **options):
    torch.manual_seed(1)  # the same dropout
    model.zero_grad()
    loss = model(**batch, **options).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def fine_tune(model, batch):
    optimizer = optimizers.FusedAdam(model.parameters(), lr=3e-3, eps=1e-5)
    for _ in range(8):
        yield outcome(model, batch)[0].item()
        optimizer.step()


def test_nothing_is_proved_again_once_a_model_has_warmed_up(batch, monkeypatch):
    """With the `kernels` package, each attention module has a rotary of its own."""
    config = transformers.LlamaConfig(**{**SIZES, "num_hidden_layers": 12})
    model = fused_copy(transformers.LlamaForCausalLM(config))
    expected = [outcome(model, batch)[0] for _ in range(3)][-1]
    monkeypatch.setattr(Sandbox, "__init__", lambda *_: pytest.fail("a trial has run"))
    assert_close(outcome(model, batch)[0], expected)


def nodes_of(loss):
    nodes = {loss.grad_fn: None}
    for node in (pending := [loss.grad_fn]):
        parents = [p for p, _ in node.next_functions if p is not None and p not in nodes]
        nodes.update(dict.fromkeys(parents))
        pending += parents
    return {"join" if hasattr(node, "backward_instead") else node.name() for node in nodes}


LARGE_CALLS = {
    "llama": {"join", "TwoProjectionsBackward", "GateAndProjectionBackward"},
    "phi3": {"join", "GateAndProjectionBackward"},
    "gpt2": {"join", "FusedBiasActBackward"},
    "bert": {"FusedBiasActBackward"},
    "vit": {"join", "FusedBiasActBackward"},
}


@pytest.mark.parametrize("family", LARGE_CALLS)
def test_a_large_batch_takes_the_fused_backward_passes(family, profile_keys):
    profile_keys(strict=True)
    if family == "vit":
        config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=4)
        model = transformers.ViTForImageClassification(config)
        batch = {"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(2, (8,))}
    else:
        config = transformers.AutoConfig.for_model(family, **SIZES, is_decoder=True)
        model = transformers.AutoModelForCausalLM.from_config(config)
        batch = dict.fromkeys(["input_ids", "labels"], torch.randint(3, VOCABULARY, (32, 16)))
    fused = copy.deepcopy(with_random_norms(model))
    layers.fuse_layers(fused)
    assert nodes_of(fused(**batch).loss) >= LARGE_CALLS[family]
    assert_close(outcome(fused, batch), outcome(model, batch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_model_fine_tunes_and_generates_as_the_unfused_does(family, batch, profile_keys):
    profile_keys(strict=True)
    model, (_, parts, left) = build(family), FAMILIES[family]
    fused = copy.deepcopy(model)
    report = layers.fuse_layers(fused, loss=True)
    assert [part for part in parts if part not in str(report).splitlines()[0]] == []
    assert {reason.split()[0] for reason in report.skipped.values()} == set(left)
    assert fused(**batch).logits is None
    assert_close(outcome(fused, batch), outcome(model, batch), rtol=1e-4, atol=1e-5)

    expected = list(fine_tune(model, batch))
    assert list(fine_tune(fused, batch)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] - 0.1
    prompt = batch["input_ids"][:, :4]
    texts = [each.eval().generate(prompt, max_new_tokens=4) for each in (fused, model)]
    assert torch.equal(*texts)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": torch.arange(18).view(2, 9), "ignore_index": 4},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_models_own_keywords_keep_their_meaning(options, batch):
    model = build("llama")
    fused = fused_copy(model)
    assert_close(outcome(fused, batch, **options), outcome(model, batch, **options))
    assert fused(**batch, **options).keys() == model(**batch, **options).keys()
    assert fused(**batch, **options, return_dict=False)[1] is None


def test_gradient_checkpointing_and_autocast_work(batch):
    model = build("qwen3")
    fused = fused_copy(model)
    fused.gradient_checkpointing_enable()
    assert_close(outcome(fused, batch), outcome(model, batch))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(outcome(fused, batch), outcome(model, batch), rtol=0.02, atol=0.02)


def test_a_fused_llama_compiles_to_one_graph(batch):
    model = fused_copy(build("gemma3_text"))
    expected = outcome(model, batch, use_cache=False)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_close(outcome(model, batch, use_cache=False), expected)
    assert model(**batch, use_cache=False).logits is None


def with_lora(model, targets):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, lora_dropout=0.3
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora_trains_in_a_fused_model(fuse_first, batch):
    model = build("llama")
    fused = with_lora(fused_copy(model) if fuse_first else copy.deepcopy(model), "all-linear")
    assert not layers.fuse_layers(fused, loss=True).skipped
    assert fused(**batch).logits is None
    assert_close(outcome(fused, batch), outcome(with_lora(model, "all-linear"), batch))


def test_an_adapter_on_the_head_is_not_lost(batch):
    model = build("llama")
    fused, model = with_lora(fused_copy(model), ["lm_head"]), with_lora(model, ["lm_head"])
    with pytest.warns(UserWarning, match="lm_head was replaced or wrapped"):
        assert_close(outcome(fused, batch), outcome(model, batch))
    assert "head that is a peft" in str(layers.fuse_layers(model, loss=True))


def test_a_fused_model_is_saved_as_its_own_architecture(batch, tmp_path):
    model = fused_copy(build("llama")).eval()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_close(loaded(**batch).logits, model(**batch).logits)


def test_qwen35s_norm_is_fused():
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

    norm, x = with_random_norms(Qwen3_5RMSNorm(8)), torch.randn(3, 8)
    expected = norm(x)
    assert layers.fuse_layers(norm).fused
    assert_close(norm(x), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", dict(img_size=32, depth=2)),
        ("convnext_atto", dict(depths=(1, 1, 1, 1))),
        ("convnext_tiny", dict(depths=(1, 1, 1, 1), dims=(8, 16, 24, 32))),
        ("eva02_tiny_patch14_224", dict(img_size=28, depth=1)),
    ],
)
def test_every_norm_of_a_vision_model_is_fused(name, options, profile_keys):
    def result(model):
        scores = model(images)
        return scores, torch.autograd.grad(scores.square().sum(), list(model.parameters()))

    profile_keys(strict=True)
    model = with_random_norms(timm.create_model(name, num_classes=3, **options))
    images = torch.randn(2, 3, *[options.get("img_size", 32)] * 2)
    expected, report = result(model), layers.fuse_layers(model)
    norms = {name for name, each in model.named_modules() if isinstance(each, nn.LayerNorm)}
    assert norms <= set(report.fused)
    assert not report.skipped
    assert_close(result(model), expected, rtol=1e-3, atol=1e-4)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens).logits


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_fused_model_exports_to_onnx(dynamo, tmp_path):
    from examples.tiny_llama import TinyLlama

    model, tokens = Logits(TinyLlama(23, 8, 12, layers=1, heads=2)).eval(), torch.arange(6)[None]
    model.model.norm = nn.LayerNorm(8)
    expected = model(tokens)
    layers.fuse_layers(model, loss=True)
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (tokens,), path, input_names=["tokens"], dynamo=dynamo)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"tokens": tokens.numpy()})
    assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_model_that_was_loaded_with_a_device_map_is_fused(place, batch, tmp_path, profile_keys):
    profile_keys(strict=True)
    model = build("llama").eval()
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "lm_head"), "cpu")
    places.update({"model.layers.0": place, "model.layers.1": "disk", "model.norm": place})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    report = layers.fuse_layers(loaded)
    assert report == layers.fuse_layers(copy.deepcopy(model))
    with torch.profiler.profile() as profiler:
        assert_close(loaded(**batch).logits, model(**batch).logits)
    assert sum(event.name == "FusedNorm" for event in profiler.events()) == 5
    layers.unfuse_layers(loaded)
    assert_close(loaded(**batch).logits, model(**batch).logits, rtol=0, atol=0)


def test_lora_keeps_28_widths_of_bytes_for_a_token_in_a_layer_of_llama_3():
    assert 26 < saved_widths("LoRA", tokens=32) <= 28


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "qwen3_moe"])
def test_making_results_again_changes_no_bit_with_adapters_and_dropout(family, profile_keys):
    def outcome_and_kernels(recompute):
        model = copy.deepcopy(plain)
        layers.fuse_layers(model, recompute=recompute)
        with profiler.profile(nn.Identity()) as report:
            result = outcome(model, {"input_ids": tokens, "labels": tokens})
        return result, sum(
            op.name in ("apex_adapt::norm", "apex_adapt::gated") for op in report.ops
        )

    profile_keys(strict=True)
    plain, tokens = build(family), torch.randint(3, VOCABULARY, (16, 32))
    if family == "llama":
        plain = with_lora(plain, "all-linear").requires_grad_()
    (ours, more), (expected, fewer) = map(outcome_and_kernels, (True, False))
    assert_close(ours, expected, rtol=0, atol=0)
    assert more >= fewer + 4

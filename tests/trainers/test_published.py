"""Published checkpoints under amp's defaults, beside fp32 and stock torch in 16 bits."""

import copy
import os

import huggingface_hub
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from apex_adapt import amp
from tests.training import assert_identical

SMOL = "HuggingFaceTB/SmolLM2-135M"
SENTENCE = "Translate to German: The house is wonderful."


@pytest.fixture(scope="module", autouse=True)
def online():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield


def t5(dtype):
    name = "google/flan-t5-small"
    tokenize = hf.AutoTokenizer.from_pretrained(name)
    batch = tokenize(SENTENCE, text_target="Das Haus ist wunderbar.", return_tensors="pt")
    return hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype), dict(batch)


def whisper(dtype):
    """It listens to one second, not thirty."""
    name = "openai/whisper-tiny"
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype)
    encoder, model.config.max_source_positions = model.model.encoder, 50
    encoder.config.max_source_positions = 50
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50])
    tone = torch.linspace(0, 60, 16000).square().sin().numpy()
    extract = hf.AutoFeatureExtractor.from_pretrained(name)
    features = extract(tone, sampling_rate=16000, return_tensors="pt").input_features[..., :100]
    return model, {"input_features": features, "labels": torch.tensor([[50259, 50359, 440, 1782]])}


def smol(dtype, **options):
    tokens = hf.AutoTokenizer.from_pretrained(SMOL)(SENTENCE, return_tensors="pt").input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype, **options)
    return model, {"input_ids": tokens, "labels": tokens}


def smol_qlora(dtype):
    pytest.importorskip("bitsandbytes")
    half = torch.bfloat16 if dtype == "auto" else dtype
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=half,
        bnb_4bit_quant_storage=half,
    )
    model, batch = smol(dtype, quantization_config=config, device_map="cpu", num_hidden_layers=4)
    torch.manual_seed(0)
    return peft.get_peft_model(model.train(), peft.LoraConfig(target_modules="all-linear")), batch


def resnet(dtype):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    batch = {"x": F.interpolate(images, 64, mode="bilinear"), "labels": torch.tensor([3, 7])}
    return model if dtype == "auto" else model.to(dtype), batch


# Each with the dtype that amp should choose.
MODELS = {
    "flan-t5-small": (t5, torch.float16),
    "whisper-tiny": (whisper, torch.float16),
    "SmolLM2": (smol, torch.bfloat16),
    "SmolLM2-QLoRA": (smol_qlora, torch.bfloat16),
    "resnet18": (resnet, torch.float16),
}


def load(name, dtype="auto"):
    """Dropout is off, since 16-bit tensors draw other masks."""
    try:
        model, batch = MODELS[name][0](dtype)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot fetch {name}: {error}")
    for module in model.modules():  # bitsandbytes repacks a layer for good if it is in eval mode
        module.training = "4bit" in type(module).__name__
    return model, batch


def run(model, batch):
    logits = (model(batch["x"]) if "x" in batch else model(**batch).logits).float()
    labels = batch["labels"]
    if labels is batch.get("input_ids"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    return logits.log_softmax(-1), F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def outputs_and_update(model, batch, **options):
    """A sample of the first update that is not skipped, which is too small for 16-bit weights."""

    def sample():
        return torch.cat([x.detach().flatten()[::97] for x in amp.master_params(optimizer)]).float()

    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1e-3)
    amp.initialize(model, optimizer, verbosity=0, **options)
    start = sample()
    for _ in range(16):
        optimizer.zero_grad()
        outputs, loss = run(model, batch)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        if (update := sample() - start).any():
            break
    return outputs.detach(), update


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    """The published model, fp32's results, and the stock ways' errors by their weights' dtype."""
    name, half = request.param, MODELS[request.param][1]
    model, batch = load(name, torch.float32)
    halved = {key: x.to(half) if x.is_floating_point() else x for key, x in batch.items()}
    with torch.no_grad():
        stock = {half: run(load(name, half)[0], halved)[0]}
        with torch.autocast("cpu", half):
            stock[torch.float32] = run(model, batch)[0]
    outputs, update = outputs_and_update(model, batch, enabled=False)
    amp.reset()
    errors = {dtype: (x - outputs).norm().nan_to_num(torch.inf) for dtype, x in stock.items()}
    return *load(name), half, outputs, update, errors


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_is_as_close_to_fp32_as_stock_torch(case, level):
    """O1 is held to the best stock way, and O2 to the best whose activations are 16-bit too."""
    published, batch, half, expected, expected_update, stock_errors = case
    model = copy.deepcopy(published)
    outputs, update = outputs_and_update(model, batch, opt_level=level)
    assert amp._amp_state.opt_properties.half_dtype is half
    stock_error = min(stock_errors.values()) if level == "O1" else stock_errors[half]
    assert (outputs - expected).norm() <= 1.5 * stock_error
    allowed = 0.1 if half is torch.float16 else 0.2
    assert (update - expected_update).norm() <= allowed * expected_update.norm()


def test_whisper_generates_and_resnet_gives_its_features_at_o2():
    (speech, sounds), (vision, images) = load("whisper-tiny"), load("resnet18")

    @torch.no_grad()
    def results():
        tokens = speech.generate(sounds["input_features"], language="en", max_new_tokens=3)
        return tokens, vision.forward_head(vision.forward_features(images["x"]).float()).float()

    expected = results()
    amp.initialize([speech, vision], opt_level="O2", verbosity=0)
    torch.testing.assert_close(results(), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (timm.utils.ModelEmaV2, {}),
        (timm.utils.ModelEmaV3, {}),
        (timm.utils.ModelEmaV3, {"exclude_buffers": True}),
        (timm.utils.ModelEmaV3, {"foreach": False}),
    ],
)
def test_timms_average_follows(version, options):
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    optimizer = torch.optim.SGD(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16, verbosity=0)
    average, start = version(model, decay=0.999, **options), model.state_dict()["0.weight"].clone()
    model[0].weight.data.mul_(1.5)
    for _ in range(100):
        average.update(model)
    moved = (average.module[0].weight - start).norm() / (model[0].weight - start).norm()
    assert moved.item() == pytest.approx(1 - 0.999**100, rel=0.02)


def test_save_pretrained_keeps_the_masters(tmp_path):
    sizes = dict(vocab_size=32, n_embd=8, n_layer=1, n_head=2)
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
    expected = copy.deepcopy(model.state_dict())
    amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2", verbosity=0)
    for index, saved in enumerate([model, copy.deepcopy(model)]):
        saved.save_pretrained(tmp_path / str(index))
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / str(index))
        assert_identical(loaded.state_dict(), expected)
    amp.reset()
    assert "save_pretrained" not in vars(model)

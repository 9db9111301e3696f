"""`fuse_layers` on published models. The weights come from the Hugging Face hub."""

import copy
import os

import pytest
import torch

from apex_adapt import layers, optimizers

if os.environ.get("CI"):
    import transformers
else:
    transformers = pytest.importorskip("transformers")

TEXT = [
    "The ferry leaves the harbour at dawn, and comes back when the tide has turned.",
    "A small bakery on the corner sells rye bread, plum cake and very strong coffee.",
]


def pretrained(kind, name):
    try:
        model = getattr(transformers, kind).from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot fetch {name}: {error}")


def losses(model, tokens):
    torch.manual_seed(0)  # the same dropout
    optimizer = optimizers.FusedAdam(model.train().parameters(), lr=1e-4)
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.filterwarnings("default")  # the hub's client warns about its own settings
@pytest.mark.parametrize(
    ("kind", "name", "norms"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2", "13 LayerNorm"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small", "32 T5LayerNorm"),
    ],
    ids=["distilgpt2", "t5-small"],
)
def test_a_fine_tune_has_the_same_losses_with_fused_layers(kind, name, norms, profile_keys):
    profile_keys(strict=True)
    model, tokenizer = pretrained(kind, name)
    tokens = torch.tensor([tokenizer(line).input_ids[:16] for line in TEXT])
    expected = list(losses(copy.deepcopy(model), tokens))
    assert norms in str(layers.fuse_layers(model, loss=True))
    assert model.train()(tokens, labels=tokens).logits is None
    assert list(losses(model, tokens)) == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0]


def test_t5_in_float16_keeps_working_with_its_float32_residual():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=2)
    model = transformers.T5ForConditionalGeneration(config).half().eval()
    for name, module in model.named_modules():
        if name.endswith(".wo"):  # as `from_pretrained` keeps them
            module.float()
    tokens = torch.arange(12).view(2, 6)
    expected = model(tokens, decoder_input_ids=tokens).logits
    layers.fuse_layers(model)
    actual = model(tokens, decoder_input_ids=tokens).logits
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03)

"""`fuse_layers` on transformers' mixtures of experts, against each model's own loop."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from apex_adapt import amp, layers
from tests.layers.test_projections import other_data

SIZES = dict(
    vocab_size=61,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    initializer_range=0.2,
    pad_token_id=0,
)
FAMILIES = {
    "qwen3_moe": dict(num_experts=24, moe_intermediate_size=16, output_router_logits=True),
    "qwen2_moe": dict(num_experts=4, moe_intermediate_size=8, shared_expert_intermediate_size=8),
    "mixtral": dict(num_local_experts=4, hidden_act="gelu"),
    "olmoe": dict(num_experts=4, hidden_act="gelu_pytorch_tanh"),
}
TOKENS = torch.arange(3, 13).view(2, 5)


def build(family, implementation=None):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    torch.manual_seed(0)
    build = transformers.AutoModelForCausalLM.from_config
    return build(config, experts_implementation=implementation).train()


def outcome(model):
    """The loss and the gradients, and whether our layer ran."""
    with torch.profiler.profile() as recording:
        loss = model(TOKENS, labels=TOKENS).loss
    trained = [param for param in model.parameters() if param.requires_grad]
    is_ours = any(event.name == "FusedMixture" for event in recording.events())
    return (loss, torch.autograd.grad(loss, trained)), is_ours


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_experts_agree_with_the_models_own_loop(family, profile_keys):
    profile_keys(strict=True)
    model = build(family)
    layers.fuse_layers(model)
    actual, is_ours = outcome(model)
    assert is_ours
    assert_close(actual, outcome(build(family, "eager"))[0], rtol=1e-4, atol=1e-5)


def test_the_config_is_left_alone_and_its_choice_is_followed():
    model = build("mixtral", "grouped_mm")
    sibling = type(model)(model.config)
    layers.fuse_layers(model)
    assert [outcome(each)[1] for each in (model, sibling)] == [True, False]
    assert model.model.layers[0].mlp.experts.config is model.config
    assert model.config._experts_implementation == "grouped_mm"
    assert outcome(pickle.loads(pickle.dumps(model)))[1]
    for implementation, is_ours in [("eager", False), ("batched_mm", False), ("grouped_mm", True)]:
        model.set_experts_implementation(implementation)
        assert outcome(model)[1] == is_ours
    layers.unfuse_layers(model)
    assert not outcome(model)[1]


def test_what_a_subclass_does_round_its_experts_stays():
    model = build("mixtral")
    experts = model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts.__class__ = Doubled
    expected, _ = outcome(model)
    layers.fuse_layers(model)
    assert_close(outcome(model), (expected, True), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fuse_first", [True, False])
def test_lora_on_the_experts_matrices_applies(fuse_first):
    def with_lora(model):
        torch.manual_seed(1)
        matrices = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            target_modules=[], target_parameters=matrices, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    model = build("mixtral")
    fused = copy.deepcopy(model)
    if fuse_first:
        layers.fuse_layers(fused)
    fused = with_lora(fused)
    layers.fuse_layers(fused)
    expected, _ = outcome(with_lora(model))
    for _ in range(2):
        assert_close(outcome(fused), (expected, True), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fuse", [True, False])
def test_at_o1_experts_multiply_in_16_bits(fuse):
    model = build("mixtral")
    if fuse:
        layers.fuse_layers(model)
    amp.initialize(model, opt_level="O1", half_dtype=torch.bfloat16, verbosity=0)
    with torch.profiler.profile(record_shapes=True) as recording:
        model(TOKENS, labels=TOKENS).loss.backward()
    products = [event for event in recording.events() if event.name == "aten::_grouped_mm"]
    innermost = [e for e in products if all(child.name != e.name for child in e.cpu_children)]
    assert {event.input_dtypes[1] for event in innermost} == {"c10::BFloat16"}


def test_experts_whose_data_is_replaced_before_backward_have_the_unfused_gradients():
    def gradients(model):
        with other_data(model.model.layers[0].mlp):
            loss = model(TOKENS, labels=TOKENS).loss
        return torch.autograd.grad(loss, [*model.model.layers.parameters()])

    plain, fused = build("mixtral"), build("mixtral")
    layers.fuse_layers(fused)
    assert_close(gradients(fused), gradients(plain), rtol=1e-4, atol=1e-5)

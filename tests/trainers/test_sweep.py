"""A seeded sample of transformers' language models, shrunk, at O2 beside fp32 and `.bfloat16()`.

`--exhaustive` runs them all.
"""

import copy
import random
import re

import pytest
import torch
import transformers as hf
from transformers.models.auto import modeling_auto

from apex_adapt import amp
from tests.training import backward, initialize

FACTORIES = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM),
    **dict.fromkeys(
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForSeq2SeqLM
    ),
}
# `tiny` cannot shrink these, or torch alone cannot run them on tokens or after `.bfloat16()`.
LEFT_OUT = """
    axk1 bailing_hybrid bamba blt cohere_compass_text dbrx deepseek_v2 dory dots1 dots3_note
    dots3_note_text encoder-decoder ernie4_5_moe falcon_h1 gemma3n gemma3n_text gemma4
    gemma4_assistant gemma4_text gemma4_unified gemma4_unified_assistant gemma4_unified_text git
    gpt_neo granite_speech granite_speech_plus granitemoehybrid hunyuan_v1_dense hunyuan_v1_moe
    inkling2_loop_text inkling2_text kimi_linear kolibri1_1 laguna lfm2_moe longcat_flash mamba2
    ministral musicgen musicgen_melody nemo_speechlm nemotron phi4_multimodal qwen4 qwen4_exp
    qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma reformer vibevoice_asr
    voxtral_realtime xlm xlnet xlstm xmod youtu zamba zamba2 zaya
"""
NAMES = sorted(FACTORIES.keys() - LEFT_OUT.split())
# These declare fp32 parts, or add a table of positions that they rebuild for a longer input.
CHOSEN = ["deepseek_v3", "gpt_oss", "m2m_100", "t5", "xglm"]
SAMPLE = {*CHOSEN, *random.Random(0).sample(NAMES, 16)}

# The first pattern that matches a config's key gives its size.
SIZES = {
    r".*token_id": 1,
    r".*vocab_size": 96,
    r".*(n_groups?|topk_group|first_k_dense_replace)": 1,
    r".*(_layers?|experts_per_tok)": 2,
    r".*(_heads?|_experts)": 4,
    r"qk_(n|r)ope_head_dim|rotary_dim": 4,
    r".*head_dim|d_kv": 8,
    r".*(intermediate_size|ffn_dim|lora_rank)|d_ff|n_inner": 16,
    r"hidden_size|d_model|n_embd|embedding_size|word_embed_proj_dim": 32,
}


def shrunk(values):
    result = dict(values)
    for key, value in values.items():
        size = next(
            (size for pattern, size in SIZES.items() if re.fullmatch(pattern, str(key))), None
        )
        if isinstance(value, dict):
            result[key] = shrunk(value)
        elif size and type(value) is int:
            result[key] = size
        elif key in ("layer_types", "mlp_layer_types") and value:
            result[key] = [value[0], value[-1]]
    return result


def tiny(name):
    default = hf.AutoConfig.for_model(name)
    values = {**shrunk(default.to_dict()), "decoder_start_token_id": 1, "use_cache": False}
    if name in ("m2m_100", "xglm"):
        values["max_position_embeddings"] = 4
    if name == "deepseek_v3":
        values["head_dim"] = 4
    config = type(default).from_dict(values)
    with torch.device("meta"):
        assert FACTORIES[name].from_config(copy.deepcopy(config)).num_parameters() <= 5e6
    return FACTORIES[name].from_config(config, dtype=torch.float32).eval()


def loss_of(model):
    tokens = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))
    return model(input_ids=tokens, labels=tokens).loss


def results(loss, weights):
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in weights]
    return loss.detach().float(), torch.cat([grad.flatten().float() for grad in grads])


def stock(model):
    loss = loss_of(model)
    loss.backward()
    return results(loss, model.parameters())


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in SAMPLE else pytest.mark.exhaustive) for x in NAMES],
)
def test_o2_is_about_as_close_to_fp32_as_a_plain_conversion(name):
    """Rounding can flip a router's choice, on either side. A fault would show with each seed."""
    assert any(is_as_close(name, seed) for seed in range(3))


def is_as_close(name, seed):
    torch.manual_seed(seed)
    model = tiny(name)
    exact, converted = stock(copy.deepcopy(model)), stock(copy.deepcopy(model).bfloat16())
    optimizer = torch.optim.SGD(model.parameters())
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    loss = loss_of(model)
    backward(loss, optimizer)
    for ours, theirs, expected in zip(
        results(loss, amp.master_params(optimizer)), converted, exact
    ):
        allowed = max(3 * (theirs - expected).norm(), 0.01 * expected.norm())
        if not (ours - expected).norm() <= allowed:
            return False
    return True

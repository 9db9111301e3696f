from collections import Counter

import torch
import transformers

from apex_adapt import profiler


def test_each_layer_is_charged_for_its_call_of_the_shared_rotary_function():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=3, **sizes)
    model = transformers.LlamaModel(config)
    with profiler.profile(model) as report:
        model(torch.ones(1, 4, dtype=torch.long)).last_hidden_state.sum().backward()
    for phase in ("forward", "backward"):
        rotations = (op for op in report.ops if op.name == "aten::neg" and op.phase == phase)
        charged = Counter(op.module for op in rotations if "self_attn" in op.module)
        assert charged == {f"layers.{index}.self_attn": 2 for index in range(3)}

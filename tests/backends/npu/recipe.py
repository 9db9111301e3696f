"""The recipe of docs/ascend.md on a tiny Llama, which prints its losses and what it launched.

The arguments are an output folder, and how to train:
`stock` in fp32 on the CPU, or `plain`, `ddp` or `fsdp2` on the simulated NPU.
"""

import json
import os
import sys
from contextlib import nullcontext

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from apex_adapt import layers
from apex_adapt.integrations.transformers import with_amp
from tests.backends.npu import simulator

output, how = sys.argv[1:]
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
tokens = torch.arange(4 * 16).view(4, 16)
args = TrainingArguments(
    output,
    per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=3,
    learning_rate=1e-2,
    logging_steps=1,
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=how == "stock",
    **({"fsdp": "full_shard", "fsdp_config": {"version": 2}} if how == "fsdp2" else {}),
)
if how != "stock":
    print(layers.fuse_layers(model, loss=True))
trainer = Trainer(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in tokens])
if how != "stock":
    level = "O1" if how == "fsdp2" else "O2"
    with_amp(trainer, opt_level=level, half_dtype=torch.bfloat16, storage="8bit")

with simulator.device.recording() if simulator.device else nullcontext([]) as log:
    trainer.train()
steps = [step for step in trainer.state.log_history if "loss" in step]
figures = {name: [step[name] for step in steps] for name in ("loss", "grad_norm")}
print(json.dumps({**figures, "log": sorted(set(log))}))

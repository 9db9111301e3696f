"""Fine-tunes distilgpt2 in mixed precision. It needs `pip install ".[examples]"`."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import apex_adapt
from apex_adapt import amp, optimizers

from .text import Windows, read_text
from .tiny_lm import next_token_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to train on")
    parser.add_argument("--opt-level", choices=["O0", "O1", "O2"], default="O2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to save the model")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(args.data), verbose=False).input_ids)
    split = len(tokens) * 9 // 10
    data = Windows(tokens[:split], batch_size=4, length=64)
    device = apex_adapt.device()
    held_out = Windows(tokens[split:], batch_size=16, length=64).sample(device)

    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    optimizer = optimizers.FusedAdam(model.parameters(), lr=1e-4, weight_decay=0.01)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=args.opt_level, dynamic_init_scale=2**12
    )

    @torch.no_grad()
    def held_out_loss() -> float:
        x, y = held_out
        return next_token_loss(model.eval()(x, use_cache=False).logits, y).item()

    print(f"held-out loss before: {held_out_loss():.3f}")
    model.train()
    for step in range(1, args.steps + 1):
        x, y = data.sample(device)
        optimizer.zero_grad()
        loss = next_token_loss(model(x, use_cache=False).logits, y)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        norm = optimizer.clip_optimizer_grad_norm_fused(1.0)
        optimizer.step()
        print(f"step {step:3}  loss {loss.item():.3f}  grad norm {norm.item():.2f}", flush=True)
    print(f"held-out loss after: {held_out_loss():.3f}")

    if args.output:
        amp.reset()  # the model is an ordinary fp32 one again, holding the master weights
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()

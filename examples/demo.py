"""Trains a small language model, then compares a step's time and memory with stock PyTorch's."""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import time
from functools import partial
from pathlib import Path

import torch

import apex_adapt
from apex_adapt import amp, layers, optimizers
from benchmarks import training

from .text import Windows, read_text
from .tiny_llama import TinyLlama
from .tiny_lm import TinyLM, as_bytes, next_token_loss


def train(data: Windows, opt_level: str, seconds: float, steps: int | None) -> None:
    device = apex_adapt.device()
    model = TinyLM().to(device)
    layers.fuse_layers(model)
    optimizer = optimizers.FusedAdam(model.parameters(), lr=2e-3, weight_decay=0.01)
    model, optimizer = amp.initialize(model, optimizer, opt_level=opt_level, combine_grad=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=30)

    start, losses = time.perf_counter(), []
    for step in itertools.count(1):
        x, y = data.sample(device)
        optimizer.zero_grad()
        loss = next_token_loss(model(x), y)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.clip_optimizer_grad_norm_fused(1.0)
        optimizer.step()
        warmup.step()

        losses.append(loss.item())
        elapsed = time.perf_counter() - start
        done = step >= steps if steps else elapsed >= seconds
        if step == 1 or step % 25 == 0 or done:
            print(
                f"step {step:4}  loss {statistics.mean(losses):.3f}  "
                f"loss scale {amp.get_loss_scale():g}  {elapsed:4.0f} s",
                flush=True,
            )
            losses.clear()
        if done:
            break


def llama(shape: training.Shape) -> TinyLlama:
    return TinyLlama(shape.vocabulary, shape.width, shape.hidden, shape.layers, shape.heads)


def compare() -> None:
    shape = training.SMOLLM2
    # Many CPUs cannot multiply bf16 matrices, and stock PyTorch is then at its best in fp32.
    autocast = apex_adapt.device().type != "cpu"
    precision = "bf16 autocast" if autocast else "fp32"
    recipes: dict[str, training.Recipe] = {
        f"stock PyTorch, {precision}": partial(training.stock, autocast=autocast),
        f"apex-adapt, {precision}": partial(training.ours, autocast=autocast),
        "apex-adapt, bf16 and 8-bit state": training.ours_compact,
    }
    print(
        f"\nA step of a Llama with SmolLM2-135M's widths and depth, on {shape.batch[1]:,} tokens:",
        flush=True,
    )
    results = training.compare(llama, shape, recipes, rounds=2)
    print(f"{'':34}{'time':>10}{'memory above weights':>23}{'loss':>9}")
    for name, result in results.items():
        milliseconds = result.seconds * 1e3
        print(f"{name:34}{milliseconds:7,.0f} ms{result.megabytes:19,.0f} MiB{result.loss:9.3f}")

    stock, ours, compact = results.values()

    def gain(result: training.Result) -> str:
        speed, memory = stock.seconds / result.seconds, result.megabytes / stock.megabytes
        return f"{speed:.2f}x stock PyTorch's speed in {memory:.0%} of its memory"

    print(
        "\nIn your own script:\n"
        "    layers.fuse_layers(model, loss=True)\n"
        "    optimizer = optimizers.FusedAdam(model.parameters())\n"
        f"Here that gave {gain(ours)}.\n"
        f'With O2 in bf16 and storage="8bit" too, it gave {gain(compact)}.\n'
        "That way is fast only on a device with instructions for bf16.\n"
        "docs/memory.md says how to fit a model of 8 billion parameters on one card."
    )


def main() -> None:
    parser = argparse.ArgumentParser("demo.sh", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="text to train on")
    parser.add_argument("--opt-level", choices=["O1", "O2"], default="O2")
    parser.add_argument("--profile", help="a device profile: a shipped name or a path")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=15, help="how long to train (default 15)")
    length.add_argument("--steps", type=int, help="train for this many steps instead")
    args = parser.parse_args()
    if not args.seconds > 0 or (args.steps is not None and args.steps < 1):
        parser.error("--seconds and --steps must be above zero")

    try:
        apex_adapt.use_profile(args.profile)
        print(*apex_adapt.explain().splitlines()[:3], sep="\n")
    except apex_adapt.dispatch.ProfileError as error:
        raise SystemExit(str(error)) from None
    if args.profile:
        os.environ["APEX_ADAPT_PROFILE"] = args.profile  # for the processes that `compare` starts
    torch.manual_seed(0)
    data = Windows(as_bytes(read_text(args.data)), batch_size=16, length=64)
    print(f"\nTraining a byte-level transformer at {args.opt_level}:")
    train(data, args.opt_level, args.seconds, args.steps)
    amp.reset()
    compare()


if __name__ == "__main__":
    main()

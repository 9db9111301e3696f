"""Narrow optimizer state: its speed beside bitsandbytes, its peaks of memory, and its losses."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import IO, Callable, Iterator

import torch
from torch import Tensor, nn

import apex_adapt
from apex_adapt._bench.contenders import HYPERPARAMETERS
from apex_adapt._bench.timing import interleave, timed
from apex_adapt._bench.update import DISTILGPT2, parameters
from apex_adapt.optimizers import FusedAdamW, Storage
from examples import text, tiny_lm

from .curves import train_in_bf16
from .layers import peak_memory
from .results import Row

STORAGES: dict[str, str | Storage] = {
    "fp32": "fp32",
    "16bit": "16bit",
    "8bit": "8bit",
    "8bit without masters": Storage(master_bits=16, moment_bits=8),
}
SEEDS = (0, 1, 2)


def _bf16_parameters() -> list[Tensor]:
    params: list[Tensor] = list(parameters(DISTILGPT2).bfloat16().parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def storage_peer() -> Iterator[Row]:
    """An 8-bit step beside bitsandbytes'.

    `step()` alone, on distilgpt2's shapes in bf16, as the median of interleaved steps. Ours also
    updates a 24-bit master, which `AdamW8bit` does not keep.
    """
    from bitsandbytes.optim import AdamW8bit

    ours = FusedAdamW(_bf16_parameters(), storage="8bit", **HYPERPARAMETERS)
    theirs = AdamW8bit(_bf16_parameters(), **HYPERPARAMETERS)
    times = interleave({"ours": timed(ours.step), "theirs": timed(theirs.step)}, rounds=11)
    figures = {
        "Ours (ms)": times["ours"] * 1e3,
        "AdamW8bit (ms)": times["theirs"] * 1e3,
        "Times as fast": times["theirs"] / times["ours"],
    }
    yield Row('storage="8bit"', figures)


def storage_memory() -> Iterator[Row]:
    """What narrow state adds to the peak memory.

    On distilgpt2's shapes in bf16, whose weights take 156 MiB. A save is `state_dict()` and
    `torch.save`. A load is `load_state_dict()` of a state dict that is already in memory, into an
    optimizer that has state.
    """
    for storage in ("16bit", "8bit"):
        optimizer = FusedAdamW(_bf16_parameters(), storage=storage)
        optimizer.step()
        with tempfile.TemporaryFile() as file:
            figures = {
                "Step (MiB)": peak_memory(optimizer.step),
                "Save (MiB)": peak_memory(partial(_save, optimizer, file)),
            }
            file.seek(0)
            saved = torch.load(file, weights_only=True)
        figures["Load (MiB)"] = peak_memory(partial(optimizer.load_state_dict, saved))
        yield Row(f'storage="{storage}"', figures)


def _save(optimizer: FusedAdamW, file: IO[bytes]) -> None:
    torch.save(optimizer.state_dict(), file)


def storage_loss() -> Iterator[Row]:
    """A small transformer's loss with each storage.

    2 layers of width 96 learn the bytes of Python's language reference, in 2,000 steps of 8
    windows of 64, at O2 in bf16. AdamW has `betas=(0.9, 0.999)`, a clip to 1, and a rate that falls
    linearly from 0.003 to 0. A seed decides the weights and the batches. Each step's column is the
    mean training loss of the 100 steps up to it, over three seeds. The last column is the range of
    the seeds' own final losses.
    """
    tokens = tiny_lm.as_bytes(text.read_text(None))

    def network() -> nn.Module:
        return tiny_lm.TinyLM(width=96, layers=2)

    return _curves(network, tokens, batch_size=8, lr=3e-3, ends=(100, 300, 600, 1000, 1500, 2000))


def storage_fine_tune() -> Iterator[Row]:
    """A fine-tune of distilgpt2 with each storage.

    The published weights, on the same text, in 40 steps of 2 windows of 64 tokens, with a rate that
    falls from 0.0001. Each step's column is the mean of the 10 steps up to it. The rest is as for
    the small transformer.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(text.read_text(None), verbose=False).input_ids)
    network = partial(AutoModelForCausalLM.from_pretrained, name, use_cache=False)
    return _curves(network, tokens, batch_size=2, lr=1e-4, ends=(10, 20, 30, 40))


def _curves(
    network: Callable[[], nn.Module],
    tokens: Tensor,
    batch_size: int,
    lr: float,
    ends: tuple[int, ...],
) -> Iterator[Row]:
    for name, storage in STORAGES.items():
        runs = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            model = network().to(apex_adapt.device()).train()
            optimizer = FusedAdamW(model.parameters(), lr, weight_decay=0.1, storage=storage)
            windows = text.Windows(tokens, batch_size, 64, seed)
            runs.append(train_in_bf16(model, optimizer, windows, ends[-1]))
        means = {end: torch.tensor(runs)[:, end - ends[0] : end].mean(1) for end in ends}
        figures = {f"Step {end}": f"{losses.mean():.4f}" for end, losses in means.items()}
        last = means[ends[-1]]
        yield Row(name, {**figures, "Seeds": f"{last.min():.4f} to {last.max():.4f}"})

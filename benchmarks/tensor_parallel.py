"""A GPT's step on apex.transformer's layers, beside the same on torch's tensor parallelism.

torchrun --nproc-per-node 2 -m benchmarks.tensor_parallel [--record]
"""

from __future__ import annotations

import argparse
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor import parallel as theirs
from torch.nn import functional as F

import apex_adapt
from apex_adapt import parallel
from apex_adapt.compat._transformer import linear, parallel_state, rng, vocabulary

from .parallel import compare
from .results import Row, record

WORDS, DEPTH, HEAD = 2048, 2, 32
SIZES = {"Small": (64, 64), "Wide": (256, 256)}  # the width, and the tokens in a batch


class Block(nn.Module):
    def __init__(self, width: int, widen: Callable[..., Any], narrow: Callable[..., Any]) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = widen(width, 3 * width), narrow(width, width)
        self.up, self.down = widen(width, 4 * width), narrow(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = through(self.qkv, self.norm1(x)).unflatten(-1, (-1, 3 * HEAD)).transpose(1, 2)
        q, k, v = heads.chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + through(self.out, mixed.transpose(1, 2).flatten(2))
        return x + through(self.down, F.gelu(through(self.up, self.norm2(x))))


def through(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x) if isinstance(layer, nn.Linear) else layer(x)[0]


def gpt(width: int, embedding: Any, widen: Any, narrow: Any) -> nn.Sequential:
    blocks = (Block(width, widen, narrow) for _ in range(DEPTH))
    return nn.Sequential(embedding(WORDS, width), *blocks, widen(width, WORDS)).to(
        apex_adapt.device()
    )


def on_apex(width: int) -> nn.Sequential:
    return gpt(
        width,
        vocabulary.VocabParallelEmbedding,
        partial(linear.ColumnParallelLinear, gather_output=False),
        partial(linear.RowParallelLinear, input_is_parallel=True),
    )


def on_torch(width: int) -> nn.Sequential:
    model = gpt(width, nn.Embedding, nn.Linear, nn.Linear)
    plan: dict[str, theirs.ParallelStyle] = {
        "0": theirs.RowwiseParallel(input_layouts=Replicate()),
        str(DEPTH + 1): theirs.ColwiseParallel(use_local_output=False),
    }
    for block in range(1, DEPTH + 1):
        plan.update({f"{block}.{name}": theirs.ColwiseParallel() for name in ("qkv", "up")})
        plan.update({f"{block}.{name}": theirs.RowwiseParallel() for name in ("out", "down")})
    mesh = init_device_mesh(apex_adapt.device().type, (dist.get_world_size(),))
    theirs.parallelize_module(model, mesh, plan)
    return model


def iteration(model: nn.Sequential, ids: Tensor, loss: Any, context: Any) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    body, head = model[:-1], model[-1]

    def run() -> None:
        with context():
            loss(through(head, body(ids)).flatten(0, 1), ids.flatten()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def tensor_parallel() -> Iterator[Row]:
    """A tensor-parallel step.

    `torchrun --nproc-per-node 2 -m benchmarks.tensor_parallel`, with one thread per rank; on a
    CPU, over gloo on loopback. A GPT of two blocks and 2,048 words takes a step of torch's SGD in
    fp32. Its embedding, linear layers and loss are cut by `parallelize_module` and `loss_parallel`,
    or are those of `apex.transformer`.
    """
    parallel_state.initialize_model_parallel(dist.get_world_size())
    rng.model_parallel_cuda_manual_seed(0)
    for name, (width, tokens) in SIZES.items():
        ids = torch.randint(WORDS, (4, tokens // 4), device=apex_adapt.device())
        loss = vocabulary.vocab_parallel_cross_entropy
        iterations = {
            "DTensor": iteration(on_torch(width), ids, F.cross_entropy, theirs.loss_parallel),
            "apex.transformer": iteration(on_apex(width), ids, loss, nullcontext),
        }
        yield compare(f"{name}: width {width}, {tokens} tokens", iterations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--record", action="store_true", help="keep the run in benchmarks/recorded")
    args = parser.parse_args()
    parallel.init_process_group()
    rows = list(tensor_parallel())
    if dist.get_rank() == 0:
        print(*rows, sep="\n", flush=True)
        if args.record:
            record(tensor_parallel, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

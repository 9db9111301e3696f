"""Whole iterations on several ranks, of models that are 17 million parameters and little else.

torchrun --nproc-per-node 2 -m benchmarks.parallel [averaging] [sharding] [--record]
"""

from __future__ import annotations

import argparse
from itertools import product
from typing import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import apex_adapt
from apex_adapt import amp, parallel
from apex_adapt._bench.contenders import HYPERPARAMETERS, Ours, Stock
from apex_adapt._bench.timing import interleave, timed

from .results import Row, record

LAYERS, WIDTH, BATCH = 16, 1024, 4


class Tables(nn.Module):
    """Embedding tables under a small head, as in a recommender. It computes next to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(WIDTH * 16, WIDTH // 16) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH // 16, 1)

    def forward(self, x: Tensor) -> Tensor:
        ids = (x[:, 0] * WIDTH).long()
        return self.head(sum(table(ids) for table in self.tables) / LAYERS)


def tables() -> nn.Module:
    return Tables().to(apex_adapt.device())


def mlp() -> nn.Module:
    """On a CPU without 16-bit matmuls, converting its weights is much of an iteration."""
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS))
    return nn.Sequential(*layers).to(apex_adapt.device())


def loss_of(model: nn.Module) -> Tensor:
    x = torch.rand(BATCH, WIDTH, device=apex_adapt.device())
    return (model(x).float() - x).square().mean()


def wrapped(model: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def compare(case: str, iterations: Mapping[str, Callable[[], None]]) -> Row:
    """The first is the peer. The ranks start each iteration together."""

    def trial(iteration: Callable[[], None]) -> Callable[[], float]:
        def run() -> float:
            dist.barrier()
            return timed(iteration)()

        return run

    times = interleave({name: trial(x) for name, x in iterations.items()}, rounds=41)
    peer, *others = times
    ratios = {f"{name} (x)": times[peer] / times[name] for name in others}
    return Row(case, {f"{peer} (ms)": times[peer] * 1e3, **ratios})


def averaging() -> Iterator[Row]:
    """Whole iterations on several ranks.

    `torchrun --nproc-per-node 2 -m benchmarks.parallel`, with one thread per rank; on a CPU, over
    gloo on loopback. Each model has 17M parameters and computes little else. Stock is torch's DDP
    with bucket views, autocast, `GradScaler` and fused AdamW. The others run under amp.
    """

    def iteration(contender: Ours | Stock, wrap: bool) -> Callable[[], None]:
        model = wrapped(contender.model) if wrap else contender.model

        def run() -> None:
            with contender.forward_context():
                loss = loss_of(model)
            contender.update(loss)

        return run

    for (name, network), level in product({"Tables": tables, "MLP": mlp}.items(), ("O1", "O2")):
        iterations = {
            "Stock": iteration(Stock(network(), "O1"), wrap=True),
            "torch's DDP": iteration(Ours(network(), level), wrap=True),
            "combine_ddp": iteration(Ours(network(), level, combine_ddp=True), wrap=False),
        }
        yield compare(f"{name}, {level}", iterations)
        del iterations
        amp.reset()


def sharding() -> Iterator[Row]:
    """Whole iterations with sharded state.

    `DistributedFusedAdam` on the tables in fp32, beside DDP with `ZeroRedundancyOptimizer` over
    fused AdamW.
    """

    def iteration(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
        def run() -> None:
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    theirs, ours = wrapped(tables()), tables()
    zero = ZeroRedundancyOptimizer(
        theirs.parameters(), torch.optim.AdamW, None, True, fused=True, **HYPERPARAMETERS
    )
    sharded = parallel.DistributedFusedAdam(ours.parameters(), **HYPERPARAMETERS)
    iterations = {"ZeRO": iteration(theirs, zero), "Sharded": iteration(ours, sharded)}
    case, figures = compare(f"{dist.get_world_size()} ranks", iterations)
    own = sum(x.nbytes for entry in sharded.state.values() for x in entry.values())
    whole = 2 * sum(param.nbytes for param in ours.parameters())
    yield Row(case, {**figures, "State on rank 0 (%)": 100 * own / whole})


def main() -> None:
    benchmarks = {"averaging": averaging, "sharding": sharding}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(benchmarks)}")
    parser.add_argument("--record", action="store_true", help="keep the run in benchmarks/recorded")
    args = parser.parse_args()
    if unknown := set(args.names) - set(benchmarks):
        parser.error(f"no benchmark named {unknown.pop()!r}; see --help")
    parallel.init_process_group()
    for name in args.names or benchmarks:
        rows = list(benchmarks[name]())
        if dist.get_rank() == 0:
            print(*rows, sep="\n", flush=True)
            if args.record:
                record(benchmarks[name], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Runs the benchmarks. In a result, "2x" means twice as fast as stock PyTorch."""

from __future__ import annotations

import argparse

import torch

import apex_adapt
from apex_adapt import amp
from apex_adapt._bench.update import large, small

from . import (
    accelerator,
    dropin,
    iteration,
    layers,
    memory,
    modern_rules,
    optimizers,
    results,
    trainers,
    update,
    watching,
    zoo,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(large, small, update.step, update.scaling),
        *(optimizers.rules_large, optimizers.rules_small, optimizers.rules_memory),
        *(modern_rules.muon, modern_rules.muon_loss, modern_rules.weight_ema),
        *(iteration.real_model, iteration.against_fp32, memory.peak_in_step, memory.long_run),
        *(layers.layers, layers.layers_compiled, layers.layer_calls, layers.cross_entropy_memory),
        *(watching.overhead, watching.large_report, dropin.dropin, zoo.zoo_names),
    )
}
DEFAULT = list(BENCHMARKS)
BENCHMARKS.update(gpt2=accelerator.gpt2, billion=accelerator.billion, trainers=trainers.trainers)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; the last three only by name"
    )
    parser.add_argument("--record", action="store_true", help="keep the run in benchmarks/recorded")
    arguments = parser.parse_args()
    names = arguments.names or DEFAULT
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {unknown.pop()!r}; see --help")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(*apex_adapt.explain().splitlines()[:2], sep="\n")
    for name in names:
        torch.manual_seed(0)
        rows = []
        for row in BENCHMARKS[name]():
            print(row, flush=True)
            rows.append(row)
        if arguments.record:
            results.record(BENCHMARKS[name], rows)
        amp.reset()


if __name__ == "__main__":
    main()

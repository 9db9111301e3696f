"""Runs the benchmarks. `python -m benchmarks.report` turns recorded runs into the manual's page."""

from __future__ import annotations

import argparse

import torch

import apex_adapt
from apex_adapt import amp
from apex_adapt._bench.update import large, narrow, small

from . import (
    accelerator,
    activations,
    compositions,
    contrib_kernels,
    dropin,
    experts,
    fitting,
    forward,
    head_loss,
    iteration,
    layers,
    memory,
    modern_rules,
    optimizers,
    results,
    storage,
    trainers,
    update,
    watching,
    whole_step,
    zoo,
)

_DEFAULT: tuple[results.Benchmark, ...] = (
    *(whole_step.whole_step, whole_step.whole_step_bf16, whole_step.whole_step_small_vocabulary),
    *(whole_step.host_bound, forward.forward_cost),
    *(iteration.real_model, iteration.against_fp32, memory.long_run),
    *(large, small, update.step, update.python_calls, update.scaling),
    *(narrow, storage.storage_peer, storage.storage_memory),
    *(optimizers.rules_large, optimizers.rules_small, optimizers.rules_memory),
    *(modern_rules.muon, modern_rules.weight_ema),
    *(head_loss.head_loss, layers.layers_compiled, layers.layer_calls, layers.cross_entropy_memory),
    *(contrib_kernels.contrib_kernels, compositions.compositions),
    *(watching.overhead, watching.large_report, dropin.dropin, zoo.zoo_names),
)
# These train for minutes, or need an accelerator or the trainers' environment.
_BY_NAME: tuple[results.Benchmark, ...] = (
    *(head_loss.log_probs, experts.experts),
    *(storage.storage_loss, storage.storage_fine_tune, modern_rules.muon_loss, trainers.trainers),
    *(accelerator.gpt2, accelerator.billion, whole_step.whole_step_billion, layers.layers),
    *(whole_step.smollm2, whole_step.smollm2_lora, whole_step.smollm2_compiled),
    *(fitting.fitting, fitting.fitting_offloaded, fitting.fitting_losses),
    *(activations.saved_activations, activations.launches_and_bytes, trainers.trl_lora_activations),
)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in (*_DEFAULT, *_BY_NAME)}


def main() -> None:
    def listed(benchmarks: tuple[results.Benchmark, ...]) -> str:
        return ", ".join(benchmark.__name__ for benchmark in benchmarks)

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"by default {listed(_DEFAULT)}; also {listed(_BY_NAME)}"
    )
    parser.add_argument("--record", action="store_true", help="keep the run in benchmarks/recorded")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {unknown.pop()!r}; see --help")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(*apex_adapt.explain().splitlines()[:2], sep="\n")
    for benchmark in [BENCHMARKS[name] for name in arguments.names] or _DEFAULT:
        torch.manual_seed(0)
        print(f"\n{results.title(benchmark)}")
        rows = []
        for row in benchmark():
            print(row, flush=True)
            rows.append(row)
        if arguments.record:
            results.record(benchmark, rows)
        amp.reset()


if __name__ == "__main__":
    main()

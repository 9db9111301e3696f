"""Writes docs/performance.md, its plots and the README's headline, from the recorded runs."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from apex_adapt._bench.rows import formatted

from .results import FOLDER

ROOT = Path(__file__).parent.parent
PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"

SECTIONS = {
    "Whole steps": """smollm2 smollm2_lora smollm2_compiled whole_step whole_step_bf16
        whole_step_small_vocabulary whole_step_billion host_bound forward_cost against_fp32""",
    "Memory": "fitting fitting_offloaded fitting_losses trl_lora_activations",
    "The update": "large gpt2 small python_calls",
    "Narrow state": "narrow storage_peer",
    "Loss curves": "storage_loss storage_fine_tune muon_loss",
    "Optimizers": "rules_large muon",
    "Layers": "head_loss log_probs experts layers_compiled layers",
    "Many devices": "averaging sharding tensor_parallel",
    "Other tools": "overhead dropin zoo_names",
}
PLOTS = {
    "Whole steps": "![The time and the memory of a whole step](whole_step.png)",
    "Loss curves": "![Training loss with each storage, and with Muon](loss_curves.png)",
}

INTRODUCTION = """\
# Performance

<!-- `python -m benchmarks.report` writes this page from benchmarks/recorded. Do not edit it. -->

`apex-adapt bench` times the update on your own machine. `python -m benchmarks NAME` repeats a table
of this page, and needs `pip install ".[benchmarks]"`. Some also need
`pip install --no-deps -r benchmarks/peers.txt`. Its `--help` lists many more.

Unless a table says otherwise, the contenders take turns in one run, on an idle machine with the
default allocator, and each time is a median. A column that is marked (x) is a speed, as a multiple
of the peer's. One that is marked (x ours) is the peer's time, as a multiple of ours. The CPU is a
virtual machine on a shared host, so its times vary by up to a half between runs, and its ratios by
a tenth or two.

The H100's and the EPYC's figures are those of version 0.1, except for the EPYC's `small` and
`python_calls`. Today's code has not run on a GPU. No NPU has been timed, so
[its page](ascend.md#a-step) counts launches and syncs instead.
"""

_HEADLINE = re.compile(r"(<!-- The headline is .*? -->\n).*?(<!-- The headline ends)", re.DOTALL)

Run = Mapping[str, Any]


def load(name: str, device: str = "cpu") -> Run:
    return json.loads((FOLDER / device / f"{name}.json").read_text())


def figures_of(name: str) -> dict[str, Mapping[str, Any]]:
    return {row["case"]: row["figures"] for row in load(name)["rows"]}


def page() -> str:
    parts = [INTRODUCTION.rstrip()]
    for section, names in SECTIONS.items():
        parts += [f"## {section}", *([PLOTS[section]] if section in PLOTS else [])]
        for name in names.split():
            for path in sorted(FOLDER.glob(f"*/{name}.json")):
                parts += _described(name, load(name, path.parent.name), path.parent.name)
    return "\n\n".join(parts) + "\n"


def _described(name: str, run: Run, device: str) -> Iterator[str]:
    yield f"### {run['title']}" + ("" if device == "cpu" else f", on {_machine(run).split(',')[0]}")
    if run["method"]:
        yield run["method"]
    columns = list(dict.fromkeys(column for row in run["rows"] for column in row["figures"]))
    rows = [[row["case"], *(row["figures"].get(x, "") for x in columns)] for row in run["rows"]]
    yield _table(["", *columns], rows)
    yield f"`{name}`, on {_machine(run)}."


def _machine(run: Run) -> str:
    machine = run["machine"]
    if machine.get("simulated"):
        return f"a simulated device, with torch {machine['torch']}"
    if "threads" not in machine or "isa=" not in machine["device"]:
        return f"an {machine['device']}, with torch {machine['torch']}"
    threads = f"{machine['threads']} thread" + "s" * (machine["threads"] > 1)
    instructions = machine["device"].rpartition("isa=")[2].rstrip(")")
    return f"{threads} of an {machine['processor']} ({instructions}), with torch {machine['torch']}"


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *(list(map(formatted, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def headline() -> str:
    """A published model's speed, and a large one's memory, each beside stock PyTorch's."""
    speeds = []
    for case, name in {"The whole model": "smollm2", "LoRA": "smollm2_lora"}.items():
        figures = figures_of(name)["apex-adapt"]
        speed, memory = figures["Speed (times stock's)"], figures["Memory (% of stock's)"]
        speeds.append([case, f"{speed:.2f}x", f"{memory:.0f}%"])
    peaks = [[case, x["Stock (GB)"], x["Ours (GB)"]] for case, x in figures_of("fitting").items()]
    offloaded = load("fitting_offloaded", "npu")["rows"][0]["figures"]
    ours = f"{offloaded['Device (GB)']:.1f}, and {offloaded['Host (GB)']:.1f} on the host"
    peaks.append(["With offload=True in its place", peaks[-1][1], ours])
    parts = [
        _table(["Llama-3-8B on 4,096 tokens", "Stock peak (GB)", "Ours (GB)"], peaks),
        "These are counted at torch's allocator on a model of an eighth of each size, and scaled\n"
        "up. Ours is set up as in the example.",
        _table(
            ["SmolLM2-135M on 1,024 tokens", "Speed, against eager", "Memory, likewise"], speeds
        ),
        "These are whole steps in fp32, with `fuse_layers` and `FusedAdam`. Memory is the peak\n"
        "above the weights. They are timed on a CPU, where a step is nearly all matmuls:\n"
        f"{_machine(load('smollm2'))}.",
    ]
    return "\n" + "\n\n".join(parts) + "\n\n"


def readme() -> str:
    return _HEADLINE.sub(lambda found: found[1] + headline() + found[2], README.read_text())


def main() -> None:
    from . import plots

    PAGE.write_text(page())
    README.write_text(readme())
    plots.whole_steps(figures_of, PAGE.with_name("whole_step.png"))
    plots.loss_curves(figures_of, PAGE.with_name("loss_curves.png"))


if __name__ == "__main__":
    main()

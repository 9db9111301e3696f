"""The plots of the performance page."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Mapping

from matplotlib.figure import Figure

Recorded = Callable[[str], Mapping[str, Mapping[str, Any]]]  # a benchmark's figures, by case

_OURS, _THEIRS = "#0072b2", "#999999"


def whole_steps(recorded: Recorded, path: Path) -> None:
    cases = {f"fp32: {case}": x for case, x in recorded("whole_step").items()}
    cases.update({f"bf16: {case}": x for case, x in recorded("whole_step_bf16").items()})
    colours = [_OURS if "apex-adapt" in case else _THEIRS for case in cases]
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    columns = "Step (ms)", "Peak above the weights (MiB)"
    for axes, column in zip(figure.subplots(1, 2, sharey=True), columns):
        bars = axes.barh(list(cases), [x[column] for x in cases.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=column, xticks=[], ylim=(len(cases) - 0.5, -0.5))
        axes.margins(x=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def loss_curves(recorded: Recorded, path: Path) -> None:
    titles = {
        "storage_loss": "A small transformer",
        "storage_fine_tune": "A fine-tune of distilgpt2",
        "muon_loss": "Muon and AdamW",
    }
    figure = Figure(figsize=(11, 5), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items()):
        for case, figures in recorded(name).items():
            points = [(int(x[5:]), float(y)) for x, y in figures.items() if x.startswith("Step ")]
            axes.plot(*zip(*points), "--" if case.startswith("AdamW") else "-", label=case)
        axes.set(title=title, xlabel="Step", ylabel="Loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small", frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    figure.savefig(path, dpi=100)

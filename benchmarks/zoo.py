"""How much of Ascend's model zoo finds its names under `apex-adapt run`."""

from __future__ import annotations

import json
import subprocess
import sys
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any, Iterator

import torch

from .results import Row

_ZOO = json.loads(Path(__file__).with_name("zoo_names.json").read_text())


def zoo_names() -> Iterator[Row]:
    """Ascend's model zoo: models whose every apex and NPU name resolves.

    benchmarks/zoo_names.json has each such name in the zoo, and how many of its 514 models use it,
    but not which models. So the share is a lower bound: it counts each use of a missing name as
    another model. That its names resolve does not prove that a model trains.
    """
    command = [sys.executable, "-m", "apex_adapt_cli", "run", "-m", "benchmarks.zoo"]
    missing = json.loads(subprocess.check_output(command))
    figures = {
        "Names": len(_ZOO["models_by_name"]),
        "Missing": len(missing),
        "Models with none missing, at least (%)": 100 * least_share(missing),
    }
    yield Row("Under apex-adapt run", figures)


def missing_names() -> dict[str, int]:
    """Each with the number of models that use it. It must be called under `apex-adapt run`."""
    from apex import amp, optimizers

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2)).to("npu")
    optimizer = optimizers.NpuFusedSGD(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level="O1", combine_grad=True, verbosity=0)
    with amp.scale_loss(model(torch.ones(2).to("npu")).sum(), optimizer) as scaled:
        scaled.backward()
    counts = _ZOO["models_by_name"]
    missing = {name: counts[name] for name in counts if not _resolves(name, optimizer)}
    amp.reset()
    return missing


def least_share(missing: dict[str, int]) -> float:
    return max(1 - sum(missing.values()) / _ZOO["models"], 0)


def _resolves(name: str, optimizer: torch.optim.Optimizer) -> bool:
    """A name is a dotted path, `path=` for an assignment, or `path(keyword=)` for a call."""
    path, _, keyword = name.rstrip("=)").partition("(")
    root, *attributes = path.split(".")
    if name.endswith("="):
        attributes.pop()
    try:
        found: Any = optimizer if root == "optimizer" else import_module(root)
        for attribute in attributes:
            root = f"{root}.{attribute}"
            found = getattr(found, attribute) if hasattr(found, attribute) else import_module(root)
    except ImportError:
        return False
    if not keyword:
        return True
    function = found.__init__ if isinstance(found, type) else found  # type: ignore[misc]
    return keyword in signature(function, follow_wrapped=False).parameters


if __name__ == "__main__":
    print(json.dumps(missing_names()))

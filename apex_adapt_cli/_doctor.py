"""`apex-adapt doctor`. The checks run in a child process, so even a crash becomes a finding."""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any, Dict, Iterator

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_TIMEOUT_SECONDS = 600  # On an NPU the self-test compiles kernels.

Report = Dict[str, Any]


def run(args: argparse.Namespace) -> int:
    env = {**os.environ, **({"APEX_ADAPT_PROFILE": args.profile} if args.profile else {})}
    report = _examine(env)
    if env.get(AUTOLOAD) != "0" and any(AUTOLOAD in problem for problem in report["problems"]):
        first = report["problems"]
        report = _examine({**env, AUTOLOAD: "0"})
        report["problems"] = [*first, *(p for p in report["problems"] if p not in first)]
    if args.profile and "profile" in report:
        report["profile"]["chosen"] = "set by --profile"
    report = {"ok": not report["problems"], "versions": _versions(), **report}
    print(json.dumps(report, indent=2) if args.json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _examine(env: dict[str, str]) -> Report:
    """The child rewrites its report before each check, so that a crash loses nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, "-m", f"{__package__}._checks", str(path)]
        try:
            child = subprocess.run(command, env=env, capture_output=True, timeout=_TIMEOUT_SECONDS)
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"{_describe_exit(child.returncode)}. {last_words}".strip()
        except subprocess.TimeoutExpired:
            ending = f"hung for {_TIMEOUT_SECONDS} s."
        start = {"problems": [], "doing": "starting"}
        report: Report = json.loads(path.read_text()) if path.exists() else start
    if doing := report.pop("doing"):
        report["problems"].append(f"while {doing}, Python {ending}")
    return report


def _describe_exit(status: int) -> str:
    return f"was killed: {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"


def _versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version()}
    for name in ("apex-adapt", "apex", "torch", "torch-npu", "triton-ascend", "pyyaml"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return {**found, "platform": platform.platform()}


def _lines(report: Report) -> Iterator[str]:
    yield from _section("Versions", {k: v for k, v in report["versions"].items() if v})
    yield from _section("import apex", report.get("apex", {}))
    yield from _section("Backends", {k: _backend(v) for k, v in report.get("backends", {}).items()})
    yield from _section("Profile", report.get("profile", {}))
    ops = report.get("ops", {}).items()
    yield from _section("Ops", {k: ": ".join(filter(None, v.values())) for k, v in ops})
    yield from _section("Self-test", report.get("self_test", {}))
    yield "Problems" if report["problems"] else "No problems found."
    yield from (f"  - {problem}" for problem in report["problems"])


def _backend(state: Report) -> str:
    if state["hardware"] is None:
        return "no device" + (f": {state['unavailable']}" if state["unavailable"] else "")
    facts = ", ".join(f"{key}={value}" for key, value in state["hardware"].items())
    summary = "unavailable" if state["unavailable"] else "ready"
    return f"{summary} on {state['device']}" + (f" ({facts})" if facts else "")


def _section(title: str, entries: dict[str, Any]) -> Iterator[str]:
    if entries:
        yield title
        yield from (f"  {key:<14} {value}" for key, value in entries.items())
        yield ""

"""The command line. A subcommand's module is imported only when it runs."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
from typing import Callable, Sequence

from . import _script
from ._doctor import AUTOLOAD


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        if args.command != "doctor":
            _import_apex_adapt(sys.argv[1:] if arguments is None else arguments)
        command = importlib.import_module(f"._{args.command}", __package__)
    except Exception as error:  # whatever stops torch from loading
        print(f"apex-adapt: {error}\nRun `apex-adapt doctor` for the fix.", file=sys.stderr)
        return 1
    return command.run(args)


def _import_apex_adapt(arguments: Sequence[str]) -> None:
    """If a device extension of torch is broken, the command starts again without it.

    That takes a new process, because torch cannot be imported twice.
    """
    try:
        importlib.import_module("apex_adapt")
    except ImportError as error:
        if AUTOLOAD not in str(error):
            raise
        print(f"{error} Trying again with that setting.", file=sys.stderr, flush=True)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        command = [sys.executable, *flags, "-m", __package__, *arguments]
        os.execve(sys.executable, command, {**os.environ, AUTOLOAD: "0"})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("apex-adapt", description="Tools of apex-adapt.")
    commands = parser.add_subparsers(dest="command", required=True)
    with_profile = argparse.ArgumentParser(add_help=False)
    with_profile.add_argument("--profile", help="a device profile: a shipped name or a path")

    doctor = commands.add_parser(
        "doctor", parents=[with_profile], help="check the install; the status is 1 if it is broken"
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")

    run = commands.add_parser(
        "run", parents=[with_profile], help="run a script for apex, CUDA or Ascend on this device"
    )
    _script.add_arguments(run)

    trace = commands.add_parser(
        "trace",
        parents=[with_profile],
        help="show where a script's time goes, and why its loss scale falls",
        description="Profiles a script. Given a trace.json instead, it writes that report again.",
    )
    trace.add_argument(
        "--numerics", action="store_true", help="also watch the whole run for inf and underflow"
    )
    trace.add_argument("-o", "--output", default="trace", help="the folder to write to (trace)")
    trace.add_argument("--skip", type=_at_least(0), default=1, help="steps to leave out first (1)")
    trace.add_argument("--steps", type=_at_least(1), default=10, help="steps to profile (10)")
    trace.add_argument("--rows", type=_at_least(1), default=15, help="rows to print per table (15)")
    _script.add_arguments(trace)

    profiles = commands.add_parser("profiles", help="list, show and validate device profiles")
    actions = profiles.add_subparsers(dest="action")
    actions.add_parser(
        "list", help="the shipped profiles, and which fit this machine (the default)"
    )
    show = actions.add_parser("show", help="a profile with everything that it extends filled in")
    show.add_argument(
        "profile", nargs="?", help="a shipped name or a path; by default the active one"
    )
    validate = actions.add_parser("validate", help="check files, whatever hardware they are for")
    validate.add_argument("profiles", nargs="+", metavar="profile")
    actions.add_parser("schema", help="print the JSON Schema of a profile, for an editor")

    bench = commands.add_parser(
        "bench", parents=[with_profile], help="time the update beside stock PyTorch"
    )
    bench.add_argument(
        "--quick", action="store_true", help="skip the 82M-parameter case, which needs 8 GB"
    )
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return whole_number

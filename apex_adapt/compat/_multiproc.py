"""`python -m apex.parallel.multiproc script.py ARGS`: one copy of a script for each device."""

from __future__ import annotations

import argparse
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import torch

from ..dispatch import device


def main() -> int:
    """Gives copy i `--rank i`, and its output, after the first's, to GPU_i.log.

    When a copy fails, the others are stopped, and its status is returned.
    """
    parser = argparse.ArgumentParser(
        usage="python -m apex.parallel.multiproc script.py [--world-size N] ARGS",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--world-size", type=int)
    parser.add_argument("--rank")
    options, arguments = parser.parse_known_args()
    size = options.world_size
    if size is None:
        size = getattr(torch, device().type).device_count()
    if not arguments or size < 1:
        parser.error("it needs a script, and a world size of at least 1")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        copies = []
        for rank in range(size):
            # After a `--`, the script would not take the two for options.
            at = arguments.index("--") if "--" in arguments else len(arguments)
            command = [*arguments[:at], "--world-size", str(size), "--rank", str(rank)]
            command += arguments[at:]
            print(command, flush=True)
            log = stack.enter_context(open(f"GPU_{rank}.log", "w")) if rank else None
            copies.append(subprocess.Popen([sys.executable, *command], stdout=log))
            stack.callback(_stop, copies[-1])
        return _first_failure(copies)


def _first_failure(copies: list[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [copy.poll() for copy in copies]
        for status in filter(None, statuses):
            return status if status > 0 else 128 - status  # as a shell reports a signal
        if None not in statuses:
            return 0
        time.sleep(0.1)


def _stop(copy: subprocess.Popen[bytes]) -> None:
    copy.terminate()
    with suppress(subprocess.TimeoutExpired):
        copy.wait(10)
    copy.kill()
    copy.wait()

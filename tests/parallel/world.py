"""Real processes on loopback, each a rank, which stay up from one test to the next."""

import faulthandler
import gc
import importlib
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import apex_adapt
from apex_adapt import amp, parallel

PATIENCE = 300  # seconds
ONLY_SIZE = int(os.environ.get("APEX_ADAPT_TEST_WORLD", 0))

# Forked from one warm process, a rank starts at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["tests.backends.npu.simulator.inherit", __name__, "torch._dynamo", "torch.distributed.fsdp"]
)


class World:
    def __init__(self, size, folder):
        self.is_sound = True
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_serve, args=(rank, size, folder / "store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, awaited=None, **arguments):
        """Calls `function(rank, **arguments)` on every rank, and fails if an awaited one does."""
        self.is_sound = False
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments, warnings.filters))
        running = [self._pipes[rank] for rank in awaited or range(len(self._pipes))]
        deadline = time.monotonic() + PATIENCE
        while running:
            ready = wait(running, deadline - time.monotonic())
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in running]} hang"
            for pipe in ready:
                running.remove(pipe)
                rank = self._pipes.index(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "it died"
                if failure:
                    pytest.fail(f"on rank {rank}: {failure}", pytrace=False)
        self.is_sound = awaited is None

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(rank, size, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.freeze()  # amp searches the heap for wrappers, and need not search torch's modules
    kind = apex_adapt.device().type
    shares_devices = kind != "cpu" and getattr(torch, kind).device_count() < size
    parallel.init_process_group(
        "gloo" if shares_devices else None,
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=PATIENCE),
    )
    while True:
        try:
            module, name, arguments, filters = pipe.recv()
        except EOFError:
            sys.exit()
        try:
            function = getattr(importlib.import_module(module), name)
            with warnings.catch_warnings():
                warnings.filters[:] = filters
                torch.manual_seed(0)
                function(rank=dist.get_rank(), **arguments)
                amp.reset()
                apex_adapt.use_profile(None)
            pipe.send(None)
            gc.collect()
            gc.freeze()  # and whatever this test has imported
        except BaseException:
            pipe.send(traceback.format_exc())

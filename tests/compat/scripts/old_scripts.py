"""What old scripts take for granted, as tests that run under `apex-adapt run` on a CPU."""

import argparse
import collections
import datetime
import io
import math
import operator
import os
import pathlib
import pickle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader


@pytest.mark.parametrize("name", ["eq", "ge", "gt", "le", "lt", "ne"])
def test_a_comparison_is_contiguous_however_it_is_spelled(name):
    x, y = torch.arange(6).view(2, 3).t(), torch.full((2, 3), 2).t()
    expected = getattr(operator, name)(x.numpy(), 2).flatten().tolist()
    for owner in (operator, torch, torch.Tensor):
        assert getattr(owner, name)(x, y).view(-1).tolist() == expected
    out = torch.empty_like(x, dtype=torch.bool)
    assert getattr(torch, name)(x, y, out=out) is out


def test_comparisons_still_compile_and_tensors_still_hash():
    def count(x: torch.Tensor):
        return (torch.eq(x, 1) | (x > 4) | x.lt(1)).sum()

    x = torch.arange(6)
    assert torch.compile(count, backend="eager", fullgraph=True)(x) == 3
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(count)(x) == 3
    assert {x: 1}[x] == 1
    assert x not in [None]


@pytest.mark.parametrize("declared", ["--local_rank", "--local-rank"])
@pytest.mark.parametrize("words", [["--local-rank=3"], ["--local-rank", "3"]])
def test_the_launchers_local_rank_reaches_either_spelling(declared, words, monkeypatch):
    parser = argparse.ArgumentParser()
    parser.add_argument(declared, type=int, default=-1)
    monkeypatch.setattr("sys.argv", ["train.py", *words])
    assert parser.parse_args().local_rank == 3
    assert parser.parse_known_args([*words, "--local-ranks"])[1] == ["--local-ranks"]


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_checkpoint_with_plain_data_loads():
    options = argparse.Namespace(data=pathlib.Path("a/b"), day=datetime.datetime(2020, 1, 2))
    saved = {"options": options, "best": np.float32(0.5), "steps": range(3)}
    assert reloaded(saved) == saved
    state = np.random.get_state()
    np.testing.assert_equal(reloaded(state), state)
    assert type(reloaded(state[1])) is np.ndarray


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch loads anything")
def test_a_checkpoint_still_cannot_run_code():
    with pytest.raises(pickle.UnpicklingError, match="getcwd"):
        reloaded(argparse.Namespace(hook=os.getcwd))

    class BuildsAnArray:
        def __reduce__(self):
            return np.ndarray, ((1,),)

    with pytest.raises(pickle.UnpicklingError, match="not call numpy"):
        reloaded(BuildsAnArray())


def test_removed_names_are_back():
    from collections import Iterable  # noqa: UP035

    from torch._six import container_abcs, inf, string_classes

    assert Iterable is container_abcs.Iterable is collections.abc.Iterable
    assert (inf, np.Inf, isinstance("", string_classes)) == (math.inf, math.inf, True)
    assert (np.zeros(1, np.int).dtype, np.zeros(1, np.float).dtype) == (np.int64, np.float64)
    assert iter(DataLoader([7, 8])).next().tolist() == [7]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch still has `verbose`")
@pytest.mark.parametrize("verbose", [True, False])
def test_a_verbose_scheduler_reports_each_new_rate(verbose, capsys):
    class Halving(lr_scheduler._LRScheduler):
        def __init__(self, optimizer):
            super().__init__(optimizer, -1, verbose)

        def get_lr(self):
            return [0.5**self.last_epoch]

    def optimizer():
        return torch.optim.SGD([torch.ones(1)], 1)

    plateau = lr_scheduler.ReduceLROnPlateau(optimizer(), factor=0.5, patience=0, verbose=verbose)
    plateau.step(1)
    plateau.step(2)
    for scheduler in (
        lr_scheduler.StepLR(optimizer(), 1, 0.5, verbose=verbose),
        Halving(optimizer()),
    ):
        scheduler.optimizer.step()
        scheduler.step()
    assert (
        capsys.readouterr().out == "The learning rate of group 0 is now 5.0000e-01.\n" * 3 * verbose
    )


def test_autocast_keeps_the_fp32_ops_of_cudas():
    x = torch.full((1000,), 20.0).cuda().half()
    with torch.autocast("cuda"):
        assert (x**2).sum().item() == 400_000
        widened = x.exp(), x.softmax(0), x.norm(), x.cumsum(0), x.dot(x.float())
        assert {y.dtype for y in widened} == {torch.float32}
        assert (x.relu().dtype, x.long().sum().dtype) == (torch.float16, torch.int64)
        assert torch.addcmul(x, x, x).dtype is torch.float16
    assert x.sum().dtype is torch.float16


def test_the_settings_of_a_gpu_are_taken():
    torch.cuda.set_per_process_memory_fraction(0.9)
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.set_sync_debug_mode(0)
    assert torch.cuda.can_device_access_peer(0, 1) is False
    assert "MiB resident" in torch.cuda.list_gpu_processes()
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] > 2**26

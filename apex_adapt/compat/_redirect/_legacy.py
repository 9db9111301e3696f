"""Gives an old script the Python, NumPy and torch that it was written for."""

from __future__ import annotations

import argparse
import builtins
import collections.abc
import datetime
import fractions
import functools
import inspect
import math
import pathlib
import pickle
import queue
import sys
import time
from types import ModuleType, SimpleNamespace
from typing import Any, Iterator, NoReturn, Sequence

import torch
from torch.optim import lr_scheduler
from torch.utils.data import dataloader

_NUMPY_ALIASES = """
    complex_=complex128 float_=float64 string_=bytes_ unicode_=str_
    Inf=inf Infinity=inf NAN=nan NaN=nan PINF=inf infty=inf
    alltrue=all cumproduct=cumprod mat=asmatrix product=prod round_=round row_stack=vstack
    sometrue=any trapz=trapezoid
"""


def install() -> None:
    numpy = sys.modules.get("numpy")  # torch has imported it, if it is installed.
    six = sys.modules.setdefault("torch._six", ModuleType("torch._six"))
    for owner, names in _removed_names(numpy, six):
        for name in names.keys() - vars(owner).keys():
            setattr(owner, name, names[name])
    _take_either_spelling_of_local_rank()
    if "verbose" not in inspect.signature(lr_scheduler.LRScheduler).parameters:
        _restore_verbose_schedulers()
    if torch.__version__ >= "2.6":  # Since then, a bare `torch.load` takes only listed classes.
        torch.serialization.add_safe_globals(list(_plain_data(numpy)))


def _removed_names(numpy: Any, six: ModuleType) -> Iterator[tuple[Any, dict[str, Any]]]:
    abc, iterator = collections.abc, dataloader._BaseDataLoaderIter
    yield collections, {name: getattr(abc, name) for name in abc.__all__}
    yield fractions, dict(gcd=math.gcd)
    yield time, dict(clock=time.process_time)
    yield iterator, dict(next=lambda self: next(self))
    yield torch, dict(_six=six)
    yield six, dict(PY2=False, PY3=True, PY37=True, inf=math.inf, nan=math.nan)
    yield six, dict(int_classes=int, string_classes=(str, bytes), container_abcs=abc)
    yield six, dict(FileNotFoundError=FileNotFoundError, builtins=builtins, queue=queue)
    if numpy:
        yield numpy, {kind.__name__: kind for kind in (bool, complex, float, int, object, str)}
        yield numpy, dict(long=int, unicode=str, NINF=-math.inf, asscalar=lambda a: a.item())
        pairs = (alias.split("=") for alias in _NUMPY_ALIASES.split())
        yield numpy, {old: getattr(numpy, new) for old, new in pairs if hasattr(numpy, new)}


def _take_either_spelling_of_local_rank() -> None:
    """`torch.distributed.launch` passed `--local_rank` until torch 2, and now `--local-rank`."""
    parse = argparse.ArgumentParser.parse_known_args
    old, new = "--local_rank", "--local-rank"

    @functools.wraps(parse)
    def parse_known_args(
        self: Any, args: Sequence[str] | None = None, namespace: Any = None
    ) -> Any:
        if old in self._option_string_actions and new not in self._option_string_actions:
            words = sys.argv[1:] if args is None else args
            args = [x.replace(new, old, 1) if x.partition("=")[0] == new else x for x in words]
        return parse(self, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]


def _restore_verbose_schedulers() -> None:
    base: Any = lr_scheduler.LRScheduler
    base.verbose = False
    for kind in (getattr(lr_scheduler, name) for name in lr_scheduler.__all__):
        if "__init__" in vars(kind):
            kind.__init__ = _taking_verbose(kind.__init__)
        if "step" in vars(kind):
            kind.step = _reporting_rates(kind.step)


def _taking_verbose(init: Any) -> Any:
    """`verbose` was the last argument."""
    place = len(inspect.signature(init).parameters) - 1

    @functools.wraps(init)
    def construct(self: Any, *args: Any, verbose: bool = False, **kwargs: Any) -> None:
        if len(args) == place + 1:
            args, verbose = args[:place], args[place]
        init(self, *args, **kwargs)
        if verbose:
            self.verbose = True

    return construct


def _reporting_rates(step: Any) -> Any:
    @functools.wraps(step)
    def report(self: Any, *args: Any, **kwargs: Any) -> None:
        groups = self.optimizer.param_groups if self.verbose else ()
        rates = [float(group["lr"]) for group in groups]
        step(self, *args, **kwargs)
        for index, (group, rate) in enumerate(zip(groups, rates)):
            if float(group["lr"]) != rate:
                print(f"The learning rate of group {index} is now {float(group['lr']):.4e}.")

    return report


def _plain_data(numpy: Any) -> Iterator[Any]:
    """What scripts save beside their weights, such as options, scores and NumPy's random state."""
    yield from (argparse.Namespace, SimpleNamespace, range, slice)
    yield from (datetime.date, datetime.datetime, datetime.timedelta)
    yield from (pathlib.PosixPath, (pathlib.PosixPath, "pathlib.PosixPath"))  # It moved in 3.13.
    if numpy:
        yield from _numpy_data(numpy)


def _numpy_data(numpy: Any) -> Iterator[Any]:
    """A file must not call `ndarray` itself, which can make Python objects out of any bytes."""

    class Uncallable(numpy.ndarray):  # type: ignore[misc]
        def __new__(cls, *args: Any) -> NoReturn:
            raise pickle.UnpicklingError("a checkpoint may hold arrays, but not call numpy.ndarray")

    def empty_array(*args: Any) -> Any:
        return numpy.empty(0)

    # torch fills only instances of listed classes, and no file can spell a name of two lines.
    yield from ((numpy.ndarray, "numpy\nndarray"), (Uncallable, "numpy.ndarray"))
    yield numpy.dtype, "numpy.dtype"
    yield from {type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSU"}
    for package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        yield empty_array, f"{package}.multiarray._reconstruct"
        yield numpy.float64(0).__reduce__()[0], f"{package}.multiarray.scalar"

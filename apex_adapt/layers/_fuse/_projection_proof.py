"""Proves that a module is one matrix product and a bias, in whichever way it is written."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _torch
from .._guards import Guards
from ._sandbox import Seen
from ._trial import FreeSize, Traced, Trial, trial_conditions

_MORE = "does more than project"


class Projection(NamedTuple):
    """The names of the module's tensors."""

    weight: str
    bias: str | None
    is_transposed: bool
    """Whether the weight is [in, out], as GPT-2's is."""


def prove_projection(guards: Guards, module: nn.Module, rank: int, width: int) -> Projection:
    """For inputs of that rank and width."""
    with trial_conditions():
        return _ProjectionTrial(guards).prove(module, rank, width)


class _Term(NamedTuple):
    tensor: Traced
    meaning: Projection | str | None  # a parameter's name, or None for the input
    shape: tuple[Any, ...]


class _ProjectionTrial(Trial):
    """No tensor has values, since a weight is large. Each is known by how it was made."""

    def __init__(self, guards: Guards) -> None:
        super().__init__(guards, [])
        self._terms: dict[int, _Term] = {}
        self._leading: tuple[Any, ...] = ()

    def prove(self, module: nn.Module, rank: int, width: int) -> Projection:
        self._leading = tuple(FreeSize(self) for _ in range(rank - 1))
        x = self._new(None, (*self._leading, width))
        y = self._term_of(self.run(lambda: self.method(module, type(module), "forward")(x)))
        if not isinstance(y.meaning, Projection) or not _are_same(y.shape[:-1], self._leading):
            self.refuse(_MORE)
        return y.meaning

    def tensor(self, seen: Seen) -> Traced:
        name = seen.name.partition("self.")[2]
        if not name.isidentifier():
            self.refuse(_MORE)
        self.guard(seen, "shape", seen.real.shape)
        return self._new(name, tuple(seen.real.shape))

    def attribute(self, x: Traced, name: str) -> Any:
        shape = self._term_of(x).shape
        if name in ("view", "reshape"):
            return partial(self._reshape, self._term_of(x))
        if name == "size":
            return lambda dim=None: shape if dim is None else shape[dim]
        return shape if name == "shape" else self.refuse(_MORE)

    def call(self, callee: Seen, /, *args: Any, **kwargs: Any) -> Any:
        if callee.real is _torch.nn_bindings.linear and not kwargs:
            return self._product(False, *args)
        if callee.real is torch.addmm and not kwargs and len(self._term_of(args[1]).shape) == 2:
            bias, x, weight = args
            return self._product(True, x, weight, bias)
        if isinstance(callee.real, nn.Module):
            self.refuse(_MORE)
        return super().call(callee, *args, **kwargs)

    def _product(self, is_transposed: bool, x: Any, weight: Any, bias: Any = None) -> Traced:
        x, weight = self._term_of(x), self._term_of(weight)
        outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
        if x.meaning is not None or type(weight.meaning) is not str or x.shape[-1] != inputs:
            self.refuse(_MORE)
        if bias is not None:
            _, bias, shape = self._term_of(bias)
            if type(bias) is not str or shape != (outputs,):
                self.refuse(_MORE)
        return self._new(Projection(weight.meaning, bias, is_transposed), (*x.shape[:-1], outputs))

    def _reshape(self, x: _Term, *sizes: Any) -> Traced:
        """Only between rows and the input's own leading dimensions."""
        *leading, width = sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes
        if type(x.meaning) is str or width != x.shape[-1]:
            self.refuse(_MORE)
        if _are_same(leading, self._leading):
            return self._new(x.meaning, (*leading, width))
        if leading != [-1]:
            self.refuse(_MORE)
        return self._new(x.meaning, (FreeSize(self), width))

    def _new(self, meaning: Projection | str | None, shape: tuple[Any, ...]) -> Traced:
        tensor = self.leaf(None, None)
        self._terms[id(tensor)] = _Term(tensor, meaning, shape)
        return tensor

    def _term_of(self, x: Any) -> _Term:
        return self._terms.get(id(x)) or self.refuse(_MORE)


def _are_same(sizes: Any, others: Any) -> bool:
    return list(map(id, sizes)) == list(map(id, others))

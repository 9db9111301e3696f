"""Frees the results of norms and gates after forward, and makes them again in backward.

A matrix product saves its input. Where that is the result of a norm or a gate, or a cast of one,
the norm or the gate has itself saved all that is needed to make it again, bit for bit.

So each fused layer `offer`s its result, and `release`s those of the layers before it: it finds the
products in the graph that has grown since, and puts a recipe in the place of what they saved. No
other saved tensor is touched, and the model's code needs no scope around it.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _torch
from .._arguments import is_transformed
from .._bias_act import bias_act
from .._gated import gated
from .._norm import norm
from ._data_uses import data_uses
from ._projections import TwoProjections

# Under so many elements, the host would spend more time than the memory is worth.
_LEAST_ON_A_CPU, _LEAST_ELSEWHERE = 2**14, 2**22

_VISITED, _RESULT = "apex_adapt.visited", "apex_adapt.result"  # keys of a node's `metadata`
# An op has the second kind of node where a dispatch mode, such as a memory tracker, is watching.
NORM_NODES = ("FusedNormBackward", "GeneratedBackwardFor_apex_adapt_norm_defaultBackward")
_GATE = ("FusedGatedBackward", "GeneratedBackwardFor_apex_adapt_gated_defaultBackward")
_BIAS = ("FusedBiasActBackward", "GeneratedBackwardFor_apex_adapt_bias_act_defaultBackward")
_RESHAPES = ("ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")
_CAST = "ToCopyBackward0"
_TWO_PRODUCTS = f"{TwoProjections.__name__}Backward"
# Where each product saves its input, and that input's place. The weight comes next.
_PRODUCTS = {
    "MmBackward0": ("_raw_saved_self", 0),
    "AddmmBackward0": ("_raw_saved_mat1", 1),
    "GroupedMmBackward0": ("_raw_saved_self", 0),
    "MatmulBackward0": ("_raw_saved_self", 0),
    "LinearBackward0": ("_raw_saved_input", 0),
}


def is_small(y: Tensor) -> bool:
    return y.numel() < (_LEAST_ON_A_CPU if y.is_cpu else _LEAST_ELSEWHERE)


def is_worth_freeing(y: Any) -> bool:
    return is_worth_planning(y) and y.grad_fn is not None and y.is_contiguous()


def is_worth_planning(x: Any) -> bool:
    """Whether to choose what backward keeps of an op on x."""
    if type(x) is not Tensor or is_small(x) or x.is_nested or x.layout is not torch.strided:
        return False
    if not torch.is_grad_enabled() or is_transformed(x):
        return False
    # Checkpointing and offloading have their own plans for what is saved.
    return not _torch.saved_tensors_hooks()


def offer(y: Tensor) -> None:
    """Notes how to make `y` again, if it has just come from a norm's, a gate's or GELU's kernel."""
    node: Any = y.grad_fn
    if node.name() in _GATE:
        activation = node.activation
        result = _Result(y, lambda n: n.saved_tensors, lambda *pair: gated(*pair, activation))
    elif node.name() in NORM_NODES:
        # FSDP may free the parameters, or an optimizer step them, before the products' backward.
        parameters = [None if p is None else p.detach().clone() for p in node.saved_tensors[3:]]
        options = (*parameters, *node.options[:2], y.dtype, False)
        result = _Result(y, lambda n: n.saved_tensors[:1], lambda x: norm(x, *options)[0])
    elif node.name() in _BIAS:
        bias, activation = node.saved_tensors[1].detach().clone(), node.activation
        result = _Result(y, lambda n: n.saved_tensors[:1], lambda x: bias_act(x, bias, activation))
    elif node.name() == "GeluBackward0":
        gelu = partial(F.gelu, approximate=node._saved_approximate)
        result = _Result(y, lambda n: [n._saved_self], gelu)
    else:
        return
    node.metadata[_RESULT] = result


def release(y: Tensor) -> None:
    """Frees the offered results that the products behind `y` have saved."""
    nodes: list[Any] = [y.grad_fn]
    for node in nodes:
        if node is not None and _VISITED not in node.metadata:
            node.metadata[_VISITED] = True
            parents = [parent for parent, _ in node.next_functions]
            if product := _PRODUCTS.get(node.name()):
                name, place = product
                if parents[place + 1] is not None and hasattr(node, name):
                    _replace(getattr(node, name), parents[place])
            elif node.name() == _TWO_PRODUCTS:
                with suppress(RuntimeError):  # if it has been through backward
                    _replace(node._raw_saved_tensors[0], parents[0])
            nodes += parents


def _replace(slot: Any, source: Any) -> None:
    """`source` is the node of the tensor that is saved in `slot`."""
    casts = []
    while source is not None and source.name() in (*_RESHAPES, _CAST):
        if source.name() == _CAST:
            casts.append(source)
        source = source.next_functions[0][0]
    result = None if source is None else source.metadata.get(_RESULT)
    if result is None or not result.is_unchanged():
        return
    if len(casts) > 1 and not hasattr(casts[0], "_input_metadata"):  # as in torch 2.4
        return
    on_the_way = [cast._input_metadata[0].dtype for cast in casts[:0:-1]] if casts else None
    # Torch refuses if either node has been through backward, or if the slot has hooks already.
    with suppress(RuntimeError):
        slot.register_hooks(partial(result.pack, result.recipe(source), on_the_way), _unpack)


class _Result:
    """An offered result. It lives as long as its node, so it keeps no activation."""

    def __init__(
        self, y: Tensor, inputs_of: Callable[[Any], Any], make: Callable[..., Tensor]
    ) -> None:
        self._inputs_of, self._make = inputs_of, make
        self._address, self._device = y.data_ptr(), y.device
        self._recipe: Callable[[], _Recipe | None] = lambda: None
        self._witness = y.detach()  # It shares y's count of writes, without y's memory.
        Tensor.data.__set__(self._witness, y.new_empty(0))  # type: ignore[attr-defined]
        self._version = y._version  # A backend may have made it in place.
        self._data_uses = data_uses()

    def is_unchanged(self) -> bool:
        """Any use of `.data` or numpy since may have been of the result, a view or a cast."""
        return self._witness._version == self._version and data_uses() == self._data_uses

    def recipe(self, node: Any) -> _Recipe:
        """One for all the products that saved the result."""
        recipe = self._recipe()
        if recipe is None:
            recipe = _Recipe(self._make, self._inputs_of(node))
            self._recipe = weakref.ref(recipe)
        return recipe

    def pack(self, recipe: _Recipe, on_the_way: list[torch.dtype] | None, saved: Tensor) -> Any:
        """`on_the_way` has the dtypes before the last cast, and is None if there was no cast."""
        is_in_place = on_the_way is not None or saved.data_ptr() == self._address
        is_like = saved.device == self._device and saved.is_contiguous()
        is_written = saved._version != (self._version if on_the_way is None else 0)
        if is_written or not (is_in_place and is_like):
            return _Kept(saved.detach(), saved._version)
        recipe.users += 1
        return _Freed(recipe, (*(on_the_way or ()), saved.dtype), saved.shape)


class _Recipe:
    """Makes a result once for all its users, such as q, k and v, and drops it after the last."""

    def __init__(self, make: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> None:
        self.users = 0
        self._served = 0
        self._make = make
        self._inputs = [None if x is None else _Kept(x.detach(), x._version) for x in inputs]
        self._made: Tensor | None = None

    def serve(self) -> Tensor:
        y = self._made
        if y is None:
            with torch.no_grad():
                y = self._make(*[None if x is None else x.unpack() for x in self._inputs])
        self._served += 1
        self._made = y if self._served % self.users else None
        return y


class _Freed(NamedTuple):
    recipe: _Recipe
    casts: tuple[torch.dtype, ...]
    shape: torch.Size

    def unpack(self) -> Tensor:
        y = self.recipe.serve()
        for dtype in self.casts:
            y = y.to(dtype)
        return y.view(self.shape)


class _Kept(NamedTuple):
    """With the check for writes that autograd leaves out where a tensor has hooks."""

    tensor: Tensor
    version: int

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)}, next to a fused "
                "norm or gate. Make that operation out of place."
            )
        return self.tensor


def _unpack(packed: _Freed | _Kept) -> Tensor:
    return packed.unpack()

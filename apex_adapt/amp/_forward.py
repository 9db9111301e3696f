"""The `forward` of a cast model: it casts what goes in and what comes out."""

from __future__ import annotations

import copy
import re
import traceback
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import nn

from ..gradients import _masters
from ..gradients._gradients import release_stepped_grads
from ._casts import disable_casts
from ._nested import cast_floats

_DTYPE_MISMATCH = re.compile(r"dtype|scalar type|type \(.*\) should be the same")


def prepare_forward(links: Sequence[_masters.Link]) -> None:
    """Runs before any module with master weights."""
    release_stepped_grads()
    _masters.publish(links)


class CastForward:
    """Stands in the model's `__dict__`. Unlike a closure, it follows the model into a copy."""

    def __init__(
        self, model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype | None
    ) -> None:
        self.model, self.inputs, self.outputs = model, inputs, outputs
        forward = model.forward  # a scripted model sets it on the instance at first use
        self.replaced = forward if "forward" in vars(model) else None
        self.had_weights = any(param.dtype == inputs for param in model.parameters())
        self.links = _masters.links_of(model.parameters())

    def install(self) -> None:
        vars(self.model).update(forward=self, _replicate_for_data_parallel=self.replicate)

    def remove(self) -> None:
        attributes = vars(self.model)
        attributes.pop("_replicate_for_data_parallel", None)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({"forward": self.replaced} if self.replaced else {})
        self.inputs = self.outputs = None  # in case something has wrapped this in turn

    def replicate(self) -> nn.Module:
        """`DataParallel` makes shallow copies, each of which must run on its own weights."""
        twin = copy.copy(self)
        twin.model = type(self.model)._replicate_for_data_parallel(self.model)
        twin.install()
        return twin.model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `inspect.signature` the model's own."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__func__", "__name__", "__qualname__"):  # torch.export reads them
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "links": []}  # a copy has no masters

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is None:
            result = self._inner(*args, **kwargs)
        else:
            result = self._run(*cast_floats((args, kwargs), self._input_dtype(self.inputs)))
        return result if self.outputs is None else cast_floats(result, self.outputs)

    def _input_dtype(self, cast_to: torch.dtype) -> torch.dtype:
        """That of the weights, should the user since have converted them all, as by `float()`."""
        dtype = cast_to
        for param in _parameters(self.model):
            if param.dtype == cast_to or not param.is_floating_point():
                return cast_to
            dtype = param.dtype
        return dtype if self.had_weights else cast_to

    def _inner(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self._inner(*args, **kwargs)
        prepare_forward(self.links)
        try:
            with disable_casts():  # those of another model, initialized at O1
                return self._inner(*args, **kwargs)
        except RuntimeError as error:
            if type(error) is not RuntimeError or not _DTYPE_MISMATCH.search(str(error)):
                raise
            raise RuntimeError(f"{error}\n{self._advice(error)}") from error

    def _advice(self, error: RuntimeError) -> str:
        names = {id(module): name for name, module in self.model.named_modules()}
        callers = [
            frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        culprit = next((c for c in reversed(callers) if id(c) in names), self.model)
        name = names[id(culprit)]
        where = f"module {name!r}" if name else "the model's own forward"
        return (
            f"This happened in {where} ({type(culprit).__name__}), after amp cast the weights to "
            f"{self.inputs}. If that code computes in fp32, keep its weights fp32 by calling "
            f"model.get_submodule({name!r}).float() after amp.initialize. Or use O1."
        )


def _parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    """`module.parameters()`, which the compiler of torch 2.4 cannot trace from here."""
    for param in module._parameters.values():
        if param is not None:
            yield param
    for child in module._modules.values():
        if child is not None:
            yield from _parameters(child)

"""The `forward` of a cast model: it casts what goes in and what comes out."""

from __future__ import annotations

import inspect
import re
from contextlib import nullcontext, suppress
from itertools import chain
from types import MethodType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..weights._master import Master, Separate, separates_of
from ..weights._masters import before_forward, before_tracing
from ..weights._watched import look_for_writes
from . import _casts, _mixed
from ._calls import is_wrapper
from ._copies import RoundedWeights, dtype_in_calls
from ._inputs import cast_input
from ._nested import cast_floats

_DTYPE_MISMATCH = re.compile(r"dtype|scalar type|type \(.*\) should be the same")
_TRACES_WEIGHTS = torch.__version__ >= "2.8"  # Before that, the compiler cannot read their dtypes.


class CastForward:
    """The casts round one module's `forward`.

    It stands in the module's `__dict__` as `_amp_forward`, so that it follows the module into a
    copy, and the module's `forward` is a bound method that calls it. In older pickles it is itself
    the `forward`.

    Attributes:
        inputs, outputs: the dtypes to cast to, or None.
        precise_inputs: the names and positions of the arguments that keep their precision.
        names: those of the arguments that can be given by position.
        replaced: the `forward` that the instance had before, if any.
    """

    precise_inputs: tuple[str | int, ...] = ()
    names: tuple[str, ...] = ()
    # With the `Master.changes` that they are for.
    _masters: tuple[int, Sequence[Separate]] = (-1, ())

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.inputs: torch.dtype | None = None
        self.outputs: torch.dtype | None = None
        self.had_weights = False
        forward = model.forward  # a scripted model sets it on the instance at first use
        self.replaced = forward if "forward" in vars(model) and not is_wrapper(forward) else None

    @classmethod
    def put_on(
        cls,
        model: nn.Module,
        inputs: torch.dtype | None,
        outputs: torch.dtype | None,
        precise_inputs: Sequence[str] = (),
    ) -> None:
        self = vars(model).get("_amp_forward")  # a deep copy arrives with one
        if self is None:
            self = cls(model)
            self._install()
        self.inputs, self.outputs = inputs, outputs
        self.had_weights = any(dtype_in_calls(x) == inputs for x in model.parameters())
        self.names = tuple(positional_names(model))
        positions = [i for i, name in enumerate(self.names) if name in precise_inputs]
        self.precise_inputs = (*precise_inputs, *positions)

    @staticmethod
    def take_off(model: nn.Module) -> None:
        attributes = vars(model)
        self = attributes.get("_amp_forward")
        if self is None:
            return
        self.inputs, self.outputs = None, None
        forward = attributes.get("forward", self)
        # If a library has wrapped our `forward` in turn, that still calls this object.
        if forward is self or _is_ours(forward):
            for name in ("forward", "_amp_forward"):
                attributes.pop(name, None)
            if self.replaced is not None:
                attributes["forward"] = self.replaced
        if attributes.get("_replicate_for_data_parallel") == self.replicate:
            del attributes["_replicate_for_data_parallel"]

    def copy_to(self, replica: nn.Module) -> None:
        object.__new__(CastForward).__setstate__({**vars(self), "model": replica})

    def replicate(self) -> nn.Module:
        """Stored models name this method as their `_replicate_for_data_parallel`."""
        replica = type(self.model)._replicate_for_data_parallel(self.model)
        for name in [name for name, x in vars(replica).items() if isinstance(x, MethodType)]:
            if getattr(replica, name).__self__ is self.model:
                del vars(replica)[name]
        self.copy_to(replica)
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_masters"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A bound method is pickled by its name, so it must be on the model before the lookup.
        vars(self).update(state)
        self._install()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.outputs is not None:  # It is the whole model's, and no kept module's.
            look_for_writes()
        calls = getattr(self.model, "_amp_calls", None)
        if self.inputs is None:
            result = self._inner(*args, **kwargs)
        elif getattr(calls, "is_copy", False):
            with RoundedWeights(self.model):
                result = self._run(self.inputs, calls, args, kwargs)
        else:
            result = self._run(self.inputs, calls, args, kwargs)
        return result if self.outputs is None else cast_floats(result, self.outputs)

    def _install(self) -> None:
        attributes = vars(self.model)
        attributes.pop("forward", None)  # it must come after this object in a pickle
        attributes.update(
            _amp_forward=self, forward=MethodType(_new_forward(self._original()), self.model)
        )

    def _original(self) -> Callable[..., Any]:
        return self.replaced or type(self.model).forward.__get__(self.model)

    def _cast(self, argument: str | int, value: Any, dtype: torch.dtype) -> Any:
        if argument in self.precise_inputs:
            return value
        if isinstance(argument, int):
            argument = self.names[argument] if argument < len(self.names) else ""
        return cast_input(argument, value, dtype)

    def _input_dtype(self, cast_to: torch.dtype) -> torch.dtype:
        """That of the weights, should the user since have converted them all, as by `float()`."""
        if not _TRACES_WEIGHTS and torch.compiler.is_dynamo_compiling():
            return cast_to
        found = []
        for param in _parameters(self.model):
            if dtype_in_calls(param) == cast_to or not param.is_floating_point():
                return cast_to
            found.append(dtype_in_calls(param))
        if not (self.had_weights and found):
            return cast_to
        halves = [dtype for dtype in found if dtype.itemsize < 4]
        return (halves or found)[-1]

    def _inner(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def _run(self, inputs: torch.dtype, calls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = self._input_dtype(inputs)
        args = tuple([self._cast(index, x, dtype) for index, x in enumerate(args)])
        kwargs = {key: self._cast(key, x, dtype) for key, x in kwargs.items()}
        # O1's casts are on for a module that is kept in fp32, or because of another model.
        with nullcontext() if _casts.active() is None else _casts.disable_casts():
            if torch.compiler.is_compiling():
                before_tracing()
                return self._mixing(dtype, calls, args, kwargs)
            if self._masters[0] != Master.changes:
                tensors = chain(self.model.parameters(), self.model.buffers())
                self._masters = Master.changes, separates_of(tensors)
            before_forward(self._masters[1])
            if self._masters[0] != Master.changes:  # It has freed some, which the list must let go.
                del self._masters
            try:
                return self._mixing(dtype, calls, args, kwargs)
            except RuntimeError as error:
                is_mismatch = type(error) is RuntimeError and _DTYPE_MISMATCH.search(str(error))
                if not is_mismatch or self.outputs is None:
                    raise
                raise RuntimeError(f"{error}\n{self._advice(error)}") from error

    def _mixing(self, dtype: torch.dtype, calls: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if dtype.itemsize >= 4:
            return self._inner(*args, **kwargs)
        return _mixed.run(self._inner, args, kwargs, getattr(calls, "holds_wide", True))

    def _advice(self, error: RuntimeError) -> str:
        modules = {id(module): (name, module) for name, module in self.model.named_modules()}
        name, culprit = modules.get(getattr(error, "_amp_module", 0), ("", self.model))
        for path, module in culprit.named_modules(prefix=name):
            if module._parameters and "_amp_calls" not in vars(module):
                return (
                    f"The model's module {path!r} was added after amp cast the weights to "
                    f"{self.inputs}. Give its parameters to the optimizer, and call amp.initialize "
                    "again."
                )
        where = f"module {name!r}" if name else "the model's own forward"
        keep = f"pass keep_fp32=[{name!r}] to amp.initialize" if name else "use O1"
        return (
            f"This happened in {where} ({type(culprit).__name__}), after amp cast the weights to "
            f"{self.inputs}. If that code computes in fp32, {keep}; or, if it casts its own inputs "
            f"and outputs, call model.get_submodule({name!r}).float() after amp.initialize. If "
            "parameters have been added or replaced since, give them to the optimizer and call "
            "amp.initialize again."
        )


def positional_names(model: nn.Module) -> list[str]:
    """Of the arguments of `forward` that can be given by position."""
    parameters = forward_parameters(model)
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of the model inside any wrapper, such as DDP, that passes all its arguments on."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # a scripted method
        return []
    children = list(model.children())
    if len(children) == 1 and [x.kind for x in parameters] == _PASSES_ALL_ON:
        return forward_parameters(children[0])
    return parameters


_PASSES_ALL_ON = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


def _new_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the signature of `original`, a bound method.

    It has no `__wrapped__`, or a library that unwraps its own wrapper would strip this one too.
    """

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._amp_forward(*args, **kwargs)

    forward.__doc__ = original.__doc__
    with suppress(ValueError):  # a scripted method has no signature
        signature = inspect.signature(original)
        module = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [module, *signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    vars(forward)["_amp_casts"] = forward
    return forward


def inner_forward(model: nn.Module) -> Any:
    """The bound method that `model.forward` runs, inside amp's casts if it has those."""
    forward = vars(model)["_amp_forward"]._original() if _is_ours(model.forward) else model.forward
    return unwrapped(forward)


def unwrapped(forward: Any) -> Any:
    """The class's own bound `forward`, in place of amp's wrapper of that."""
    if is_wrapper(forward):
        return MethodType(type(forward.__self__).forward, forward.__self__)
    return forward


def _is_ours(forward: Any) -> bool:
    """`functools.wraps` copies the mark to another library's wrapper, so it names its function."""
    function = getattr(forward, "__func__", None)
    return function is not None and getattr(function, "_amp_casts", None) is function


def _parameters(module: nn.Module) -> Iterator[Tensor]:
    """`module.parameters()`, which the compiler of torch 2.4 cannot trace from here."""
    for param in module._parameters.values():
        if param is not None:
            yield param
    for child in module._modules.values():
        if child is not None:
            yield from _parameters(child)

"""Stands round every way into a prepared model: the call of each submodule, and its methods.

A script may skip the model's `forward`, as `generate` and `forward_features` do. So each module
holds its level's `Calls` as `_amp_calls`, and beside it bound methods that hide its class's.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Callable, Iterable, Mapping, Union

import torch
from torch import nn

from ..weights._master import separates_of
from ..weights._masters import before_forward, before_tracing
from . import _casts, _mixed
from ._copies import RoundedWeights
from ._nested import cast_floats
from ._selection import is_scripted

_CALL = "_call_impl"
_REPLICATE = "_replicate_for_data_parallel"
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")

_Function = Callable[..., Any]


@dataclass(frozen=True)
class Autocast:
    """The calls of a module at O1.

    Attributes:
        half: the model's own dtype, or None in a module that is kept in fp32.
        is_root: the module was given to `initialize`.
    """

    half: torch.dtype | None
    is_root: bool

    def names(self, module: nn.Module) -> Iterable[str]:
        """Its other methods are not the model's forward, and may well compute a metric."""
        if isinstance(module, torch.fx.GraphModule):  # which pickles its `__dict__` whole
            return ()
        # Before torch 2.10, a strict export fails on a module with tensors and such a `forward`.
        spoils_export = torch.__version__ < "2.10" and (module._parameters or module._buffers)
        if not self.is_root or is_scripted(module) or spoils_export:
            return (_CALL,)
        return (_CALL, "forward")  # The compiler goes straight to `forward`.

    def run(self, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any) -> Any:
        if self.half is None:
            with _casts.disable_casts():
                return function(*args, **kwargs)
        if not self.is_root and _casts.is_in_model():
            return function(*args, **kwargs)
        with _casts.in_model(self.half):
            return function(*args, **kwargs)


@dataclass(frozen=True)
class Cast:
    """The calls of a module of a 16-bit model.

    Attributes:
        holds_wide: it, or a module inside it, has a tensor that stayed in fp32.
        is_copy: it is a copy, whose weights are fp32 between calls.
    """

    holds_wide: bool = True
    is_copy: bool = False

    def names(self, module: nn.Module) -> Iterable[str]:
        return (_CALL, *_public_methods(type(module)))

    def run(self, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any) -> Any:
        if name != _CALL:
            return _mixed.run(function, args, kwargs, self.holds_wide or self.is_copy)
        if self.is_copy:
            with RoundedWeights(module):
                return self._call(module, function, args, kwargs)
        return self._call(module, function, args, kwargs)

    def _call(self, module: nn.Module, function: _Function, args: Any, kwargs: Any) -> Any:
        if "_amp_forward" in module.__dict__ and not module._forward_pre_hooks:
            return function(*args, **kwargs)  # which does all this itself
        if torch.compiler.is_compiling():
            before_tracing()
            return _mixed.run(function, args, kwargs, self.holds_wide)
        before_module_forward(module)
        if isinstance(module, _CHECKS_DTYPES):
            args, kwargs = _rounded_for(module, (args, kwargs))
        try:
            return _mixed.run(function, args, kwargs, self.holds_wide)
        except RuntimeError as error:
            vars(error).setdefault("_amp_module", id(module))  # for the advice of `CastForward`
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> Cast:
        return replace(self, is_copy=True)


Calls = Union[Autocast, Cast]

# An RNN checks its input in Python, and TorchScript runs none, so neither reaches `_mixed`.
_CHECKS_DTYPES = (nn.RNNBase, getattr(torch.jit, "ScriptModule", nn.RNNBase))


def before_module_forward(module: nn.Module, args: Any = None) -> None:
    """The root's `forward` covers the whole model, but some trainers never call it."""
    if module._parameters and not torch.compiler.is_compiling():
        before_forward(separates_of(module._parameters.values()))


def put_on(module: nn.Module, calls: Calls) -> None:
    """A method that another library has set on the instance is left alone."""
    attributes = vars(module)
    attributes["_amp_calls"] = calls
    for name in calls.names(module):
        attributes.setdefault(name, MethodType(_wrapper(getattr(type(module), name), name), module))
    if _CALL in attributes:
        attributes.setdefault(_REPLICATE, MethodType(_replicate_for_data_parallel, module))


def take_off(module: nn.Module) -> None:
    attributes = vars(module)
    for name in attributes.keys() - without_calls(attributes).keys():
        del attributes[name]


def calls_of(module: nn.Module) -> Calls | None:
    return vars(module).get("_amp_calls")


def without_calls(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's `__dict__`, less what `put_on` added."""
    return {
        name: value
        for name, value in attributes.items()
        if name != "_amp_calls" and not is_wrapper(value)
    }


def is_wrapper(value: Any) -> bool:
    function = value.__func__ if isinstance(value, MethodType) else None
    # `functools.wraps` copies attributes, so another library's wrapper of ours has this one too.
    return function is not None and getattr(function, "_amp_wrapper", None) is function


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """`DataParallel` makes shallow copies, each of which must run on its own weights."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    attributes = vars(replica)
    for name, value in attributes.items():
        if is_wrapper(value):
            attributes[name] = MethodType(value.__func__, replica)
    if "_amp_forward" in attributes:
        attributes["_amp_forward"].copy_to(replica)
    return replica


vars(_replicate_for_data_parallel)["_amp_wrapper"] = _replicate_for_data_parallel


@functools.lru_cache(maxsize=1024)
def _public_methods(cls: type) -> tuple[str, ...]:
    """Those that the model's author wrote. A framework's do not compute with the weights."""
    found = {name: (owner, x) for owner in reversed(cls.__mro__) for name, x in vars(owner).items()}
    return tuple(
        name
        for name, (owner, value) in found.items()
        if inspect.isfunction(value)
        and not (name.startswith("_") or hasattr(nn.Module, name))
        and owner.__module__.partition(".")[0] not in _FRAMEWORKS
    )


@functools.lru_cache(maxsize=4096)
def _wrapper(original: _Function, name: str) -> _Function:
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = functools.partial(getattr(type(module), name), module)  # The class may change.
        calls = getattr(module, "_amp_calls", None)
        if calls is None:
            return function(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return calls.run(module, name, function, args, kwargs)
        # After a graph break, the compiler takes each frame that starts. It must get the model's
        # and not these, which all modules share, and which it would soon stop recompiling.
        compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
        try:
            if compiler is not None:
                function = functools.partial(_compiled, compiler, function)
            return calls.run(module, name, function, args, kwargs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(compiler)

    # The compiler keeps its notes by code. It starts no graph in torch's own, such as a
    # Sequential's `forward`, so it has to start here.
    method.__code__ = method.__code__.replace(co_name=name)
    if name == _CALL or not original.__module__.startswith("torch."):
        _skip_frames_of(method)
    functools.update_wrapper(method, original, updated=())
    vars(method)["_amp_wrapper"] = method
    return method


def _compiled(compiler: Any, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(None)


def _rounded_for(module: nn.Module, values: Any) -> Any:
    half = next((x.dtype for x in module.parameters() if x.dtype in _mixed.HALVES), None)
    return values if half is None else cast_floats(values, half)


def _skip_frames_of(function: Callable[..., Any]) -> None:
    """The compiler starts no graph at this function, but may inline it or compile what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        frames.skip_code(function.__code__)

"""Stands round every way into a prepared model: the call of each submodule, and its methods.

A script may skip the model's `forward`, as `generate` and `forward_features` do. So each module
holds its level's `Calls` as `_amp_calls`, and beside it bound methods that hide its class's.
"""

from __future__ import annotations

import functools
import inspect
import threading
from dataclasses import dataclass
from types import MethodType
from typing import Any, Callable, ClassVar, Iterable, Mapping

import torch
from torch import Tensor, nn

from .. import _torch
from ..optimizers._storage import HALVES
from ..weights._master import separates_of
from ..weights._masters import before_forward, before_tracing
from . import _casts, _frames, _mixed
from ._copies import RoundedWeights
from ._nested import cast_floats, map_leaves
from ._selection import is_scripted

_CALL = "_call_impl"
_REPLICATE = "_replicate_for_data_parallel"
_SCRIPT = "__prepare_scriptable__"
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric")

_Function = Callable[..., Any]
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class _Running(threading.local):
    model = 0
    """The id of the prepared model that this thread is in the call of."""


_running = _Running()


@dataclass(frozen=True)
class Calls:
    """What stands round the calls of one module.

    Attributes:
        model: the id of the module that was given to `initialize`.
        is_root: this is that module.
        is_idle: inside a call of that model, there is nothing left to do for this module.
        foreign_dtype: that of an input for which there is something to do all the same.
    """

    model: int = -1
    is_root: bool = False
    is_idle: bool = False
    foreign_dtype: ClassVar[torch.dtype | None] = None

    def names(self, module: nn.Module) -> Iterable[str]:
        raise NotImplementedError

    def run(self, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Autocast(Calls):
    """At O1.

    Attributes:
        half: the model's own dtype, or None in a module that is kept in fp32.
        has_masters: the model came with 16-bit weights to train.
        wraps_forward: the compiler may go straight to `forward`, so that needs the casts too.
        widens: it is a 16-bit embedding. Its result starts the residual stream, which is fp32
            under autocast only if that is.
        mixes: it is a 16-bit norm whose own code may take that stream with autocast off.
    """

    half: torch.dtype | None = None
    has_masters: bool = False
    wraps_forward: bool = False
    widens: bool = False
    mixes: bool = False

    def names(self, module: nn.Module) -> Iterable[str]:
        """Its other methods are not the model's forward, and may well compute a metric."""
        if isinstance(module, torch.fx.GraphModule):  # which pickles its `__dict__` whole
            return ()
        return (_CALL, "forward") if self.wraps_forward else (_CALL,)

    def run(self, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any) -> Any:
        if self.has_masters and torch.compiler.is_compiling():
            before_tracing()
        elif self.has_masters and name == _CALL:
            before_forward(separates_of(module.parameters(recurse=self.is_root)))
        if self.half is None:
            with _casts.disable_casts():
                return function(*args, **kwargs)
        if self.mixes:
            function, args, kwargs = _mixed.run, (function, args, kwargs, False), {}
        if not self.is_root and _casts.is_in_model():
            result = function(*args, **kwargs)
        else:
            with _casts.in_model(self.half):
                result = function(*args, **kwargs)
        if self.widens and _casts.active() is not None:
            return map_leaves(_widened, result)
        return result


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


@dataclass(frozen=True)
class Cast(Calls):
    """In a 16-bit model.

    Attributes:
        holds_wide: the module, or one inside it, has a tensor that stayed in fp32.
        is_copy: its weights are fp32 between calls, as a copy's and a momentum encoder's are.
    """

    holds_wide: bool = True
    is_copy: bool = False
    foreign_dtype = torch.float32

    def names(self, module: nn.Module) -> Iterable[str]:
        """One wrapper is enough for a call, unless its hooks compute with the weights too."""
        names = _public_methods(type(module))  # type: ignore[arg-type]
        if self.is_root or not _has_forward_to_wrap(module):
            return (_CALL, *names)
        if self.is_copy or module._forward_pre_hooks:
            return (_CALL, "forward", *names)
        return ("forward", *names)

    def run(self, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any) -> Any:
        if name not in (_CALL, "forward"):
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
        else:
            before_module_forward(module)
            if isinstance(module, _CHECKS_DTYPES):
                args, kwargs = _rounded_for(module, (args, kwargs))
        return _mixed.run(function, args, kwargs, self.holds_wide)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cast:
        return Cast(holds_wide=self.holds_wide, is_copy=True)


# An RNN checks its input in Python, and TorchScript runs none, so neither reaches `_mixed`.
_CHECKS_DTYPES = (nn.RNNBase, getattr(torch.jit, "ScriptModule", nn.RNNBase))


def forward_spoils_export(module: nn.Module) -> bool:
    """Before torch 2.10, a strict export fails on a module with tensors and a `forward` set on it.

    A module that is still being unpickled may yet get tensors.
    """
    tensors = (vars(module).get(name, True) for name in ("_parameters", "_buffers"))
    return torch.__version__ < "2.10" and any(tensors)


def _is_generated(module: nn.Module) -> bool:
    return is_scripted(module) or isinstance(module, torch.fx.GraphModule)


def _has_forward_to_wrap(module: nn.Module) -> bool:
    """A `Sequential` computes nothing itself, and the compiler would start a graph in a wrapper."""
    if forward_spoils_export(module) or _is_generated(module):
        return False
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward) or forward in (nn.Module.forward, nn.Sequential.forward):
        return False
    return "forward" not in vars(module) or is_wrapper(module.forward)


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
    if _CALL in attributes or "forward" in attributes:
        attributes.setdefault(_REPLICATE, MethodType(_replicate_for_data_parallel, module))
    if isinstance(calls, Cast) and not (hasattr(type(module), _SCRIPT) or _is_generated(module)):
        attributes.setdefault(_SCRIPT, MethodType(__prepare_scriptable__, module))


def take_off(module: nn.Module) -> None:
    attributes = vars(module)
    for name in attributes.keys() - without_calls(attributes).keys():
        del attributes[name]


def calls_of(module: nn.Module) -> Calls | None:
    return vars(module).get("_amp_calls")


def runs_unwrapped(module: nn.Module, x: Tensor) -> bool:
    """Whether nothing that is set on the instance, by amp or others, acts on a call on x now."""
    wrappers = [vars(module)[name] for name in (_CALL, "forward") if name in vars(module)]
    calls = calls_of(module)
    if calls is None or not all(map(is_wrapper, wrappers)):
        return not wrappers
    return calls.is_idle and calls.model == _running.model and x.dtype is not calls.foreign_dtype


def without_calls(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A module's `__dict__`, less what `put_on` added. A library may keep one by another name."""
    return {
        name: value
        for name, value in attributes.items()
        if name != "_amp_calls" and not (is_wrapper(value) and value.__name__ == name)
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


def __prepare_scriptable__(module: nn.Module) -> nn.Module:
    """TorchScript compiles the methods that it finds on the instance, so it gets a bare twin."""
    twin = object.__new__(type(module))
    vars(twin).update(without_calls(vars(module)), _modules=dict(module._modules))
    return twin


for _method in (_replicate_for_data_parallel, __prepare_scriptable__):
    vars(_method)["_amp_wrapper"] = _method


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
        function = getattr(type(module), name)  # The class may have changed.
        calls = getattr(module, "_amp_calls", None)
        if calls is None:
            return function(module, *args, **kwargs)
        if _is_dynamo_compiling():
            return calls.run(module, name, functools.partial(function, module), args, kwargs)
        try:
            if calls.is_idle and calls.model == _running.model and not _torch.function_mode_count():
                if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                    is_given_wide = args[0].dtype is calls.foreign_dtype
                else:
                    is_given_wide = calls.foreign_dtype and _mixed.has_wide(args, kwargs)
                if not is_given_wide:
                    return function(module, *args, **kwargs)
            return _run(calls, module, name, functools.partial(function, module), args, kwargs)
        except RuntimeError as error:
            vars(error).setdefault("_amp_module", id(module))  # for the advice of `CastForward`
            raise

    # The compiler keeps its notes by code. It starts no graph in torch's own, such as a
    # Sequential's `forward`, so it has to start here.
    method.__code__ = method.__code__.replace(co_name=name)
    if name == _CALL or not original.__module__.startswith("torch."):
        _torch.skip_frames_of(method)
    functools.update_wrapper(method, original, updated=())
    method.__name__ = name
    vars(method)["_amp_wrapper"] = method
    return method


def _run(
    calls: Calls, module: nn.Module, name: str, function: _Function, args: Any, kwargs: Any
) -> Any:
    """After a graph break, the compiler must get the model's frames and not these.

    All modules share them, so it would soon stop recompiling them, and all that they call.
    """
    outer, compiler = _running.model, _torch.set_frame_compiler(None)
    try:
        if compiler is not None:
            function = _frames.under(compiler, function)
        if calls.is_root and name == _CALL:
            _running.model = calls.model
        return calls.run(module, name, function, args, kwargs)
    finally:
        _running.model = outer
        _torch.set_frame_compiler(compiler)


_torch.skip_frames_of(_run)


def _rounded_for(module: nn.Module, values: Any) -> Any:
    half = next((x.dtype for x in module.parameters() if x.dtype in HALVES), None)
    return values if half is None else cast_floats(values, half)

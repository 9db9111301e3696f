"""Gives one module a subclass of its own class, in place, and takes it away again.

So the module's parameters, hooks and attributes stay. The subclass has the name of the original,
and code that picks modules by `isinstance` or by class name still finds it.
"""

from __future__ import annotations

from functools import cached_property, lru_cache, wraps
from types import MethodType
from typing import Any, Callable, ClassVar, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ... import _torch
from ...amp._forward import inner_forward, unwrapped
from .._arguments import PLAIN_TYPES
from .._op import fall_back
from ._proofs import Proofs, Unproven
from ._shortcuts import Shortcuts


class Fused:
    """The base of the mixins, one of which comes before the module's own class in its subclass."""

    _part: ClassVar[str] = ""
    """What the mixin fuses, if that is not the whole module."""

    _facts: ClassVar[tuple[str, ...]] = ()
    """The attributes in which the module keeps what `fuse_layers` found."""

    _shared: ClassVar[tuple[str, ...]] = ("_shortcuts",)
    """The attributes that a model's modules of one class have in common."""

    _is_for_tracers: ClassVar[bool] = True
    """Whether the compiler gets the fused form, or else the model's code, to fuse by itself."""

    _original: ClassVar[Any]

    _recomputes = True
    """The option `recompute` of `fuse_layers`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(module)(...)` makes an unfused module, since the new one has had no trial."""
        self.__class__ = self._original
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """pickle cannot find a class that was made at run time."""
        return blank, type(self).__bases__, self.__getstate__()

    def __repr__(self) -> str:
        """The only place where the name differs: libraries look models up by `_get_name`."""
        return f"Fused{super().__repr__()}"

    @cached_property
    def _proofs(self) -> Proofs:
        return Proofs()

    @cached_property
    def _shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._own_forward(*args, **kwargs)

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.forward(self, *args, **kwargs)


class Swap(NamedTuple):
    """A proved change to one module."""

    module: nn.Module
    mixin: type[Fused]
    facts: Mapping[str, Any]

    @property
    def label(self) -> str:
        name = type(self.module).__name__
        return f"{name} ({self.mixin._part})" if self.mixin._part else name


def apply(swap: Swap) -> None:
    module, original = swap.module, type(swap.module)
    _set_class(module, _subclass(swap.mixin, original))  # type: ignore[arg-type]
    # amp's wrapper and Accelerate's hook follow the module. Most others hold on to the old forward.
    forwards = inner_forward(module), unwrapped(vars(module).get("_old_forward"))
    if MethodType(type(module).forward, module) not in forwards:
        _set_class(module, original)
        raise Unproven("has had its forward replaced; fuse the model before wrapping it")
    vars(module).update(swap.facts)


def undo(module: Fused) -> None:
    for name in (*module._facts, "_proofs", "_shortcuts", "_recomputes"):
        vars(module).pop(name, None)
    _set_class(module, _without_mixin(type(module)))


def _set_class(module: Any, cls: Any) -> None:
    """Accelerate keeps the bound `forward` on the module, while it is hooked and afterwards."""
    before = MethodType(type(module).forward, module)
    module.__class__ = cls
    for name in ("forward", "_old_forward"):
        if vars(module).get(name) == before:
            vars(module)[name] = MethodType(cls.forward, module)


def blank(mixin: type, original: type) -> Any:
    return object.__new__(_subclass(mixin, original))


def is_autograd_compiled() -> bool:
    """In a backward, whether compiled autograd runs it and not the engine."""
    return torch.compiler.is_compiling() or _torch.current_autograd_node() is None


def is_ordinary(x: Any) -> bool:
    """Not a nested tensor, a DTensor, or a proxy of torch.fx."""
    return (type(x) in PLAIN_TYPES and not x.is_nested) or isinstance(x, _torch.FakeTensor)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or _torch.is_jit_tracing()


def may_fuse(op: str, x: Any) -> bool:
    if is_ordinary(x):
        return True
    note_unfused(op, x, "a nested or subclassed tensor")
    return False


def note_unfused(op: str, x: Any, reason: str) -> None:
    """Records that a call on `x` runs the model's own code, for `explain` and strict profiles."""
    if isinstance(x, Tensor) and not torch.compiler.is_compiling():
        fall_back(op, x.device, f"{reason} needs the unfused module")


@lru_cache(maxsize=None)
def _subclass(mixin: type[Fused], original: Any) -> Any:
    # torch's tracers do not look inside a class that seems to be torch's own.
    is_torchs = original.__module__.startswith("torch.")
    namespace = {
        "__module__": __name__ if is_torchs else original.__module__,
        "__qualname__": original.__qualname__,
        "_original": original,
        "forward": _forward(mixin, original),
    }
    return type(original.__name__, (mixin, original), namespace)


def _forward(mixin: type[Fused], original: Any) -> Callable[..., Any]:
    """Has the original's signature, from which trainers learn what to pass."""

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs or torch.compiler.is_dynamo_compiling()):
            shortcuts = self.__dict__.get("_shortcuts")
            if shortcuts is not None and (result := shortcuts.take(self, args)) is not None:
                return result
        # A wrapper may keep this function after `undo`. ONNX has none of our ops.
        if isinstance(self, mixin) and (
            not is_traced() or (mixin._is_for_tracers and not torch.onnx.is_in_onnx_export())
        ):
            return self._fused_forward(*args, **kwargs)
        return original.forward(self, *args, **kwargs)

    # torch.compile allows each code object only a few variants, so classes must not share one.
    function: Any = forward
    function.__code__ = function.__code__.replace(co_name=f"forward_of_{original.__name__}")
    return forward


def _without_mixin(cls: type) -> Any:
    """FSDP and parametrizations put a subclass of their own on top of ours, which must stay."""
    if not issubclass(cls, Fused):
        return cls
    if "_original" in vars(cls):
        return cls._original
    return type(cls.__name__, tuple(map(_without_mixin, cls.__bases__)), dict(vars(cls)))

"""Runs a model's own Python in a closed world, where all that it can reach is recorded.

The code gets stand-ins for `self`, its globals, its closure and its defaults. Through them it may
read constants, which become `Guards`, and call other plain Python, which runs in the same way.
Anything else is refused, such as a write to an attribute, a collective, a hook or a random number.
So code that runs to its end has no effect but its result, for as long as its guards hold.
"""

from __future__ import annotations

import builtins
import copy
import enum
import sys
from contextvars import ContextVar
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Callable, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ...amp._calls import is_wrapper
from .._guards import ABSENT, Guards, Namespace
from ._proofs import Unproven

_CONSTANTS = (type(None), int, float, str, enum.Enum, torch.dtype, torch.device)
_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "callable", "enumerate", "float", "getattr", "hasattr", "int"),
    *("len", "list", "map", "max", "min", "range", "reversed", "round", "slice", "sorted", "str"),
    *("sum", "tuple", "zip"),
)
# The fused layers do not run under a tracer, so these say the same in a trial as in any call.
_ASK_FOR_TRACERS = (
    torch.jit.is_scripting,  # type: ignore[attr-defined]
    torch.jit.is_tracing,  # type: ignore[attr-defined]
    torch.compiler.is_compiling,
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Failed(Unproven):
    """The code raised an error of its own, which says less of it than a refusal does."""


class Seen(NamedTuple):
    """A real object, and the name by which the code reached it.

    The module and its parts have `guards` of their own. Any other object must stay the same one.
    """

    real: Any
    name: str
    guards: Guards | None


class Sandbox:
    """A subclass says what becomes of tensors, and which calls it answers itself."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self._seen: dict[int, Seen] = {}  # by the id of each stand-in
        self._stand_ins: dict[int, Any] = {}  # by the id of each real object that is no part
        self._kept: list[Any] = []  # so that no id is used twice
        self._guarded: set[tuple[int, str]] = set()
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._refusal: Unproven | None = None

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls a stand-in. The code may want another shape or attribute, and raise anything."""
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            failure = Failed(f"failed on a trial input ({type(error).__name__}: {error})")
            raise self._refusal or failure from None
        if self._refusal:  # which the code has caught
            raise self._refusal
        if any(given != original for given, original in self._lists):
            self.refuse("changes a list")
        return result

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or Unproven(reason)
        raise self._refusal

    def method(self, module: nn.Module, cls: type, name: str) -> Callable[..., Any]:
        """The method of `cls`, bound to a stand-in for the module that the guards are of."""
        self.guards.values["__class__"] = type(module)
        owner = self._new_stand_in(Seen(module, "self", self.guards))
        return partial(getattr(self.see(cls, cls.__name__), name), owner)

    def see(self, value: Any, name: str) -> Any:
        """What the code gets for `value`."""
        if _is_constant(value):
            return value
        if type(value) is tuple:
            return tuple(self.see(item, name) for item in value)
        if type(value) is list and all(map(_is_constant, value)):
            self._lists.append((list(value), value))
            return self._lists[-1][0]
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = self._new_stand_in(Seen(value, name, None))
        return self._stand_ins[id(value)]

    def read(self, owner: Seen, name: str, label: str | None = None) -> Any:
        """What the code gets for an attribute, which becomes a guard."""
        real, label = owner.real, label or f"{owner.name}.{name}"
        if isinstance(computed := getattr(type(real), name, None), property):
            return self.see(computed.fget, label)(self._new_stand_in(owner))
        value = getattr(real, name, ABSENT)
        if isinstance(value, MethodType) and value.__self__ is real:
            if owner.guards is None:
                self.guard(owner, name, value)
            else:
                owner.guards.parts.setdefault(name, Guards()).values["__func__"] = value.__func__
            return partial(self._function_of(value, name, label), self._new_stand_in(owner))
        if owner.guards is not None and isinstance(value, (nn.Module, Tensor)):
            part = owner.guards.parts.setdefault(name, Guards())
            return self._new_stand_in(Seen(value, label, part))
        self.guard(owner, name, copy.copy(value) if type(value) is list else value)
        if value is ABSENT:
            raise AttributeError(f"there is no {label}")
        return self.see(value, label)

    def guard(self, owner: Seen, name: str, value: Any) -> None:
        if owner.guards is not None:
            owner.guards.values[name] = value
        elif (id(owner.real), name) not in self._guarded:
            self._guarded.add((id(owner.real), name))
            self.guards.elsewhere.append((owner.real, name, value))

    def call(self, callee: Seen, /, *args: Any, **kwargs: Any) -> Any:
        real = callee.real
        home = getattr(real, "__module__", None) or ""
        if home == "math" or any(real is function for function in _ASK_FOR_TRACERS):
            return real(*args, **kwargs)
        holder = getattr(real, "__self__", None)
        if isinstance(holder, (ContextVar, dict)) and real.__name__ == "get":
            ask = partial(real, *self._real(args))
            self.guards.answers.append((ask, ask()))
            return self.see(ask(), callee.name)
        if isinstance(real, partial):
            given = [self.see(x, callee.name) for x in real.args]
            named = {key: self.see(x, callee.name) for key, x in real.keywords.items()}
            return self.see(real.func, callee.name)(*given, *args, **{**named, **kwargs})
        if isinstance(real, nn.Module):
            return self._call_module(callee, args, kwargs)
        is_torchs = home.startswith("torch.") and not home.startswith("torch.nn.modules.")
        if isinstance(real, FunctionType) and not is_torchs:
            return self._call_function(real, args, kwargs)
        self.refuse(f"calls {callee.name}")

    def tensor(self, seen: Seen) -> Any:
        """What the code gets for a parameter, a buffer or any other tensor that it finds."""
        raise NotImplementedError

    def class_of(self, value: Any) -> type:
        seen = self._seen.get(id(value))
        if seen is None:
            return type(value)
        self.guard(seen, "__class__", type(seen.real))
        return type(seen.real)

    def _new_stand_in(self, seen: Seen) -> Any:
        stand_in = self.tensor(seen) if isinstance(seen.real, Tensor) else _stand_in(self, seen)
        self._seen[id(stand_in)] = seen
        self._kept.append(stand_in)
        return stand_in

    def _function_of(self, method: MethodType, name: str, label: str) -> Any:
        """The model's own, beneath what amp or `fuse_layers` has put in its place."""
        cls = type(method.__self__)
        if is_wrapper(method):
            return self.read(self._seen_as(cls), name, label)
        if "_original" in vars(cls) and vars(cls).get(name) is method.__func__:
            return self.read(self._seen_as(vars(cls)["_original"]), name, label)
        return self.see(method.__func__, label)

    def _call_module(self, module: Seen, args: Any, kwargs: Any) -> Any:
        self.guard(module, "__class__", type(module.real))
        for name in _HOOKS:
            self.guard(module, name, copy.copy(getattr(module.real, name)))
        has_hooks = any(getattr(module.real, name) for name in _HOOKS)
        if has_hooks or type(module.real).__call__ is not nn.Module.__call__:
            self.refuse(f"calls {module.name}, which has hooks")
        return self.read(module, "forward")(*args, **kwargs)

    def _call_function(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        closure = {
            name: self.read(self._seen_as(cell), "cell_contents", name)
            for name, cell in zip(names, cells)
        }
        scope = _Scope(self, self._globals_of(function))
        scope.update(__builtins__={"__import__": self._import}, isinstance=self._isinstance)
        scope["id"] = lambda value: id(self._real(value))
        if "__class__" in closure and args:
            scope["super"] = partial(self._super, closure["__class__"], args[0])
        given, cells = dict(scope), tuple(map(CellType, closure.values()))
        defaults = tuple(self.see(x, "a default") for x in function.__defaults__ or ())
        twin = FunctionType(function.__code__, scope, None, defaults, cells)
        named = function.__kwdefaults__ or {}
        twin.__kwdefaults__ = {name: self.see(x, name) for name, x in named.items()}
        result = twin(*args, **kwargs)
        rebinds = any(cell.cell_contents is not x for cell, x in zip(cells, closure.values()))
        if rebinds or scope.keys() != given.keys():
            self.refuse("assigns a global or a nonlocal variable")
        return result

    def _seen_as(self, value: Any, name: str = "") -> Seen:
        return self._seen[id(self.see(value, name))]

    def _globals_of(self, function: FunctionType) -> Seen:
        for other, _, _ in self.guards.elsewhere:
            if isinstance(other, Namespace) and vars(other) is function.__globals__:
                return self._seen_as(other)
        return self._seen_as(Namespace(function.__globals__))

    def _real(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._real, value))
        return self._seen[id(value)].real if id(value) in self._seen else value

    def _import(self, name: str, scope: Any, _: Any, names: Any, level: int = 0) -> Any:
        if level or name not in sys.modules:
            self.refuse(f"imports {name}")
        return self.see(__import__(name, fromlist=names), name)

    def _isinstance(self, value: Any, classes: Any) -> bool:
        return issubclass(self.class_of(value), self._real(classes))

    def _super(self, cls: Any, instance: Any, *explicit: Any) -> Any:
        cls, instance = explicit or (cls, instance)
        return _Super(
            self.see(super(self._real(cls), self.class_of(instance)), "super()"), instance
        )


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS)


def _stand_in(sandbox: Sandbox, seen: Seen) -> Any:
    """An object with no attribute of its own. Python refuses what it has no special method for."""

    def assign(self: Any, name: str, *value: Any) -> None:
        sandbox.refuse(f"assigns {seen.name}.{name}")

    def look_into(self: Any, *args: Any) -> None:
        sandbox.refuse(f"uses the contents of {seen.name}")

    def is_true(self: Any) -> bool:
        if hasattr(seen.real, "__len__") or hasattr(seen.real, "__bool__"):
            look_into(self)
        return True

    def equals(self: Any, other: Any) -> bool:
        if not isinstance(seen.real, (type, FunctionType, type(len))):
            sandbox.refuse(f"compares {seen.name}")
        return self is other

    methods = {
        "__slots__": (),
        "__class__": property(lambda self: sandbox.read(seen, "__class__")),
        "__getattr__": lambda self, name: sandbox.read(seen, name),
        "__setattr__": assign,
        "__delattr__": assign,
        "__call__": staticmethod(partial(sandbox.call, seen)),
        **dict.fromkeys(["__getitem__", "__setitem__", "__contains__", "__len__"], look_into),
        "__bool__": is_true,
        "__eq__": equals,
        "__hash__": object.__hash__,
    }
    return type(type(seen.real).__name__, (), methods)()


class _Scope(dict):  # type: ignore[type-arg]
    """The globals of a function in the sandbox, and its builtins."""

    def __init__(self, sandbox: Sandbox, real: Seen) -> None:
        self._sandbox, self._real = sandbox, real

    def __missing__(self, name: str) -> Any:
        try:
            return self._sandbox.read(self._real, name, name)
        except AttributeError:
            builtin = getattr(builtins, name)
        return builtin if name in _PURE_BUILTINS else self._sandbox.see(builtin, name)


class _Super:
    def __init__(self, classes: Any, instance: Any) -> None:
        self._classes, self._instance = classes, instance

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._classes, name), self._instance)

"""Names modules, and tells a listener as each is entered and left."""

from __future__ import annotations

import os
import threading
import warnings
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Callable, ContextManager, Iterator, NamedTuple, Sequence, Union
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

Models = Union[nn.Module, Sequence[nn.Module], None]


def as_models(model: Models) -> list[nn.Module]:
    models: list[Any] = (
        [] if model is None else list(model) if isinstance(model, (list, tuple)) else [model]
    )
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, a list of them or None; got {type(each).__name__}"
            )
    return models


class Names:
    """A lone model's parts go by `named_modules`. Any other root puts its class's name in front.

    A module that belongs to no root, such as one that layers share through a global, is named after
    its caller at each call.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._roots: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._unowned: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # names in use
        for model in map(_uncompiled, models):
            self._add(model, self._name_root(model), prefixed=len(models) > 1)

    def of(self, module: nn.Module, caller: str | None) -> str:
        module = _uncompiled(module)
        if module in self._names:
            return self._names[module]
        if caller is None:
            self._add(module, self._name_root(module), prefixed=True)
            return self._names[module]
        if hasattr(module, "can_torch_compile"):  # a function, as Hugging Face's `kernels` wraps it
            return caller
        if not self._unowned.get(module, "").startswith(f"{caller}."):
            parts = module.named_modules(prefix=f"{caller}.{type(module).__name__}")
            self._unowned.update((part, path) for path, part in parts)
        return self._unowned[module]

    def _name_root(self, root: nn.Module) -> str:
        kind, taken = type(root).__name__, set(self._roots.values())
        names = (kind if number == 1 else f"{kind}#{number}" for number in count(1))
        self._roots[root] = next(name for name in names if name not in taken)
        return self._roots[root]

    def _add(self, root: nn.Module, name: str, prefixed: bool) -> None:
        for path, module in root.named_modules(prefix=name if prefixed else ""):
            self._names.setdefault(module, path or name)


def _uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


Enter = Callable[[nn.Module, str, bool], Any]
"""Takes a module, its name and whether it is outermost. The result goes to `Leave`."""

Leave = Callable[[Any, Any], None]
"""Also takes the module's output, which is None after an exception."""


class _Call(NamedTuple):
    module: nn.Module
    name: str
    entered: Any
    last_hook: RemovableHandle | None


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []


class Follower:
    """Its hooks are torch's global ones, so a model copies and pickles as ever."""

    def __init__(self, names: Names, enter: Enter, leave: Leave) -> None:
        self._names, self._enter, self._leave = names, enter, leave
        self._calls = _Calls()
        self._process = os.getpid()

    @property
    def current(self) -> Any:
        """What `enter` returned for the innermost module that is running in this thread."""
        stack = self._calls.stack
        return stack[-1].entered if stack else None

    def in_worker(self) -> bool:
        """A forked data worker inherits the hooks."""
        return os.getpid() != self._process

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(ignoring("Using `torch.compile.module.` when there are global"))
            hooks.enter_context(register_module_forward_pre_hook(self._before))
            hooks.enter_context(register_module_forward_hook(self._after, always_call=True))
            hooks.callback(self._unwind)
            yield

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.in_worker():
            return
        stack = self._calls.stack
        name = self._names.of(module, stack[-1].name if stack else None)
        entered, last_hook = self._enter(module, name, not stack), None
        if module._forward_hooks and module is _uncompiled(module):
            # Global hooks run first, but what a module's own hooks do belongs to it.
            last_hook = module.register_forward_hook(self._pop, always_call=True)
        stack.append(_Call(module, name, entered, last_hook))

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._calls.stack and self._calls.stack[-1].last_hook is None:
            self._pop(module, args, output)

    def _pop(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self._calls.stack
        if stack and stack[-1].module is module:
            call = stack.pop()
            if call.last_hook is not None:
                call.last_hook.remove()
            self._leave(call.entered, output)

    def _unwind(self) -> None:
        """KeyboardInterrupt runs no hook."""
        while self._calls.stack:
            self._pop(self._calls.stack[-1].module, (), None)


def ignoring(message: str) -> ContextManager[object]:
    """Unlike `catch_warnings`, this leaves alone the filters that the block itself adds."""
    warnings.filterwarnings("ignore", message)
    entry, filters = warnings.filters[0], vars(warnings)
    stack = ExitStack()
    stack.callback(lambda: entry in filters["filters"] and filters["filters"].remove(entry))
    return stack

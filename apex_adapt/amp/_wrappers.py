"""Finds the optimizer that amp should take, given another library's wrapper of one.

A wrapper that only passes calls on, as Accelerate's and Lightning's do, stands for the optimizer
inside it. One that does part of the update, as schedule-free's does, must see the gradients and be
skipped whole, so amp takes it for a stock optimizer, through an `Adapter`.
"""

from __future__ import annotations

import weakref
from typing import Any, Mapping

from torch.optim import Optimizer

_adapters: weakref.WeakKeyDictionary[Any, Adapter] = weakref.WeakKeyDictionary()


def unwrap(given: Any) -> Optimizer:
    if hasattr(given, "_amp_wrapped"):  # as LARC has
        return unwrap(given._amp_wrapped)
    if isinstance(given, Optimizer):
        if "state" not in vars(given) and hasattr(given, "optimizer"):
            return unwrap(given.optimizer)
        if hasattr(given, "_optimizer_step_pre_hooks"):  # `Optimizer.__init__` has run
            return given
    if not all(hasattr(given, name) for name in ("param_groups", "state", "step", "zero_grad")):
        raise TypeError(
            "optimizers must be a torch.optim.Optimizer or a list of them; got "
            f"{type(given).__name__}"
        )
    if given not in _adapters:
        _adapters[given] = Adapter(given)
    return _adapters[given]


class Adapter(Optimizer):
    """Gives a wrapper that is not a complete `Optimizer` the hooks that amp needs."""

    def __init__(self, wrapper: Any) -> None:
        if any(hasattr(inner, "_amp_stash") for inner in vars(wrapper).values()):
            raise ValueError(
                f"the optimizer inside this {type(wrapper).__name__} is already under amp, so the "
                "wrapper would not see its gradients. Wrap it first, and pass the wrapper to "
                "amp.initialize."
            )
        self.__setstate__({"defaults": {}})  # `__init__` without groups or state of its own
        self._wrapper: Any = weakref.ref(wrapper)
        self._given: list[str] = []

    def give_to_wrapper(self, attributes: Mapping[str, Any]) -> None:
        """Sends the wrapper's calls to the methods that amp has set on this adapter."""
        self._given = [name for name in attributes if name != "__getstate__"]
        vars(self._wrapper()).update({name: attributes[name] for name in self._given})

    def restore_wrapper(self) -> None:
        for name in self._given:
            del vars(self._wrapper())[name]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._wrapper().param_groups

    @property
    def state(self) -> Any:
        return self._wrapper().state

    @state.setter
    def state(self, _: Any) -> None:
        """The wrapper keeps its own mapping, so a weight does not find its master's state."""

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("step", *args, **kwargs)

    def zero_grad(self, *args: Any) -> None:
        self._call("zero_grad", *args)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._call("add_param_group", param_group)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._wrapper()
        return getattr(type(wrapper), name)(wrapper, *args, **kwargs)

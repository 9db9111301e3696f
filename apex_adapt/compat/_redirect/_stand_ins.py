"""Modules that stand in for absent ones. Only the script can be the first to import them."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Mapping

from ._audience import Caller, caller


def build(
    contents: Mapping[str, Mapping[str, Any]], explain: Callable[[str], str]
) -> dict[str, ModuleType]:
    """Makes a module of each entry, with its children, which must follow it, as attributes.

    `explain` gives the message for the full name of anything that is missing.
    """
    modules: dict[str, ModuleType] = {}
    for name, members in contents.items():
        modules[name] = _module(name, members, explain)
        parent, _, child = name.rpartition(".")
        if parent in modules:
            setattr(modules[parent], child, modules[name])
    return modules


def _module(name: str, members: Mapping[str, Any], explain: Callable[[str], str]) -> ModuleType:
    def lacking(attribute: str) -> None:
        raise AttributeError(explain(f"{name}.{attribute}"))

    module = ModuleType(name)
    vars(module).update(members, __getattr__=lacking)
    return module


class Importer:
    """A finder and a loader. It calls `on_import` as each of `modules` is imported."""

    def __init__(
        self,
        modules: Mapping[str, ModuleType],
        explain: Callable[[str], str],
        on_import: Callable[[], None],
    ) -> None:
        self._modules, self._explain, self._on_import = modules, explain, on_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules and name.rpartition(".")[0] not in self._modules:
            return None
        frame, only_asks = sys._getframe(1), False
        while frame.f_back and frame.f_globals.get("__package__") == "importlib":
            only_asks |= frame.f_code.co_name == "find_spec"  # That function expects None.
            frame = frame.f_back
        if caller(frame) is not Caller.SCRIPT and "torch_npu" not in sys.modules:
            return None
        if name in self._modules:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if only_asks:
            return None
        # The error names no module, or `from x import y` would replace its message.
        raise ModuleNotFoundError(self._explain(name))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        self._on_import()

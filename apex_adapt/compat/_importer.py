"""Makes the modules of the map, each when it is first imported."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, Iterator

from ._map import ADVICE, MODULES, STARRED


def populate(name: str) -> None:
    """Gives the module `name`, which is being imported, the contents of apex's of that name."""
    install()
    _IMPORTER.exec_module(sys.modules[name])


def install() -> None:
    """From here on the map's modules are ours, whichever apex is installed."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


def contents(name: str) -> Iterator[tuple[str, Any]]:
    """The names that the map gives a module, with their objects."""
    for place, names in MODULES[name].items():
        module, _, inner = place.partition(":")
        source = import_module(f"apex_adapt.{module}")
        source = getattr(source, inner) if inner else source
        for entry in source.__all__ if names == "*" else names.split():
            theirs, _, ours = entry.partition("=")
            yield theirs, getattr(source, ours or theirs)


class _Importer:
    """A finder and a loader, without the base classes, whose import alone takes 10 ms."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ADVICE and (name not in MODULES or _is_source_on_the_path(name)):
            return None
        is_package = any(other.startswith(f"{name}.") for other in MODULES)
        return ModuleSpec(name, self, origin="apex-adapt", is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        if spec.name in ADVICE:
            # The error names no module, or `from apex import x` would replace its message.
            raise ModuleNotFoundError(_lacking(spec.name))

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        found = dict(contents(name))
        for key in found:
            if f"{name}.{key}" in MODULES:  # imported later, it would replace the attribute
                import_module(f"{name}.{key}")
        public = [key for key in found if not key.startswith("_")]
        public += STARRED if name == "apex" else ()
        if variables := {key: x for key, x in found.items() if isinstance(x, property)}:
            module.__class__ = type("module", (ModuleType,), variables)
        vars(module).update(found, __all__=public, __getattr__=partial(_submodule, name))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        return compile(f"from {name} import main\nraise SystemExit(main())", name, "exec")


def _is_source_on_the_path(name: str) -> bool:
    """apex's extension modules are compiled, so a `syncbn.py` is our shim or the script's own."""
    spec = None if name.partition(".")[0] == "apex" else PathFinder.find_spec(name)
    return spec is not None and isinstance(spec.loader, SourceFileLoader)


def _submodule(parent: str, attribute: str) -> ModuleType:
    name = f"{parent}.{attribute}"
    if name not in MODULES:
        raise AttributeError(_lacking(name))
    return import_module(name)


def _lacking(name: str) -> str:
    advice = ADVICE.get(name, "docs/migration.md lists what it has")
    return f"{name} is not part of apex-adapt, which provides this `apex`: {advice}."


_IMPORTER = _Importer()

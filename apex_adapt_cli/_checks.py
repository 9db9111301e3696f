"""The doctor's checks. This is its child process, which writes a report to the path given."""

from __future__ import annotations

import json
import sys
import warnings
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Callable, Iterator, Sequence

from ._doctor import Report

_OLDEST_TORCH = "2.4"


def _find_apex(report: Report) -> None:
    """Without importing it, which another project's may not survive."""
    spec = find_spec("apex")
    if spec is None or spec.origin is None:
        report["apex"] = {"provider": "none", "to use ours": "pip install ./dropin"}
    elif spec.origin == "apex-adapt" or b"apex_adapt.compat" in Path(spec.origin).read_bytes():
        report["apex"] = {"provider": "apex-adapt", "path": spec.origin}
    else:
        advice = "pip install ./dropin, or start the script with `apex-adapt run`"
        report["apex"] = {"provider": "another project", "path": spec.origin, "to use ours": advice}


def _import_torch(report: Report) -> None:
    try:
        import apex_adapt  # noqa: F401
    except ModuleNotFoundError as error:
        package = {"torch": "torch", "yaml": "pyyaml"}.get(error.name or "")
        if package is None:
            raise
        raise ImportError(f"{package} is not installed. Run `pip install {package}`.") from None
    except Exception:
        _refuse_old_torch()  # the likelier cause, if so
        raise
    _refuse_old_torch()


def _refuse_old_torch() -> None:
    version = getattr(sys.modules.get("torch"), "__version__", _OLDEST_TORCH)
    if version < _OLDEST_TORCH:  # torch's version string compares as a version
        raise ImportError(
            f"torch {version} is too old. Run `pip install 'torch>={_OLDEST_TORCH}'`."
        )


def _probe_backends(report: Report) -> None:
    from apex_adapt.dispatch._registry import BrokenBackend, backend_names, load_backend

    report["backends"] = {}
    for name in backend_names():
        backend = load_backend(name)
        hardware, unavailable = backend.hardware(), backend.unavailable()
        report["backends"][name] = {
            "device": None if hardware is None else str(backend.device()),
            "hardware": None if hardware is None else dict(hardware),
            "unavailable": unavailable,
        }
        if unavailable and (hardware is not None or isinstance(backend, BrokenBackend)):
            report["problems"].append(f"backend {name!r} is unavailable: {unavailable}")


@contextmanager
def _warnings_as_problems(report: Report) -> Iterator[None]:
    """A backend warns when it falls back, and the self-test would pass all the same."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
    notes = (str(warning.message) for warning in caught if warning.category is RuntimeWarning)
    known = [state["unavailable"] for state in report["backends"].values() if state["unavailable"]]
    report["problems"] += [note for note in notes if not any(text in note for text in known)]


def _choose_profile(report: Report) -> None:
    from apex_adapt.dispatch._runtime import runtime
    from apex_adapt.dispatch._walk import is_native

    with _warnings_as_problems(report):
        active = runtime()
    report["profile"] = {
        "name": active.profile.name,
        "chosen": active.chosen_by,
        "backend": active.profile.backend,
        "device": str(active.backend.device()),
        "collectives": active.collectives(),
        "tensor_lists": "native" if is_native() else "Python",
    }
    servers = active.servers().items()
    report["ops"] = {op: {"backend": name, "why": why} for op, (name, why) in servers}


def _self_test(report: Report) -> None:
    """Each check of the conformance suite once, on fp16 where it takes a dtype."""
    from apex_adapt.conformance import Case, cases

    chosen: dict[tuple[str, ...], Case] = {}
    for case in cases():
        check, *arguments = case.name.split("-")
        kind = (check, *arguments[:1]) if check == "update" else (check,)
        if kind not in chosen or ("float16" in case.name and "bfloat16" not in case.name):
            chosen[kind] = case
    failed = 0
    for case in chosen.values():
        try:
            with _warnings_as_problems(report):
                case.run()
        except Exception as error:
            failed += 1
            report["problems"].append(
                f"self-test {case.name} failed: {' '.join(str(error).split())} Please report that. "
                "Meanwhile, APEX_ADAPT_PROFILE=reference runs in plain torch."
            )
    report["self_test"] = {"passed": len(chosen) - failed, "failed": failed}


_CHECKS: Sequence[tuple[str, Callable[[Report], None]]] = [
    ("looking for apex", _find_apex),
    ("importing torch and apex_adapt", _import_torch),
    ("probing the backends", _probe_backends),
    ("choosing a profile", _choose_profile),
    ("running the self-test", _self_test),
]


def _main(path: Path) -> None:
    report: Report = {"problems": []}
    for doing, check in _CHECKS:
        path.write_text(json.dumps({**report, "doing": doing}, default=str))
        try:
            check(report)
        except Exception as error:
            report["problems"].append(f"while {doing}: {type(error).__name__}: {error}")
            break
    path.write_text(json.dumps({**report, "doing": None}, default=str))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))

"""The trace file: JSON with a format version, and a list of values for each column of a table."""

from __future__ import annotations

import json
import os
import re
import sys
from itertools import chain
from typing import Any, BinaryIO, Sequence, Union, get_type_hints

from ._records import (
    HIGHEST_EXPONENT,
    LOWEST_EXPONENT,
    PHASES,
    Fault,
    Gradient,
    Kernel,
    Limit,
    Op,
    Scale,
    Span,
    Trace,
)

FORMAT, VERSION = "apex-adapt trace", 1

LARGEST_BYTES = 512 << 20
_CHUNK_BYTES = 4 << 20
_DECLARES_FORMAT = re.compile(rb'"format"\s*:\s*"%s"' % FORMAT.encode())

PathLike = Union[str, "os.PathLike[str]"]

_TABLES: dict[str, Any] = {
    **{"ops": Op, "kernels": Kernel, "spans": Span, "limits": Limit},
    **{"faults": Fault, "scales": Scale, "gradients": Gradient},
}
_MAY_BE_NEGATIVE = ("sequence", "forward", "thread", "start_ns", "device", "stream")
_LARGEST = {int: 2**100, float: sys.float_info.max}


class TraceError(ValueError):
    """A file is not a trace that this version can read."""


def dumps(trace: Trace) -> str:
    document = {"format": FORMAT, "version": VERSION, **vars(trace)}
    for name, record in _TABLES.items():
        document[name] = dict(zip(record._fields, zip(*getattr(trace, name))))
    return json.dumps(document, separators=(",", ":"))


def read(path: PathLike) -> Trace:
    document = _document(path)
    version = document.get("version")
    if type(version) is not int:
        raise TraceError(f"{path} is damaged: its format version is {version!r}. Record it again.")
    if version != VERSION:
        raise TraceError(
            f"{path} has format version {version!r}, and this apex-adapt reads version {VERSION}. "
            "A later one needs a newer apex-adapt."
        )
    try:
        return _trace(document)
    except TraceError as error:
        raise TraceError(f"{path} is damaged: {error}. Record it again.") from None


def _document(path: PathLike) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = _content(file, path)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in content[:100]:
            raise TraceError(
                f"{path} is cut short or damaged ({error}). Record it again."
            ) from None
        document = None
    if isinstance(document, dict) and document.get("format") == FORMAT:
        return document
    raise _foreign(path, content)


def _content(file: BinaryIO, path: PathLike) -> bytearray:
    """Reads on past the first chunk only if that is a trace's, and never past the limit."""
    content = bytearray(file.read(_CHUNK_BYTES))
    if len(content) == _CHUNK_BYTES and not _DECLARES_FORMAT.search(content.replace(b"\0", b"")):
        raise _foreign(path, content)
    size = os.fstat(file.fileno()).st_size  # 0 for a pipe
    while max(size, len(content)) <= LARGEST_BYTES:
        chunk = file.read(_CHUNK_BYTES)
        if not chunk:
            return content
        content += chunk
    raise TraceError(
        f"{path} is larger than {LARGEST_BYTES >> 20} MiB, a trace's limit. Record fewer steps."
    )


def _foreign(path: PathLike, start: bytearray) -> TraceError:
    what = "is not a trace of apex-adapt" if start else "is empty"
    if b'"traceEvents"' in start:
        what = "is a Chrome trace, which is only for viewing"
    elif start.startswith(b"SQLite"):
        what = "is a database, such as nvprof and Nsight write"
    return TraceError(f"{path} {what}. Use the trace.json that `apex-adapt trace SCRIPT` writes.")


def _trace(document: dict[str, Any]) -> Trace:
    trace = Trace()
    for name, default in vars(trace).items():
        if name not in document:
            raise TraceError(f"it has no {name}")
        if name in _TABLES:
            setattr(trace, name, _table(name, document[name]))
        else:
            setattr(trace, name, _column(name, [document[name]], type(default))[0])
    count = len(trace.ops)
    if any(k.op >= count for k in trace.kernels) or any(op.forward >= count for op in trace.ops):
        raise TraceError("it refers to an op that it does not have")
    if any(op.phase not in PHASES for op in trace.ops):
        raise TraceError("an op has an unknown phase")
    positive = chain((s.scale for s in trace.scales), (limit.rate for limit in trace.limits))
    if min(positive, default=1) <= 0 or trace.matmul_multiple < 1:
        raise TraceError("a scale, a rate or a multiple is 0")
    return trace


def _table(name: str, stored: Any) -> list[Any]:
    if stored == {}:
        return []
    record = _TABLES[name]
    if not isinstance(stored, dict) or set(stored) != set(record._fields):
        raise TraceError(f"{name} has the wrong columns")
    columns = [_column(key, stored[key], kind) for key, kind in get_type_hints(record).items()]
    if len(set(map(len, columns))) > 1:
        raise TraceError(f"the columns of {name} differ in length")
    return list(map(record._make, zip(*columns)))


def _column(name: str, values: Any, kind: Any) -> Sequence[Any]:
    is_histogram = kind not in (str, bool, int, float)
    types = {list} if is_histogram else {int, float} if kind is float else {kind}
    if not isinstance(values, list) or not set(map(type, values)) <= types:
        raise TraceError(f"{name} has a value of the wrong type")
    if is_histogram:
        if any(len(bins) != HIGHEST_EXPONENT - LOWEST_EXPONENT for bins in values):
            raise TraceError(f"{name} has the wrong number of bins")
        return [tuple(_column(name, bins, int)) for bins in values]
    if kind in _LARGEST:
        high = _LARGEST[kind]
        low = -high if name in _MAY_BE_NEGATIVE else 0
        if not all(low <= value <= high for value in values):
            raise TraceError(f"{name} has a value out of range")
    return values

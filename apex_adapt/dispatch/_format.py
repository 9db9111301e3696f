"""The keys of a profile file. Both the loader and the JSON Schema come from this table."""

from __future__ import annotations

from typing import Any

import torch
import yaml

from .. import _torch
from ._contract import op_names
from ._layer_contract import layer_families
from ._registry import backend_names
from ._yaml import (
    TEXT,
    Invalid,
    Range,
    Reader,
    choice,
    list_of,
    mapping,
    number,
    one_of,
    record,
    suggest,
    text,
)

FORMAT_VERSION = 1

HALF_DTYPES = {
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}

_SCALE = Range("a number from 1e-30 to 1e30", {"type": "number", "minimum": 1e-30, "maximum": 1e30})
LOSS_SCALE_RANGES = {
    "init": _SCALE,
    "growth_factor": Range("a number of at least 1", {"type": "number", "minimum": 1}),
    "backoff_factor": Range(
        "a number between 0 and 1", {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    ),
    "window": Range(
        "a whole number from 1 to 2**24", {"type": "integer", "minimum": 1, "maximum": 2**24}
    ),
    "min": _SCALE,
    "max": _SCALE,
}


def json_schema() -> dict[str, Any]:
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "apex-adapt profile"}
    return {**head, **_keys(_servers()).schema}


def _read_document(root: yaml.Node) -> dict[str, Any]:
    # The version comes first: a newer file should be told so, not that its keys are unknown.
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "version":
            _VERSION.read(value)
    return _keys().read(root)


def _read_aten_op(node: yaml.Node) -> str:
    name = text(node)
    if not hasattr(getattr(torch.ops.aten, name, None), "overloads"):
        names = {op[6:].split(".")[0] for op in _torch.all_op_names()}
        raise Invalid(node, f"torch has no op {name!r}. {suggest(name, names)}")
    return name


def _read_casts(node: yaml.Node) -> dict[str, str]:
    casts: dict[str, str] = {}
    for rule, ops in _CAST_LISTS.read(node).items():
        for op in ops:
            if casts.setdefault(op, rule) != rule:
                raise Invalid(node, f"{op!r} is in both {casts[op]} and {rule}; keep one")
    return casts


_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_FLAG = choice(_BOOLEANS)
_BACKEND = one_of(backend_names, "backend")
_VERSION = number(
    Range(
        f"version {FORMAT_VERSION} (a later one needs a newer apex-adapt)",
        {"type": "integer", "enum": [FORMAT_VERSION]},
    )
)
_ALIGNMENT = number(
    Range("a power of two up to 65536", {"type": "integer", "enum": [2**n for n in range(17)]})
)
_ATEN_OPS = list_of(Reader(_read_aten_op, TEXT.schema))
_CAST_LISTS = record(dict.fromkeys(["half", "float", "promote"], _ATEN_OPS))
_CONDITIONS = list_of(Reader(text, {"type": ["string", "number", "boolean"]}))
_PARENT = Reader(lambda node: (text(node), node.start_mark.line + 1), TEXT.schema)
_CHECKS = choice({word: word for word in ("auto", "values", "status_register")})
_LOSS_SCALE = record({key: number(valid) for key, valid in LOSS_SCALE_RANGES.items()})
_COMBINE = record({"default": _FLAG, "alignment": _ALIGNMENT, "persistent": _FLAG})


def _servers() -> Reader:
    """Made when it is needed, since the optimizers and the layers declare ops of their own."""
    return record(dict.fromkeys(op_names() + layer_families(), _BACKEND), "op")


_SERVERS_IF_GIVEN = Reader(lambda node: _servers().read(node), {})


def _keys(servers: Reader = _SERVERS_IF_GIVEN) -> Reader:
    return record(
        {
            "version": _VERSION.about("The version of this format."),
            "extends": _PARENT.about("A shipped profile, or a path relative to this file."),
            "backend": _BACKEND.about("A registered backend."),
            "match": mapping(_CONDITIONS).about("The hardware that it fits: globs or comparisons."),
            "half_dtype": choice(HALF_DTYPES).about("amp's default 16-bit dtype."),
            "supports_bfloat16": _FLAG.about("False refuses bf16."),
            "overflow_check": _CHECKS.about("Where an overflow shows."),
            "loss_scale": _LOSS_SCALE.about("The defaults of a dynamic loss scale."),
            "combine": _COMBINE.about("The default of combine_grad, and how buffers are kept."),
            "collectives": TEXT.about("The backend for torch.distributed."),
            "casts": Reader(_read_casts, _CAST_LISTS.schema).about(
                "aten ops to move between lists."
            ),
            "widen_half_matmul": choice({"auto": None, **_BOOLEANS}).about("On a CPU, in fp32."),
            "matmul_multiple": _ALIGNMENT.about("The sizes at which half matmuls run fastest."),
            "triton": _FLAG.about("On Ascend, our Triton kernels, where they are installed."),
            "ops": servers.about("Another backend for some ops."),
            "strict": _FLAG.about("True turns a fallback to plain torch into an error."),
        }
    )


def reader() -> Reader:
    return Reader(_read_document, _keys().schema)

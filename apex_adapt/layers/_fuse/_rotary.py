"""The rotary embedding of transformers' attention modules.

That is no module, but a global function of the model's file, and replacing it would change every
model of the family. So a fused module runs its own `forward`, the same code object, with a view of
the file's globals in which that one name is ours.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, FunctionType
from typing import Any, Callable

import torch
from torch import nn

from .._arguments import autocast_dtype
from .._rotary import by_formula
from .._rotary_qk import apply_rotary_pos_emb
from ._swap import Fused, Swap, is_ordinary, note_unfused
from ._trial import Unproven, agree, noise, trial_conditions, users_code

_NAME = "apply_rotary_pos_emb"


class RotaryAttention(Fused):
    _part = "rotary"

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler reads the file's globals, and fuses too
            return self._own_forward(*args, **kwargs)
        return _with_fused_rotary(self._original.forward)(self, *args, **kwargs)


def find_rotary(module: nn.Module) -> list[Swap]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    forward = type(module).forward
    body = inspect.unwrap(forward)
    if not isinstance(body, FunctionType) or _NAME not in body.__code__.co_names:
        return []
    _with_fused_rotary(forward)
    return [Swap(module, RotaryAttention, {})]


@lru_cache(maxsize=None)
def _with_fused_rotary(function: Any) -> Callable[..., Any]:
    """`function` with our rotary. Each decorator is rebuilt around the function that it wraps."""
    if not isinstance(function, FunctionType):
        raise Unproven("has a forward whose decorator is not a plain function")
    scope, cells = function.__globals__, list(function.__closure__ or ())
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        scope = _Globals(scope)
    elif CellType(wrapped) in cells:
        cells[cells.index(CellType(wrapped))] = CellType(_with_fused_rotary(wrapped))
    else:
        raise Unproven("has a forward whose decorator hides the function that it wraps")
    result = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    return result


class _Globals(dict):  # type: ignore[type-arg]
    """A live view of a file's globals, with our rotary for as long as the proved one is there."""

    def __init__(self, real: dict[str, Any]) -> None:
        # The interpreter reads these from the dict itself, never through `__missing__`.
        super().__init__({name: real[name] for name in real if name.startswith("__")})
        if _NAME not in real:
            raise Unproven(f"calls an {_NAME} that is not a global function")
        self.real, self.proved = real, real[_NAME]
        with trial_conditions():
            self.fused = partial(_rotate, self.proved, _proved_cases(self.proved))

    def __missing__(self, name: str) -> Any:
        value = self.real[name]
        return self.fused if value is self.proved else value


def _rotate(own: Any, cases: set[tuple[int, bool]], *args: Any, **kwargs: Any) -> Any:
    """Uses the kernel for the calls that are like a trial, and `own` for any other."""
    axis = kwargs.get("unsqueeze_dim", 1)
    if len(args) == 4 and set(kwargs) <= {"unsqueeze_dim"} and all(map(is_ordinary, args)):
        q, k, cos, sin = args
        shaped = q.dim() == k.dim() == 4 and cos.dim() == 3 and q.shape[-1] == k.shape[-1]
        shaped = shaped and axis in (1, 2) and cos.shape[1] == q.shape[3 - axis]
        # Wider tables would widen the result, which is moot only if autocast narrows it again.
        typed = q.dtype is k.dtype and (cos.dtype is q.dtype or autocast_dtype(q) is q.dtype)
        frozen = not (cos.requires_grad or sin.requires_grad)
        if shaped and typed and frozen and (axis, cos.shape[-1] < q.shape[-1]) in cases:
            return apply_rotary_pos_emb(q, k, cos, sin, axis)
    note_unfused("rotary_qk", args[0] if args else None, "a call unlike the trial's")
    return own(*args, **kwargs)


def _proved_cases(own: Any) -> set[tuple[int, bool]]:
    """The axes of the heads for which `own` is ours, and whether only leading channels turn."""
    with users_code():
        if not _holds(own, 1, False):
            raise Unproven(f"has an {_NAME} that does not rotate the two halves of a head")
    cases = set()
    for case in ((1, False), (1, True), (2, False), (2, True)):
        with suppress(Unproven), users_code():
            if _holds(own, *case):
                cases.add(case)
    return cases


def _holds(own: Any, axis: int, leading: bool) -> bool:
    q, k = (noise(2, heads, 5, 16).transpose(1, axis).requires_grad_() for heads in (4, 2))
    cos, sin = noise(2, 2, 5, 8 if leading else 16)
    results = own(q, k, cos, sin) if axis == 1 else own(q, k, cos, sin, unsqueeze_dim=axis)
    expected = [by_formula(x, cos.unsqueeze(axis), sin.unsqueeze(axis)) for x in (q, k)]
    return len(results) == 2 and all(agree(*pair, (q, k)) for pair in zip(results, expected))

"""The rotary embedding of transformers' attention modules.

That is no module, but a global function of the model's file, and replacing it would change every
model of the family. So a fused module runs its own `forward`, the same code object, with a view of
the file's globals in which that one name is ours.
"""

from __future__ import annotations

import inspect
import re
from functools import lru_cache
from types import CellType, FunctionType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._arguments import autocast_dtype, autocast_state
from .._guards import Guards, Namespace
from .._rotary import by_formula
from .._rotary_qk import has_tokens_first, rotary_qk, rotate_queries_and_keys
from ._proofs import Proofs, Unproven
from ._shortcuts import Shortcuts
from ._swap import Fused, Swap, note_unfused
from ._trial import Trial, agree, trial_conditions

_NAME = "apply_rotary_pos_emb"
_SCALES = (1, 1e-3, 1e4)


class RotaryAttention(Fused):
    _part = "rotary"
    _shared = ("_proofs",)
    _is_for_tracers = False

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        own = self._original.forward
        if own not in self._proofs:  # The view has the proofs of the rotary itself.
            self._proofs[own] = Guards(), _with_fused_rotary(own)
        forward, scope = self._proofs[own][1]
        try:
            return forward(self, *args, **kwargs)
        finally:
            if len(scope) > scope.size:
                scope.write_through()
            if scope.is_outdated:  # Its proof may hold for only one module, so each takes its own.
                vars(self).pop("_proofs", None)


def find_rotary(module: nn.Module) -> list[Swap]:
    if isinstance(module, torch.jit.ScriptModule):
        return []
    body = inspect.unwrap(type(module).forward)
    if not isinstance(body, FunctionType) or _NAME not in body.__globals__:
        return []
    if not _may_rotate(body):
        return []
    _with_fused_rotary(type(module).forward)
    q, table = torch.empty(1, 1, 1, 16, device="meta"), torch.empty(1, 1, 16, device="meta")
    _prove(Guards(), body.__globals__[_NAME], (q, q, table, table), (), {})
    return [Swap(module, RotaryAttention, {})]


@lru_cache(maxsize=None)
def _may_rotate(forward: FunctionType) -> bool:
    """Whether a swap is worth while. It is sound for any module."""
    try:
        return bool(re.search(rf"\b{_NAME}\b", inspect.getsource(forward)))
    except OSError:  # as in an interactive session
        return "att" in forward.__qualname__.lower()


def _with_fused_rotary(function: Any) -> tuple[Callable[..., Any], _Globals]:
    """`function` with our rotary. Each decorator is rebuilt around the function that it wraps."""
    if not isinstance(function, FunctionType):
        raise Unproven("has a forward whose decorator is not a plain function")
    scope, cells = function.__globals__, list(function.__closure__ or ())
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        scope = innermost = _Globals(scope)
    elif CellType(wrapped) in cells:
        inner, innermost = _with_fused_rotary(wrapped)
        cells[cells.index(CellType(wrapped))] = CellType(inner)
    else:
        raise Unproven("has a forward whose decorator hides the function that it wraps")
    result = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    result.__kwdefaults__ = function.__kwdefaults__
    return result, innermost


class _Globals(dict):  # type: ignore[type-arg]
    """A live view of a file's globals, with our rotary."""

    def __init__(self, real: dict[str, Any]) -> None:
        # The interpreter reads these from the dict itself, never through `__missing__`.
        super().__init__({name: real[name] for name in real if name.startswith("__")})
        self[_NAME] = self._rotate
        self._real, self._own_names, self._proofs = real, set(self), Proofs()
        self._shortcuts, self.size = Shortcuts(), len(self)
        self.is_outdated = False  # whether a proof has had to be made again

    def __missing__(self, name: str) -> Any:
        return self._real[name]

    def write_through(self) -> None:
        """Moves what the function has assigned with `global` to the file."""
        self._real.update({name: self.pop(name) for name in self.keys() - self._own_names})

    def _rotate(self, *args: Any, **kwargs: Any) -> Any:
        """Uses the kernel for each kind of call that a trial proves, and the model's code else."""
        is_usual = len(args) == 4 and not (kwargs or torch.compiler.is_dynamo_compiling())
        if is_usual and (rotated := self._shortcuts.take(self, args)):
            return rotated
        own, tensors, options = self._real[_NAME], args[:4], (args[4:], *kwargs.items())
        reason = "a rotation that is not of plain q, k, cos and sin"
        if _could_rotate(*tensors) and (is_usual or _are_constant(args[4:], kwargs)):
            q, k, cos, sin = tensors
            shape, table = q.shape, cos.shape
            kind = (own, q.dtype, cos.dtype, shape[3], table[-1], len(table), q.device)
            key = (kind, autocast_state(q), options)
            known = self._proofs.get(key)
            heads = self._proofs.outcome(None, key, _prove, own, tensors, args[4:], kwargs)
            self.is_outdated |= known is not None and self._proofs.get(key) is not known
            if isinstance(heads, str):
                reason = f"an attention that {heads}"
            elif _is_aligned(shape, k.shape, table, heads):
                rotated = rotate_queries_and_keys(q, k, cos, sin, heads)
                if is_usual and heads == 1 and len(table) == 3 and self._shortcuts.is_due(q):
                    self._learn(tensors, self._proofs.guards(key))
                return rotated
        note_unfused("rotary_qk", args[0] if args else None, reason)
        return own(*args, **kwargs)

    def _learn(self, tensors: Sequence[Tensor], proved: Guards) -> None:
        tokens_first, guards = has_tokens_first(tensors[0]), proved.without(())
        op, rest = rotary_qk.way_of(*tensors, tokens_first, False)
        options = (tokens_first, False, *rest)
        guards.elsewhere.append((Namespace(self._real), _NAME, self._real[_NAME]))
        self._shortcuts.learn(lambda _, *given: op(*given, *options), guards, self, tensors)


def _are_constant(options: Sequence[Any], named: Mapping[str, Any]) -> bool:
    return all(x is None or type(x) is int for x in (*options, *named.values()))


def _could_rotate(q: Any = None, k: Any = None, cos: Any = None, sin: Any = None) -> bool:
    if not type(q) is type(k) is type(cos) is type(sin) is Tensor or q.is_nested or k.is_nested:
        return False
    if q.dtype is not k.dtype or cos.dtype is not sin.dtype or cos.shape != sin.shape:
        return False
    frozen = not (cos.requires_grad or sin.requires_grad)
    return frozen and q.ndim == k.ndim == 4 and q.shape[3] == k.shape[3] and cos.ndim in (2, 3)


def _is_aligned(q: torch.Size, k: torch.Size, table: torch.Size, heads: int) -> bool:
    """Whether nothing is broadcast but the tables, over the heads and perhaps the batch."""
    tokens = 3 - heads
    has_batch = len(table) == 2 or table[0] == 1 or table[0] == q[0]
    return has_batch and q[0] == k[0] and q[tokens] == k[tokens] == table[-2]


def _prove(
    guards: Guards,
    own: Any,
    like: Sequence[Tensor],
    options: Sequence[Any],
    named: Mapping[str, Any],
) -> int:
    """Returns where the heads are, for calls with the dtypes, ranks and channels of `like`."""
    channels, turned = like[0].shape[-1], like[2].shape[-1]
    try:
        if not (0 < turned <= channels and turned % 2 == 0 and like[0].is_floating_point()):
            raise Unproven("has tables that do not fit the heads")
        with trial_conditions():
            trial = Trial(guards, [channels, turned, channels - turned], like[0])
            leaves = [
                trial.leaf(x.dtype, [*[trial.free] * (x.dim() - 1), x.shape[-1]], *_SCALES)
                for x in like
            ]
            results = trial.run(trial.see(own, _NAME), *leaves, *options, **named)
            trial.require_unchanged(*leaves)
            return _identify(trial, list(map(trial.values, leaves)), results, like[0])
    except Unproven as reason:
        flaw = "does not rotate the two halves of a head, or does more"
        raise Unproven(f"has an {_NAME} that {flaw}: it {reason}") from None


def _identify(trial: Trial, inputs: Sequence[Tensor], results: Any, like: Tensor) -> int:
    q, k, *tables = inputs
    for heads in (1, 2) if isinstance(results, tuple) and len(results) == 2 else ():
        cos, sin = (table.unsqueeze(heads - 4) for table in tables)
        expected = [by_formula(x, cos, sin) for x in (q, k)]
        if all(agree(trial.values(y), value, 0.0) for y, value in zip(results, expected)):
            dtype, other = map(trial.dtype, results)
            # Wider tables widen the result, which is moot where autocast narrows it again.
            if dtype is other and (dtype is like.dtype or autocast_dtype(like) is like.dtype):
                return heads
            raise Unproven("widens q and k")
    raise Unproven("has another result")

"""Walks a model, and applies each swap that can be proved."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Callable, Mapping, NamedTuple, Sequence

from torch import nn

from ._activations import find_activation
from ._experts import find_grouped_experts
from ._gates import find_gated_mlp
from ._gelu_mlp import find_gelu_mlp
from ._loss import find_loss, name_of_head
from ._norms import find_norm
from ._proofs import Unproven
from ._rotary import find_rotary
from ._swap import Fused, Swap, apply, undo

# A finder returns no swaps for a module of another kind, and raises `Unproven` for a near miss.
Finder = Callable[[nn.Module], Sequence[Swap]]
_FINDERS: list[Finder] = [
    find_norm,
    find_gated_mlp,
    find_gelu_mlp,
    find_grouped_experts,
    find_rotary,
    find_activation,
]


class FusionReport(NamedTuple):
    """What `fuse_layers` did, by the names of `named_modules`. Printed, it has a line per kind."""

    fused: Mapping[str, str]
    """The class of each fused module, and which part was fused if not the whole."""

    skipped: Mapping[str, str]
    """Why each other candidate was left alone."""

    def __str__(self) -> str:
        counts = [f"{count} {kind}" for kind, count in Counter(self.fused.values()).items()]
        lines = [f"fused {', '.join(counts) or 'nothing'}"]
        names_by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            names_by_reason[reason].append(name or "the model")
        for reason, (first, *others) in names_by_reason.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"left {first}{more}: {reason}")
        return "\n".join(lines)


def fuse_layers(model: nn.Module, *, loss: bool = False, recompute: bool = True) -> FusionReport:
    """Fuses the norms, MLPs and rotary embeddings of `model`, in place.

    A module is changed only if its code is proved to be the fused layer's formula and no more. It
    keeps its name, parameters, hooks and state dict, and is still an instance of its class.

    Args:
        model: Any module, on any device, with or without values.
        loss: Whether to fuse a language model's head with its cross entropy too. A call with
            labels, in training, then never holds all the logits, and returns None in their place.
            The call's `skip_logits=False` keeps them, and `True` skips them in evaluation too.
        recompute: Whether to free the results of norms and gates, and casts of them, and make them
            again in backward. No matrix product is repeated, and no gradient changes by a bit.

    Returns:
        What was fused, and why the rest was left.
    """
    _check_model("fuse_layers", model)
    finders = [find_loss, *_FINDERS] if loss else _FINDERS
    names = {module: name for name, module in model.named_modules()}
    fused, skipped = {}, {}
    for module, name in names.items():
        try:
            for swap in _new_swaps(module, finders):
                apply(swap)
                fused[names[swap.module]] = swap.label
        except Unproven as reason:
            skipped[name] = f"{type(module).__name__} {reason}"
    firsts: dict[type, Fused] = {}
    for module in names:
        if isinstance(module, Fused):
            first = firsts.setdefault(type(module), module)
            vars(module).update({name: getattr(first, name) for name in module._shared})
            module._recomputes = recompute
    if loss and not any(map(name_of_head, names)):
        skipped[""] = (
            f"{type(model).__name__} has no loss to fuse: no module takes `labels` or "
            "`targets` and has an `lm_head` or `get_output_embeddings()`"
        )
    return FusionReport(fused, skipped)


def unfuse_layers(model: nn.Module) -> None:
    """Gives every module of `model` that `fuse_layers` changed its own class back, in place."""
    _check_model("unfuse_layers", model)
    for module in model.modules():
        if isinstance(module, Fused):
            undo(module)


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes an nn.Module, not {type(model).__name__}")


def _new_swaps(module: nn.Module, finders: Sequence[Finder]) -> list[Swap]:
    """Those of the first finder that knows the module, less any that were applied before."""
    for find in finders:
        # A fused model may since have been given a new head, as by `resize_token_embeddings`.
        if isinstance(module, Fused) and find is not find_loss:
            continue
        if swaps := find(module):
            return [swap for swap in swaps if not isinstance(swap.module, Fused)]
    return []

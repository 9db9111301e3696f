"""The masks of one model: which weights have one, how they are set, and how training keeps them."""

from __future__ import annotations

import difflib
import logging
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence, Union

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from ..optimizers._ema import restart_averages
from . import _weights
from ._patterns import check_pattern, create_mask
from ._permute import permute_channels

Pattern = Union[str, Callable[[Tensor], Tensor]]

_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
WEIGHT_NAMES: Mapping[type, Sequence[str]] = {
    **dict.fromkeys((nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d), ("weight",)),
    nn.MultiheadAttention: _ATTENTION_WEIGHTS,
}

_logger = logging.getLogger("apex_adapt.sparsity")


class _Target(NamedTuple):
    """A weight whose mask and pruned values are buffers of its module, under apex's keys."""

    module: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def mask_key(self) -> str:
        return f"__{self.name}_mma_mask"

    @property
    def pruned_key(self) -> str:
        return f"__{self.name}_mma_pruned_p"

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, self.mask_key)


class Pruner:
    """Gives the weights of `model` masks of all ones, which `prune` sets.

    The masks are buffers, so a checkpoint has them: build the pruner before loading one.

    Args:
        pattern: one of `create_mask`'s, or a function from a weight to its mask.
        weight_names: for each type of module, and its subclasses, the parameters to prune. The
            default is the weights of `nn.Linear`, the convolutions and `nn.MultiheadAttention`.
        include: the names of the modules to prune, as `named_modules` gives them. By default, all.
        exclude: the names of modules to leave dense.
        restorable: keep the pruned values in a buffer, for `restore` and another `prune`.

    A frozen weight stays dense, as does one whose output channels are no multiple of 8 or whose
    input channels are none of 16. `pruned` and `skipped` name the weights of either fate.
    """

    def __init__(
        self,
        model: nn.Module,
        pattern: Pattern = "m4n2_1d",
        *,
        weight_names: Mapping[type, Sequence[str]] = WEIGHT_NAMES,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        restorable: bool = False,
    ) -> None:
        if not callable(pattern):
            check_pattern(pattern)
        included = None if include is None else _named(model, include, "include")
        excluded = _named(model, exclude, "exclude")
        for name in exclude:
            _require_effect(name, model.get_submodule(name), excluded, tuple(weight_names))
        self.model, self.pattern, self.restorable = model, pattern, restorable
        self._optimizers: list[Optimizer] = []
        self._targets: dict[str, _Target] = {}
        self.skipped: list[str] = []
        for path, module in model.named_modules():
            if module not in excluded and (included is None or module in included):
                self._select(path, module, weight_names)
        for target in self._targets.values():
            mask = torch.ones_like(target.weight, dtype=torch.bool)
            target.module.register_buffer(target.mask_key, mask)
            if restorable:
                zeros = torch.zeros_like(_weights.read(target.weight, ()))
                target.module.register_buffer(target.pruned_key, zeros)

    @property
    def pruned(self) -> list[str]:
        return list(self._targets)

    def attach(self, optimizer: Optimizer) -> None:
        """Masks the gradients in every backward pass, and the weights after each of its steps."""
        if not hasattr(optimizer, "register_step_post_hook"):
            raise TypeError(
                f"{type(optimizer).__name__} is no torch optimizer. Pass the one that it wraps."
            )
        if optimizer in self._optimizers:
            raise RuntimeError("this optimizer keeps the masks already")
        if not self._optimizers:
            for target in self._targets.values():
                target.weight.register_hook(_gradient_mask(target))
        optimizer.register_step_post_hook(self._mask_weights)
        self._optimizers.append(optimizer)

    @torch.no_grad()
    def prune(self, permute: bool = False) -> dict[str, dict[int, list[int]]]:
        """Sets the masks from the weights as they are, and zeroes the weights that they drop.

        With `permute` it first calls `permute_channels`, and returns what that does.
        """
        if self.is_pruned():
            self.restore()
        targets, orders = self._targets.values(), {}
        if permute:
            orders = permute_channels(self.model, [x.weight for x in targets], self._optimizers)
        # All the masks come first, so that a failure prunes nothing and tied weights agree.
        masks = [self._mask_for(name, target) for name, target in self._targets.items()]
        for target, mask in zip(targets, masks):
            target.mask.copy_(mask)
            if self.restorable:
                setattr(target.module, target.pruned_key, self._values(target).where(~mask, 0))
        for target in targets:
            self._write(target, self._values(target).where(target.mask, 0))
        restart_averages(target.weight for target in targets)
        return orders

    @torch.no_grad()
    def restore(self) -> None:
        """Puts the pruned values back, and sets the masks to all ones."""
        if not self.restorable:
            raise RuntimeError(
                "the pruned values were not kept, so the model cannot be restored or pruned again. "
                "Pass restorable=True, which ASP calls allow_recompute_mask=True."
            )
        for target in self._targets.values():
            pruned = getattr(target.module, target.pruned_key)
            self._write(target, self._values(target).where(target.mask, pruned))
            target.mask.fill_(True)
            pruned.zero_()
        restart_averages(target.weight for target in self._targets.values())

    def is_pruned(self) -> bool:
        """Whether any mask drops a weight."""
        return not all(target.mask.all() for target in self._targets.values())

    def _select(
        self, path: str, module: nn.Module, weight_names: Mapping[type, Sequence[str]]
    ) -> None:
        names = {x for kind, each in weight_names.items() if isinstance(module, kind) for x in each}
        for name, weight in module.named_parameters(recurse=False):
            if name not in names or not weight.requires_grad:
                continue
            target, full_name = _Target(module, name), f"{path}.{name}".lstrip(".")
            if hasattr(module, target.mask_key):
                raise RuntimeError(f"{full_name} has a mask already. Use the pruner that made it.")
            if weight.dim() < 2 or weight.shape[0] % 8 or weight.shape[1] % 16:
                _logger.info("%s stays dense, for its shape %s", full_name, tuple(weight.shape))
                self.skipped.append(full_name)
            else:
                self._targets[full_name] = target

    def _mask_for(self, name: str, target: _Target) -> Tensor:
        values, pattern = self._values(target), self.pattern
        mask = pattern(values) if callable(pattern) else create_mask(values, pattern)
        if mask.shape != values.shape:
            raise ValueError(
                f"the mask of {name} has shape {tuple(mask.shape)}, not {tuple(values.shape)}"
            )
        return mask.to(values.device, torch.bool)

    def _values(self, target: _Target) -> Tensor:
        return _weights.read(target.weight, self._optimizers)

    def _write(self, target: _Target, values: Tensor) -> None:
        _weights.write(target.weight, values, self._optimizers)

    def _mask_weights(self, optimizer: Optimizer, *_: Any) -> None:
        targets = self._targets.values()
        _weights.apply_masks([x.weight for x in targets], [x.mask for x in targets], optimizer)


def _named(model: nn.Module, names: Collection[str], argument: str) -> set[nn.Module]:
    if isinstance(names, str):
        raise TypeError(f"the modules to {argument} must be a list of names: [{names!r}]")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        if name not in modules:
            like = difflib.get_close_matches(str(name), modules, n=1, cutoff=0)
            raise ValueError(
                f"there is no module {name!r} to {argument}. Use a name that "
                f"model.named_modules() gives, such as {like[0]!r}."
            )
    return {modules[name] for name in names}


def _require_effect(
    name: str, module: nn.Module, excluded: set[nn.Module], kinds: tuple[type, ...]
) -> None:
    """A container's name leaves none of its layers dense, which its user would not expect."""
    layers = {path: x for path, x in module.named_modules(prefix=name) if isinstance(x, kinds)}
    if layers and excluded.isdisjoint(layers.values()):
        raise ValueError(
            f"exclude has {name!r}, which has no weight of its own to leave dense. List its "
            f"layers instead: {list(layers)}."
        )


def _gradient_mask(target: _Target) -> Callable[[Tensor], Tensor]:
    @unserializable_hook  # type: ignore[untyped-decorator]
    def hook(grad: Tensor) -> Tensor:
        return grad * target.mask

    return hook

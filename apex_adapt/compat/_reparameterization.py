"""`apex.reparameterization`: weights that a hook rebuilds from other parameters."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch
from torch import Tensor, nn

__all__ = [
    "Reparameterization",
    "WeightNorm",
    "apply_reparameterization",
    "apply_weight_norm",
    "remove_reparameterization",
    "remove_weight_norm",
]


class Reparameterization:
    """The hook for the weight `name` of `module`. A subclass gives the two directions."""

    def __init__(
        self, name: str, dim: int | None, module: nn.Module, retain_forward: bool = True
    ) -> None:
        self.name, self.dim, self.module = name, dim, module
        self.reparameterization_names: Sequence[str] = ()

    def reparameterize(
        self, name: str, weight: Tensor, dim: int | None
    ) -> tuple[Sequence[str], Sequence[nn.Parameter]]:
        """The names and the values of the parameters that replace `weight`."""
        raise NotImplementedError

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        """The weight, from those parameters of `module`."""
        raise NotImplementedError

    def __call__(self, hooked: nn.Module, inputs: Any) -> None:
        setattr(self.module, self.name, self.compute_weight(self.module, self.name))


class WeightNorm(Reparameterization):
    """w = g * v / |v|, with the norm over every dimension but `dim`."""

    def reparameterize(
        self, name: str, weight: Tensor, dim: int | None
    ) -> tuple[Sequence[str], Sequence[nn.Parameter]]:
        v = weight.detach()
        values = _norm(v, dim).to(v.dtype), v
        return [f"{name}_g", f"{name}_v"], [nn.Parameter(x, weight.requires_grad) for x in values]

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        owner = self.module if module is None else module
        g, v = (getattr(owner, f"{name or self.name}_{part}") for part in "gv")
        return (v * (g / _norm(v, self.dim))).to(v.dtype)


def _norm(v: Tensor, dim: int | None) -> Tensor:
    wide = torch.promote_types(v.dtype, torch.float32)
    if dim is None:
        return torch.linalg.vector_norm(v, dtype=wide)
    others = list(range(v.dim()))
    del others[dim]
    return torch.linalg.vector_norm(v, dim=others, keepdim=True, dtype=wide)


def apply_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] | None = None,
    name: str = "",
    dim: int | None = 0,
    hook_child: bool = True,
) -> nn.Module:
    """Replaces the parameter `name`, which may be dotted, or else every one. Returns `module`.

    Vectors and embeddings are left alone. A weight is rebuilt before its owner's `forward`, or
    without `hook_child` before that of `module`.
    """
    if reparameterization is None:
        raise ValueError("reparameterization must be a subclass of Reparameterization")
    named = {name: module.get_parameter(name)} if name else dict(module.named_parameters())
    owners = Counter(id(x) for each in module.modules() for x in each.parameters(recurse=False))
    changes = []
    for path, weight in named.items():
        owner_path, _, key = path.rpartition(".")
        owner = module.get_submodule(owner_path)
        if weight.dim() < 2 or isinstance(owner, (nn.Embedding, nn.EmbeddingBag)):
            continue
        if owners[id(weight)] > 1:
            raise ValueError(f"{path} is tied to another module's weight, which this would undo")
        hook = reparameterization(key, dim, owner)
        changes.append((hook, *hook.reparameterize(key, weight, dim)))
    for hook, names, parameters in changes:
        hook.reparameterization_names = names
        delattr(hook.module, hook.name)
        for key, parameter in zip(names, parameters):
            hook.module.register_parameter(key, parameter)
        with torch.no_grad():
            hook(module, ())
        (hook.module if hook_child else module).register_forward_pre_hook(hook)
    return module


def remove_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] = Reparameterization,
    name: str = "",
    remove_all: bool = False,
) -> nn.Module:
    """Makes the weight `name`, or else every one, a plain parameter again. Returns `module`.

    `remove_all` takes every weight whose hook is on `module` itself, whatever `name` is.
    """
    paths = {id(each): f"{path}." if path else "" for path, each in module.named_modules()}
    found = [
        (hooked, key, hook)
        for hooked in ([module] if remove_all else module.modules())
        for key, hook in hooked._forward_pre_hooks.items()
        if isinstance(hook, reparameterization)
    ]
    if name and not remove_all:
        found = [each for each in found if paths[id(each[2].module)] + each[2].name == name]
        if not found:
            raise ValueError(f"{type(module).__name__} has no reparameterization of {name!r}")
    for hooked, key, hook in found:
        with torch.enable_grad():
            weight = hook.compute_weight(hook.module, hook.name)
        for attribute in (hook.name, *hook.reparameterization_names):
            delattr(hook.module, attribute)
        setattr(hook.module, hook.name, nn.Parameter(weight.detach(), weight.requires_grad))
        del hooked._forward_pre_hooks[key]
    return module


def apply_weight_norm(
    module: nn.Module, name: str = "", dim: int | None = 0, hook_child: bool = True
) -> nn.Module:
    """`apply_reparameterization` with `WeightNorm`."""
    return apply_reparameterization(module, WeightNorm, name, dim, hook_child)


def remove_weight_norm(module: nn.Module, name: str = "", remove_all: bool = False) -> nn.Module:
    """`remove_reparameterization` with `WeightNorm`."""
    return remove_reparameterization(module, WeightNorm, name, remove_all)

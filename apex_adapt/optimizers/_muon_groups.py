"""Sorts a model's parameters into those for Muon and those for AdamW."""

from __future__ import annotations

import logging
import re
from typing import Any, Dict, Iterable, Iterator, List, Mapping

from torch import Tensor, nn
from torch.nn.utils import parametrize

_log = logging.getLogger("apex_adapt")

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HEADS = {"head", "lm_head", "classifier", "score", "qa_outputs"}
_EMBEDDING = re.compile(r"emb|token|^pos|table|^wpe$|^wte$")  # a parameter's own name

_FOR_MUON = ("matrix", "convolution", "transposed convolution")
_STACK = "stack of matrices"


class MuonGroups(List[Dict[str, Any]]):
    """Parameter groups for `FusedMuon`. Print them to see what each parameter was taken for.

    Attributes:
        kinds: by each parameter's name, such as "matrix", "embedding" or "head".
    """

    kinds: dict[str, str]

    def __str__(self) -> str:
        width = max(map(len, self.kinds), default=0)
        return "\n".join(
            f"{name:<{width}}  {'muon ' if kind in (*_FOR_MUON, _STACK) else 'adamw'}  {kind}"
            for name, kind in self.kinds.items()
        )


def muon_groups(
    model: nn.Module,
    *,
    exclude: Iterable[str | nn.Module | Tensor] = (),
    adamw: Mapping[str, Any] | None = None,
) -> MuonGroups:
    """Gives hidden matrices to Muon, and embeddings, the head, norms and biases to AdamW.

    The head is what `get_output_embeddings()` returns, or has a name such as `lm_head` or
    `classifier`. If there is none, it is the last `nn.Linear`. Frozen parameters are left out.

    Args:
        model: the model to train.
        exclude: more to give to AdamW: modules or parameters, or their names in `model`.
        adamw: options of the AdamW group, such as its own `lr`.
    """
    excluded = {param for each in _listed(exclude) for param in _parameters_of(model, each)}
    heads = {param for head in _heads(model) for param in head.parameters()}
    kind_of: dict[Tensor, str] = {}
    groups_of: dict[Tensor, int] = {}
    for module in model.modules():
        for name, param in _own_parameters(module):
            kind = _kind(module, name, param)
            if isinstance(module, _TRANSPOSED):
                groups_of[param] = module.groups
            if param not in kind_of or kind not in _FOR_MUON:  # a tied embedding stays one
                kind_of[param] = kind
            if param in heads and kind_of[param] in _FOR_MUON:
                kind_of[param] = "head"
    kind_of.update(dict.fromkeys(excluded, "excluded"))

    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    plain = {"params": [], "algorithm": "muon", "stacked": False}
    stacks = {"params": [], "algorithm": "muon", "stacked": True}
    others: dict[str, Any] = {**(adamw or {}), "params": [], "algorithm": "adamw"}
    group_of: dict[str, Any] = {**dict.fromkeys(_FOR_MUON, plain), _STACK: stacks}
    transposed: dict[int, dict[str, Any]] = {}
    for param in params.values():
        group = group_of.get(kind_of[param], others)
        if group is plain and param in groups_of:
            count = groups_of[param]
            group = transposed.setdefault(count, {**plain, "params": [], "transposed": count})
        group["params"].append(param)

    groups = MuonGroups(x for x in (plain, stacks, *transposed.values(), others) if x["params"])
    groups.kinds = {name: kind_of[param] for name, param in params.items()}
    _log.info("muon_groups chose:\n%s", groups)
    return groups


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What a parametrization stores for a weight, as `weight_norm` does, counts as that weight."""
    if not isinstance(module, parametrize.ParametrizationList):
        yield from module.named_parameters(recurse=False)
    if parametrize.is_parametrized(module):
        for name, stored in module.get_submodule("parametrizations").named_children():
            yield from ((name, param) for param in stored.parameters(recurse=False))


def _kind(module: nn.Module, name: str, param: Tensor) -> str:
    if "bias" in name:
        return "bias"
    if "Norm" in type(module).__name__:
        return "norm"
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or _EMBEDDING.search(name):
        return "embedding"
    if sum(size > 1 for size in param.shape) < 2:
        return "vector"
    if isinstance(module, _CONVOLUTIONS):
        return "convolution"
    if isinstance(module, _TRANSPOSED):
        return "transposed convolution"
    return "matrix" if param.dim() == 2 else _STACK


def _heads(model: nn.Module) -> list[nn.Module]:
    heads = []
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in _HEADS:
            heads.append(module)
        if hasattr(type(module), "get_output_embeddings"):
            heads.append(module.get_output_embeddings())
    linears: list[nn.Module] = [x for x in model.modules() if isinstance(x, nn.Linear)]
    return [head for head in heads if head is not None] or linears[-1:]


def _listed(given: Any) -> Iterable[Any]:
    return [given] if isinstance(given, (str, nn.Module, Tensor)) else given


def _parameters_of(model: nn.Module, part: str | nn.Module | Tensor) -> list[Tensor]:
    found: Any = part
    if isinstance(part, str):
        modules = model.named_modules(remove_duplicate=False)
        found = dict([*modules, *model.named_parameters(remove_duplicate=False)]).get(part)
    params = list(found.parameters()) if isinstance(found, nn.Module) else [found]
    if not set(map(id, model.parameters())).issuperset(map(id, params)):
        what = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
        raise ValueError(f"exclude has {what}, which is no module or parameter of the model")
    return params

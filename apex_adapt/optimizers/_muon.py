"""Muon (Jordan et al., 2024), which orthogonalises the momentum of each weight matrix."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch._shards import is_distributed, local_shards
from ..dispatch.rules import RULES, AdamOptions, Rule
from ..dispatch.rules._rule import State, Tensors
from . import _ranges
from ._builtin import BuiltInOptimizer
from ._newton_schulz import fastest_dtype, gathered, newton_schulz, scattered, share_out
from ._storage import Storage

# What multiplies the learning rate, from a matrix's rows and columns.
_LR_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    **dict.fromkeys([None, "original"], lambda rows, columns: math.sqrt(max(1, rows / columns))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_ADAMW_DEFAULTS = {"betas": (0.9, 0.95), "eps": 1e-8}
_NS_DTYPES = (None, torch.bfloat16, torch.float32, torch.float64)


class MuonOptions(NamedTuple):
    group: dict[str, Any]
    ns_dtype: torch.dtype | None
    replicas: Sequence[Any]  # the process groups whose ranks all make this same update


def muon(params: Tensors, grads: Tensors, state: State, step: int, options: MuonOptions) -> None:
    group, like = options.group, params[0]
    lr, beta = group["lr"], group["momentum"]
    params, grads, momentum = map(local_shards, (params, grads, state["momentum_buffer"]))

    torch._foreach_lerp_(momentum, grads, 1 - beta)
    stack = params[0].new_empty(len(params), *params[0].shape)
    updates = stack.unbind()
    torch._foreach_copy_(updates, momentum)
    if group["nesterov"]:
        torch._foreach_lerp_(updates, grads, 1 - beta)

    stack.copy_(_orthogonalised(stack, like, options))
    factor = _LR_FACTORS[group["adjust_lr_fn"]](*_matrix_shape(like.shape, group))
    if isinstance(lr, Tensor) and not lr.is_cpu:  # reading it would wait for the device
        rate = lr.to(stack.device, stack.dtype).reshape(())
        torch._foreach_mul_(params, 1 - rate * group["weight_decay"])
        stack *= rate * -factor
        torch._foreach_add_(params, updates)
    else:
        torch._foreach_mul_(params, 1 - float(lr) * group["weight_decay"])
        torch._foreach_add_(params, updates, alpha=-float(lr) * factor)


def _orthogonalised(stack: Tensor, like: Any, options: MuonOptions) -> Tensor:
    """`stack` has a tensor for each parameter `like` this one, or this rank's shard of it."""
    group, replicas = options.group, options.replicas
    is_double = stack.dtype is torch.float64
    x = stack.to(options.ns_dtype or (stack.dtype if is_double else fastest_dtype(stack.device)))
    if is_distributed(like):
        x, replicas = gathered(x, like), like.device_mesh.get_all_groups()
    iterate = partial(newton_schulz, rounds=_rounds(group), eps=group["eps"])
    # A transposed convolution's weight is [groups * inputs, outputs, ...].
    groups = group.get("transposed")
    by_output = x.unflatten(1, (int(groups), -1)).transpose(2, 3) if groups else x
    matrices = by_output.reshape(-1, *_matrix_shape(like.shape, group))
    by_output = share_out(iterate, matrices.contiguous(), replicas).view(by_output.shape)
    x = by_output.transpose(2, 3).flatten(1, 2) if groups else by_output
    return scattered(x, like) if is_distributed(like) else x


def _matrix_shape(shape: torch.Size, group: dict[str, Any]) -> tuple[int, int]:
    if group["stacked"]:
        return shape[-2], shape[-1]
    rows = group["transposed"] * shape[1] if group.get("transposed") else shape[0]
    return rows, shape.numel() // rows


def _rounds(group: dict[str, Any]) -> Sequence[Sequence[float]]:
    coefficients = group["ns_coefficients"]
    is_one_triple = not isinstance(coefficients[0], Sequence)
    return [coefficients] * group["ns_steps"] if is_one_triple else coefficients


class FusedMuon(BuiltInOptimizer):
    """`torch.optim.Muon`, for a whole model: a group with `algorithm="adamw"` takes AdamW instead.

    `muon_groups(model)` makes such groups. An AdamW group shares `lr` and `weight_decay`, and has
    `betas=(0.9, 0.95)` and `eps=1e-8` unless it says otherwise. In a Muon group, a convolution's
    weight is a matrix with a row per output channel. With `stacked=True` in the group, a tensor is
    instead a stack of matrices in its last two dimensions, as the experts of a layer are.
    A group of transposed convolutions' weights says `transposed=True`, or gives their `groups`.

    Args:
        lr: the learning rate, before `adjust_lr_fn`.
        weight_decay: each step shrinks the weights by `lr * weight_decay`.
        momentum: the decay of the average of the gradients.
        nesterov: orthogonalise that average as it would be after one more such gradient.
        ns_coefficients: (a, b, c) of the Newton-Schulz iteration, or such a triple for each round.
        eps: the least norm that an update is divided by.
        ns_steps: the rounds of the iteration.
        adjust_lr_fn: how the rate follows a matrix's shape: "original" (or None),
            "match_rms_adamw", which lets AdamW's `lr` and `weight_decay` be kept, or
            "spectral_unclamped".
        ns_dtype: the dtype of the iteration. By default it is bf16 where that is fast, else fp32.
        process_group: ranks with equal weights and gradients, as under DDP, which then share out
            the matrices. Under amp or FSDP2 they are found without it.
    """

    rule = Rule("muon", ("momentum_buffer",), update=muon, whole_tensor=True, squares=())
    process_group: Any = None  # a copy of the optimizer works alone
    _attributes = _per_group = ("ns_dtype",)
    _unsupported = ("amsgrad",)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] | Sequence[Sequence[float]] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        process_group: Any = None,
        master_weights: bool = False,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if ns_dtype not in _NS_DTYPES:
            raise ValueError(f"ns_dtype must be one of {_NS_DTYPES}; got {ns_dtype!r}")
        self.ns_dtype, self.process_group = ns_dtype, process_group
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            algorithm="muon",
            stacked=None,
        )
        super().__init__(
            params, defaults, master_weights=master_weights, storage=storage, offload=offload
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            param_group = {**_ADAMW_DEFAULTS, **param_group}
        super().add_param_group(param_group)
        try:
            _check_shapes(self.param_groups[-1], len(self.param_groups) - 1)
        except ValueError:
            self.param_groups.pop()
            raise

    def rule_for(self, group: dict[str, Any]) -> Rule:
        return RULES["adam"] if group["algorithm"] == "adamw" else self.rule

    def options_for(self, group: dict[str, Any]) -> AdamOptions | MuonOptions:
        if group["algorithm"] == "adamw":
            beta1, beta2 = group["betas"]
            lr, eps, decay = group["lr"], group["eps"], group["weight_decay"]
            return AdamOptions(lr, beta1, beta2, eps, decay, decoupled=True, bias_correction=True)
        ns_dtype = self._option(group, "ns_dtype")
        if self.process_group is not None:
            return MuonOptions(group, ns_dtype, [self.process_group])
        return MuonOptions(group, ns_dtype, self._gradients.reducer.replicas()[:1])

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        _ranges.check("FusedMuon", group, _RANGES)
        if group["algorithm"] == "adamw":
            _ranges.check("FusedMuon", {"betas": group.get("betas")})
        elif "betas" in group:
            raise ValueError("betas is for a group with algorithm='adamw'. Muon takes momentum.")
        elif len(_rounds(group)) != group["ns_steps"]:
            raise ValueError(
                f"ns_coefficients has {len(_rounds(group))} triples, one for each round, but "
                f"ns_steps is {group['ns_steps']}"
            )

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        for index, (loaded, group) in enumerate(zip(saved["param_groups"], self.param_groups)):
            _check_shapes({**loaded, "params": group["params"]}, index)
        return saved


def _are_coefficients(given: Any) -> bool:
    triples = given if len(given) and isinstance(given[0], Sequence) else [given]
    return all(len(triple) == 3 and all(map(math.isfinite, triple)) for triple in triples)


_RANGES: dict[str, _ranges.Range] = {
    "algorithm": _ranges.one_of("muon", "adamw"),
    "adjust_lr_fn": _ranges.one_of(*_LR_FACTORS),
    "stacked": _ranges.one_of(None, False, True),
    "transposed": ("a bool, or a number of groups", lambda x: isinstance(x, int) and x >= 0),
    "ns_dtype": _ranges.one_of(*_NS_DTYPES),
    "momentum": _ranges.DECAY,
    "ns_steps": ("a whole number below 100", lambda x: isinstance(x, int) and 0 <= x < 100),
    "ns_coefficients": ("three numbers, or three for each round", _are_coefficients),
}


def _check_shapes(group: dict[str, Any], index: int) -> None:
    if group["algorithm"] != "muon":
        return
    names = group.get("param_names", range(len(group["params"])))
    for name, param in zip(names, group["params"]):
        given = f"parameter {name!r} of group {index} has shape {tuple(param.shape)}"
        if param.dim() < 2:
            raise ValueError(
                f"{given}, but Muon updates matrices. Put it in a group with algorithm='adamw', "
                "as muon_groups(model) does."
            )
        if group.get("transposed"):
            if group["stacked"] or len(param) % group["transposed"]:
                raise ValueError(
                    f"{given}, which is no transposed convolution's weight with "
                    f"transposed={group['transposed']} and stacked={group['stacked']}."
                )
        elif param.dim() == 3 and group["stacked"] is None:
            raise ValueError(
                f"{given}. Give its group stacked=True if it is a stack of matrices, or "
                "stacked=False if it is a convolution's weight."
            )

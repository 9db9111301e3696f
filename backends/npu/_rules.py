"""Update rules on whole runs.

A rule's torch form serves here as it is, on lists of one run. It needs code of its own only
where torch_npu has a fused kernel for it. That of SGD needs momentum, and not every CANN has it.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Table
from apex_adapt.dispatch.rules import RULES, TORCH_RULE, AdamOptions, Rule

from ..reference import _narrow, _passes
from ..reference._batches import Batch
from . import _chip
from ._runs import Members, runs, suits_fused_kernels

_SMALLEST_EPS = 1e-30  # with 0, the padding would be 0 / 0


def measure(
    rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
) -> None:
    for table in tables:
        if table.places:
            _narrow.measure(rule, table, groups, factor, _chip.has_base_format)
            continue
        keys, params, sums = _passes.keys_of(table), table.tensors("param"), table.tensors("sums")
        for row, length in enumerate(table.lengths):
            if length == 0:
                sums[row].zero_()
        for rows, run in runs(table, keys):
            if "weight" in run:
                run["param"] = _passes.adopted(run["param"], run["weight"])
            grad, state = _operands(run, factor)
            group, step = keys[rows[0]]
            options = _with_eps(rule, groups[group])
            order, terms = rule.terms(state["param"], grad, state, step, options)
            members = Members([params[row] for row in rows])
            norms = [norm for x in terms for norm in torch._foreach_norm(members.flat(*x), order)]
            found = torch.stack(norms).view(len(terms), -1).t().contiguous()
            found = found * found if order == 2 else found
            torch._foreach_copy_([sums[row] for row in rows if table.lengths[row]], found.unbind())


def update(
    rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
) -> None:
    """Calls the rule once per run of rows with the same options and step count."""
    apply: Callable[..., None] = adam if rule.op in ("adam", "amsgrad") else rule.update
    for table in tables:
        if table.places:
            _narrow.update(rule, table, groups, factor, apply, _chip.has_base_format)
            continue
        keys, params = _passes.keys_of(table), table.tensors("param")
        per_row = _passes.per_row_columns(rule, table) if rule.sums else []
        for rows, run in runs(table, keys):
            if "weight" in run and rule.writes_params:
                _adopt(run["param"], run["weight"])
            elif "weight" in run:
                run["param"] = _passes.adopted(run["param"], run["weight"])
            grad, state = _operands(run, factor)
            group, step = keys[rows[0]]
            options, more = _with_eps(rule, groups[group]), {}
            if rule.sums:
                scale = _passes.advance(rule, per_row, rows, step, options)
                spread = Members([params[row] for row in rows]).spread(scale, grad[0].numel())
                state["scale"] = [spread]
            if rule.by_channel:
                more["shaped"] = Members([params[row] for row in rows]).shaped
            apply(state["param"], grad, state, step, options, **more)
            if rule.op == TORCH_RULE:  # unlike ours, it need not have left zeros as zeros
                written = [state[role][0] for role in ("param", *rule.slots) if role in state]
                Members([params[row] for row in rows]).clear_padding(written)
            if not rule.writes_params:
                del state["param"]
            for role, (result,) in state.items():
                if result is not run.get(role, result):
                    run[role].copy_(result.view(run[role].shape))
            if "weight" in run and rule.writes_params:
                run["weight"].copy_(run["param"])


def adopt_weights(tables: Sequence[Table]) -> None:
    for table in tables:
        for _, run in runs(table):
            _adopt(run["param"], run["weight"])


def adam(p: list[Tensor], g: list[Tensor], state: Batch, step: int, o: AdamOptions) -> None:
    """Both kernels always correct the bias and decouple the decay."""
    m, v = state["exp_avg"], state["exp_avg_sq"]
    maxima = state.get("max_exp_avg_sq", [])
    if not o.bias_correction or (maxima and _chip.is_first_generation()):
        RULES["adam"].update(p, g, state, step, o)
        return
    lr, decay = float(o.lr), o.weight_decay
    if decay and not o.decoupled:
        g, decay = [g[0].add(p[0], alpha=decay)], 0.0

    if _chip.is_first_generation():
        powers = o.beta1 ** (step - 1), o.beta2 ** (step - 1)  # the kernel advances them
        options = lr, decay, o.beta1, o.beta2, o.eps
        torch.ops.npu.npu_apply_adam_w.out(
            *powers, *options, g[0], None, False, False, out=p + m + v
        )
    else:  # it would drop `grad_scale` and `found_inf`, and send a tensor `lr` to the CPU
        torch._fused_adamw_(
            *(p, g, m, v, maxima, [_chip.constant(step, p[0].device).view(1)]),
            lr=lr,
            beta1=o.beta1,
            beta2=o.beta2,
            weight_decay=decay,
            eps=o.eps,
            amsgrad=bool(maxima),
            maximize=False,
        )


def _with_eps(rule: Rule, options: Any) -> Any:
    too_small = rule.op != TORCH_RULE and getattr(options, "eps", 1) < _SMALLEST_EPS
    return options._replace(eps=_SMALLEST_EPS) if too_small else options


def _operands(run: dict[str, Tensor], factor: Tensor | None) -> tuple[list[Tensor], Batch]:
    """The gradient times `factor`, and the parameter with its state, as a rule takes them."""
    work = {role: _flat_fp32(x) for role, x in run.items() if role != "weight"}
    grad = work.pop("grad")
    if factor is not None:
        grad = grad * factor if grad is run["grad"] else grad.mul_(factor)
    return [grad], {role: [tensor] for role, tensor in work.items()}


def _flat_fp32(x: Tensor) -> Tensor:
    """`x`, or a copy if it has 16 bits or a private format, which `_foreach` ops refuse too."""
    if x.dtype is torch.float32 and suits_fused_kernels(x):
        return x
    return torch.empty(x.shape, dtype=torch.float32, device=x.device).copy_(x).view(-1)


def _adopt(master: Tensor, weight: Tensor) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)

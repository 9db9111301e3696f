"""Update rules: the type `Rule`, and those that apex's optimizers use, with their options.

A rule that only one optimizer uses is declared beside its class, as Lion is.
"""

from . import _maths
from ._options import (
    AdadeltaOptions,
    AdagradOptions,
    AdamOptions,
    AdamPOptions,
    BertAdamOptions,
    LambOptions,
    NovoGradOptions,
    RmspropOptions,
    SgdOptions,
)
from ._rule import PER_ROW_ROLES, RULES, TORCH_RULE, Rule, with_kernels

__all__ = [
    "PER_ROW_ROLES",
    "RULES",
    "TORCH_RULE",
    "AdadeltaOptions",
    "AdagradOptions",
    "AdamOptions",
    "AdamPOptions",
    "BertAdamOptions",
    "LambOptions",
    "NovoGradOptions",
    "RmspropOptions",
    "Rule",
    "SgdOptions",
]

_MOMENTS = ("exp_avg", "exp_avg_sq")

for _each in (
    Rule("adam", _MOMENTS, update=_maths.adam),
    Rule("amsgrad", (*_MOMENTS, "max_exp_avg_sq"), update=_maths.adam),
    Rule("bert_adam", _MOMENTS, update=_maths.bert_adam),
    Rule("sgd", ("momentum_buffer",), update=_maths.sgd),
    Rule("adagrad", ("sum",), update=_maths.adagrad),
    Rule("adadelta", ("square_avg", "acc_delta"), update=_maths.adadelta),
    Rule("rmsprop", ("square_avg", "momentum_buffer", "grad_avg"), update=_maths.rmsprop),
    Rule(
        "lamb",
        _MOMENTS,
        update=_maths.lamb,
        sums=2,
        terms=_maths.lamb_terms,
        scale=_maths.lamb_scale,
    ),
    Rule(
        "novograd",
        ("exp_avg",),
        update=_maths.novograd,
        sums=1,
        terms=_maths.novograd_terms,
        scale=_maths.novograd_scale,
        scalar="grad_norm",
    ),
    Rule("adamp", _MOMENTS, update=_maths.adamp, by_channel=True),
):
    with_kernels(_each)

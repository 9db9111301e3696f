"""Update rules: the type `Rule`, and those that apex's optimizers use, with their options.

A rule that only one optimizer uses is declared beside its class, as Lion is.
"""

from . import _maths
from ._options import (
    AdadeltaOptions,
    AdagradOptions,
    AdamOptions,
    AdamPOptions,
    AverageOptions,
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
    "AverageOptions",
    "BertAdamOptions",
    "LambOptions",
    "NovoGradOptions",
    "RmspropOptions",
    "Rule",
    "SgdOptions",
]

_MOMENTS, _SQUARES = ("exp_avg", "exp_avg_sq"), ("exp_avg_sq",)

for _each in (
    Rule("adam", _MOMENTS, update=_maths.adam, squares=_SQUARES, floor=_maths.adam_floor),
    Rule(
        "amsgrad",
        (*_MOMENTS, "max_exp_avg_sq"),
        update=_maths.adam,
        squares=(*_SQUARES, "max_exp_avg_sq"),
        floor=_maths.adam_floor,
    ),
    Rule("bert_adam", _MOMENTS, update=_maths.bert_adam, squares=_SQUARES, floor=_maths.adam_floor),
    Rule("sgd", ("momentum_buffer",), update=_maths.sgd, squares=()),
    Rule("adagrad", ("sum",), update=_maths.adagrad, squares=("sum",)),
    Rule(
        "adadelta",
        ("square_avg", "acc_delta"),
        update=_maths.adadelta,
        squares=("square_avg", "acc_delta"),
    ),
    Rule(
        "rmsprop",
        ("square_avg", "momentum_buffer", "grad_avg"),
        update=_maths.rmsprop,
        squares=("square_avg",),
    ),
    Rule(
        "lamb",
        _MOMENTS,
        update=_maths.lamb,
        squares=_SQUARES,
        floor=_maths.adam_floor,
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
    Rule("adamp", _MOMENTS, update=_maths.adamp, by_channel=True, squares=_SQUARES),
    Rule("average", ("average",), update=_maths.average, wide=("average",), writes_params=False),
):
    with_kernels(_each)

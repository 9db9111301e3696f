"""The options of each rule, for one parameter group. `lr` may be a 0-d tensor.

The classes of `csrc_common/rules.h` take the fields in this order.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class AdamOptions(NamedTuple):
    """Also those of `amsgrad`, which is plain Adam for a table without `max_exp_avg_sq`."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool


class BertAdamOptions(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    schedule: int  # after the warm-up: 0 linear, 1 constant, 2 cosine, 3 square root
    warmup: float  # a fraction of total_steps
    total_steps: float  # negative for a constant rate


class SgdOptions(NamedTuple):
    """Rows with momentum have `momentum_buffer`, which step 1 overwrites."""

    lr: float | Tensor
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    decay_after_momentum: bool


class AdagradOptions(NamedTuple):
    lr: float | Tensor
    eps: float
    weight_decay: float
    decoupled: bool


class AdadeltaOptions(NamedTuple):
    lr: float | Tensor
    rho: float
    eps: float
    weight_decay: float


class RmspropOptions(NamedTuple):
    """Rows have `momentum_buffer` only with momentum, and `grad_avg` only if centered."""

    lr: float | Tensor
    alpha: float
    eps: float
    weight_decay: float
    momentum: float
    centered: bool
    eps_inside_sqrt: bool = False
    decoupled: bool = False  # this decay is not multiplied by lr
    lr_in_momentum: bool = False


class LambOptions(NamedTuple):
    """The sums are the squared norms of the parameter and of its update."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool
    grad_averaging: bool
    adapts: bool  # or else the trust ratio is 1
    max_param_norm: float = float("inf")


class NovoGradOptions(NamedTuple):
    """The sum is the gradient's squared norm or, with `uses_max_norm`, its largest size."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    grad_averaging: bool
    reg_inside_moment: bool
    uses_max_norm: bool
    init_zero: bool  # or else step 1 overwrites `grad_norm`


class AdamPOptions(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    delta: float
    wd_ratio: float
    nesterov: bool


class AverageOptions(NamedTuple):
    lr: float | Tensor  # the share of the weight that this update takes in

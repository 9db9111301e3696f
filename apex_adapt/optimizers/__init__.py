"""Fused optimizers. They are ordinary `torch.optim.Optimizer`s, with or without amp."""

from ..dispatch.rules import Rule
from ._adadelta import FusedAdadelta, NpuFusedAdadelta
from ._adagrad import FusedAdagrad
from ._adam import FusedAdam, FusedAdamW, NpuFusedAdam, NpuFusedAdamW
from ._adamp import FusedAdamP, NpuFusedAdamP
from ._bert_adam import FusedBertAdam, NpuFusedBertAdam
from ._clip import clip_grad_norm_
from ._ema import WeightEMA
from ._engine import FusedOptimizer
from ._lamb import FusedLAMB, FusedMixedPrecisionLamb, Lamb, NpuFusedLamb
from ._lion import FusedLion
from ._muon import FusedMuon
from ._muon_groups import muon_groups
from ._novograd import FusedNovoGrad
from ._rmsprop import FusedRMSprop, FusedRMSpropTF, NpuFusedRMSprop, NpuFusedRMSpropTF
from ._sgd import FusedSGD, NpuFusedSGD
from ._storage import Storage

__all__ = [
    "FusedAdadelta",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamP",
    "FusedAdamW",
    "FusedBertAdam",
    "FusedLAMB",
    "FusedLion",
    "FusedMixedPrecisionLamb",
    "FusedMuon",
    "FusedNovoGrad",
    "FusedOptimizer",
    "FusedRMSprop",
    "FusedRMSpropTF",
    "FusedSGD",
    "Lamb",
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
    "Rule",
    "Storage",
    "WeightEMA",
    "clip_grad_norm_",
    "muon_groups",
]

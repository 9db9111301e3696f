"""What the kernels do under a sanitizer: the conformance suite, exact fits, and some training."""

import runpy
import sys
from itertools import product

import torch
from torch import nn

import apex_adapt
from apex_adapt import conformance
from apex_adapt.conformance import _layer_ops
from apex_adapt.optimizers import FusedAdam, FusedAdamP, FusedLAMB, FusedNovoGrad
from tests.backends.cuda import layer_calls
from tests.training import backward, initialize


def step_on_whole_allocations(level, defer_unscale, kind=FusedAdam, **options):
    """The suite's tensors lie inside guard bands, where a read past the end would go unseen."""
    shapes = [*range(1, 18), (7, 143), 16_391, (2, 2048), (15, 301)]
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    optimizer = kind(model.to(apex_adapt.device()).parameters(), **options)
    initialize(model, optimizer, opt_level=level, defer_unscale=defer_unscale)
    backward(sum(param.float().mean() for param in model), optimizer)
    optimizer.clip_optimizer_grad_norm_fused(1.0)
    optimizer.step()


# The layers' cases take minutes under ThreadSanitizer. The calls below reach all their barriers.
for case in conformance.cases():
    if "--quick" not in sys.argv or case.run.func.__module__ != _layer_ops.__name__:
        case.run()
for options in product(["O1", "O2", "O3"], [False, True]):
    step_on_whole_allocations(*options)
for kind in (FusedLAMB, FusedNovoGrad, FusedAdamP):
    step_on_whole_allocations("O2", True, kind)
for kind, storage in product([FusedAdam, FusedLAMB], ["16bit", "8bit"]):
    step_on_whole_allocations("O2", False, kind, storage=storage)
for name, width, dtype in product(layer_calls.CALLS, [6, 1030, 8200], [torch.float, torch.half]):
    layer_calls.outputs(name, 9, width, dtype, apex_adapt.device())
runpy.run_module("tests.backends.cuda.training_run", run_name="__main__")

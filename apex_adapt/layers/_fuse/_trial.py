"""Runs a module's own code on trial inputs, to compare it with a formula.

A trial uses a shallow copy with stand-ins for the parameters and submodules. So it is small, runs
on the CPU, and works on a model that is sharded, quantized or on the meta device.
"""

from __future__ import annotations

import inspect
import warnings
from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn


class Unproven(Exception):
    """Why a module cannot be fused. The text follows its class's name."""


@contextmanager
def trial_conditions() -> Iterator[None]:
    """The same whatever the caller's modes, and with no trace in its random numbers."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        torch_rng = torch.random.fork_rng(devices=[])
        with torch.device("cpu"), torch_rng, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield


@contextmanager
def users_code() -> Iterator[None]:
    """The user's code may want another device, shape or attribute, and can raise anything."""
    try:
        yield
    except Unproven:
        raise
    except Exception as error:
        raise Unproven(f"failed on a trial input ({type(error).__name__}: {error})") from None


def twin(module: nn.Module, stand_ins: Mapping[str, Any], training: bool) -> Any:
    """A shallow copy, whose parameters, buffers and submodules are only the `stand_ins`."""
    result = object.__new__(type(module))
    vars(result).update(vars(module), training=training)
    vars(result).pop("forward", None)
    for table in ("_parameters", "_buffers", "_modules"):
        vars(result)[table] = {name: stand_ins.get(name) for name in vars(module)[table]}
    return result


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32)


def agree(actual: Any, expected: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether two results have the same values, and give `inputs` the same gradients."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    if not (actual.requires_grad and _close(actual, expected)):
        return False
    incoming = noise(*expected.shape)
    ours, theirs = (
        torch.autograd.grad(result, inputs, incoming, retain_graph=True, materialize_grads=True)
        for result in (expected, actual)
    )
    return all(map(_close, theirs, ours))


def _close(actual: Tensor, expected: Tensor) -> bool:
    """Tight enough to tell GELU from its tanh form, which differ by 5e-4 at most."""
    return torch.allclose(actual.float(), expected, rtol=1e-4, atol=5e-5)


def argument_names(module: nn.Module) -> list[str]:
    """Those of the class's `forward`, after `self`. A scripted module shows none."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    return list(inspect.signature(type(module).forward).parameters)[1:]

"""The portable forms of torch_npu's ops, against the real torch_npu."""

import inspect

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import _disable_current_modes

from apex_adapt.compat._npu_ops import OPS
from tests.backends.npu import simulator
from tests.backends.npu.on_device.twins import later_generations_only
from tests.compat.npu_ops.cases import CASES

RETIRED = {"npu_dropoutV2"}
QUANTIZATION = {"customize_dtype", "input_dtype"}  # arguments for dtypes that torch lacks


@pytest.mark.parametrize("name", sorted(OPS.keys() - RETIRED))
def test_the_signature_is_that_of_the_schema(name):
    packet = getattr(torch.ops.npu, name)
    overload = {"npu_bert_apply_adam": "out", "npu_max": "dim", "npu_min": "dim"}.get(name)
    schema = getattr(packet, overload or "default")._schema
    theirs = [
        (
            "input" if argument.name == "self" else argument.name,
            argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
            argument.kwarg_only,
        )
        for argument in schema.arguments
        if argument.name not in QUANTIZATION
    ]
    ours = [
        (
            x.name,
            list(x.default) if type(x.default) is tuple else x.default,
            x.kind is x.KEYWORD_ONLY,
        )
        for x in inspect.signature(OPS[name]).parameters.values()
    ]
    is_long_term = torch_npu.__version__.startswith("2.7.1")  # whose lists may end sooner
    assert theirs == (ours[: len(theirs)] if is_long_term else ours)


@later_generations_only
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_the_results_are_like_the_real_ops(case):
    """torch_npu's own code makes their shapes and dtypes. A real NPU gives their values too."""
    arguments = case.arguments()
    on_npu = [x.to("npu") if torch.is_tensor(x) else x for x in arguments]
    try:
        with _disable_current_modes():
            theirs = getattr(torch_npu, case.op)(*on_npu)
    except RuntimeError as error:
        if "only support aclnn operator" not in str(error):
            raise
        pytest.skip("the 950 has dropped this op")
    ours = OPS[case.op](*arguments)
    theirs, ours = (x if isinstance(x, tuple) else (x,) for x in (theirs, ours))
    assert len(theirs) == len(ours)
    for their, our in zip(theirs, ours):
        if torch.is_tensor(our):
            assert (their.shape, their.dtype) == (our.shape, our.dtype)
            if simulator.device is None and our.is_floating_point():
                torch.testing.assert_close(their.cpu(), our, rtol=1e-2, atol=1e-2)

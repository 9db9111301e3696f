import re

import pytest
import torch

import apex_adapt
from apex_adapt import conformance
from apex_adapt.dispatch import op_names
from tests.backends.npu.environment import LONG_TERM
from tests.backends.npu.on_device.twins import Twins, later_generations_only
from tests.backends.npu.simulator.kernels import KernelError

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


def is_of_a_layer(case):
    """Such a case also tries sizes outside the kernels' limits, which go to `reference`."""
    return case.run.func.__module__.endswith("_layer_ops")


@pytest.mark.parametrize("case", conformance.cases(), ids=lambda case: case.name)
def test_the_backend_conforms(case, use_profile):
    if is_of_a_layer(case):
        use_profile("strict: false")
    case.run()


@pytest.mark.parametrize("op", op_names())
def test_any_one_op_can_be_switched_to_plain_torch(op, use_profile):
    use_profile(f"strict: true\nops: {{{op}: reference}}")
    assert f"{op:<14} reference: set by the profile" in apex_adapt.explain()
    twins = Twins("FusedSGD" if op == "sgd" else "FusedAdam", opt_level="O2")
    for step in range(3):
        twins.zero_grad()
        twins.backward(step)
        twins.clip(1.0)
        twins.step()
    twins.check()


@pytest.mark.parametrize(("backend", "kernels"), [("npu", 1), ("reference", 0)])
def test_adam_is_one_fused_kernel_unless_switched(backend, kernels, use_profile, simulated):
    use_profile(f"ops: {{adam: {backend}}}")
    twins = Twins(opt_level="O2")
    twins.backward(0)
    with simulated.recording() as log:
        twins.step()
    name = "ApplyAdamW" if simulated.first_generation else "aclnnApplyAdamWV2"
    assert log.launches.count(name) == kernels


@later_generations_only
def test_the_simulator_catches_a_fallback_to_the_cpu(simulated):
    x = torch.eye(2).to("npu")
    with pytest.raises(AssertionError, match="fell back to the CPU"):
        torch.linalg.eigvalsh(x)


def test_the_simulator_holds_a_kernel_to_its_limits(simulated):
    x, one = torch.ones(4, 4).to("npu"), torch.ones(1).to("npu")
    with pytest.raises(KernelError, match="no fp64"):
        torch.zeros(1, dtype=torch.float64, device="npu")
    if "950" not in torch.npu.get_device_name():  # which takes any order
        with pytest.raises(KernelError, match="no norm of order"):
            torch.linalg.vector_norm(x, 3.5)
    with pytest.raises(KernelError, match="contiguous"):
        torch._amp_foreach_non_finite_check_and_unscale_([x.t()], one, one)


def test_each_op_that_the_backend_launches_has_a_kernel_in_the_long_term_version(
    simulated, use_profile
):
    use_profile("strict: false")
    listed = (LONG_TERM / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    cases = [case for case in conformance.cases() if "many_rows" not in case.name]
    with simulated.recording() as log:
        for case in cases:
            if not re.search("aligned|offset|bfloat16", case.name):
                case.run()
    assert torch.ops.aten.where.self_out in log.ops
    for op in log.ops:
        if op.name() == "aten::addmm.dtype_out":  # used only where torch_npu has it
            continue
        composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd)
        assert composite or f"func: {op.name().split('::')[1]}(" in listed


def test_the_collectives_are_hccls(simulated):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(
        apex_adapt.collectives(), store=store, rank=0, world_size=1
    )
    with simulated.recording() as log:
        torch.distributed.all_reduce(torch.ones(1, device=apex_adapt.device()))
    torch.distributed.destroy_process_group()
    assert "collective HcclAllReduce" in log

"""An Ascend NPU without the hardware: the real torch_npu over a simulated CANN runtime.

`cann.py` stands in for CANN's libraries, whose kernels only log their launch. `device.py` then
computes each op's values on the host, with the quirks and limits in `kernels.py`.
`collectives.py` moves the data between ranks, and `triton_kernels.py` runs our Triton kernels.
"""

import importlib.util
import os
import sys

from . import cann

CHIPS = {
    "910a": "Ascend910A",
    "a2": "Ascend910B3",
    "a3": "Ascend910_9391",
    "950": "Ascend950PR_9599",
}

CHIP_VARIABLE = "APEX_ADAPT_SIMULATED_CHIP"
"""Tells a child process, which imports `inherit`, what its parent simulates."""

VARIANTS_VARIABLE = "APEX_ADAPT_TRITON_VARIANTS"
"""Names a file, which gets the variants of the Triton kernels that are launched."""

device = None
"""The `SimulatedDevice` of this process, once it has been started."""


def start(chip):
    """`chip` is a key of CHIPS, or a name for the runtime to report. One process has one chip."""
    global device
    assert "torch" not in sys.modules, "the runtime must be loaded before torch loads torch_npu"
    os.environ[CHIP_VARIABLE] = chip
    os.environ["TASK_QUEUE_ENABLE"] = "0"  # launches are then logged in order, by the caller
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["TRITON_INTERPRET"] = "1"
    runtime = cann.load()
    runtime.simulate(CHIPS.get(chip, chip).encode(), chip == "910a")

    from .device import SimulatedDevice

    device = SimulatedDevice(runtime, first_generation=chip == "910a")
    device.take_over()
    if importlib.util.find_spec("triton"):
        from . import triton_kernels

        triton_kernels.interpret_on(device)

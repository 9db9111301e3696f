"""Importing this, before torch, starts the simulator if the parent process runs one."""

import os

from tests.backends.npu import simulator

if simulator.CHIP_VARIABLE in os.environ and simulator.device is None:
    simulator.start(os.environ[simulator.CHIP_VARIABLE])

"""Refuses the uses of an op that have no portable form."""

from __future__ import annotations


def refuse(op: str, case: str, advice: str) -> NotImplementedError:
    """The error to raise. `case` describes the arguments, and `advice` says what to do."""
    return NotImplementedError(f"torch_npu.{op} with {case} runs only on an NPU. {advice}")

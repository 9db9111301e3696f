"""The layer ops of a backend with compiled kernels: whichever its extension has registered.

The op's shape function allocates the results. The kernel then takes the arguments and the results
by name, and holds each to the size that it assumes: see csrc_common/call.h.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from apex_adapt.dispatch import LayerOp, LayerOps, Objection
from apex_adapt.dispatch._layer_contract import Kernel, checking_its_tensors


class NativeLayers(LayerOps):
    _kernels: Any

    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        registered = super().layer_kernel(op)
        if registered or self._kernels is None or op.name not in self._kernels.layer_ops:
            return registered
        signature = self._signature(op)
        name, shapes, has_one_result = op.name, op.shapes, len(op.results) == 1

        def run(*args: Any) -> Any:
            output = shapes(*args)
            values = (*args, output) if has_one_result else args + tuple(output or ())
            try:
                self._launch_layer(name, args[0].device, signature, values)
            except self._kernels.Unsupported as reason:
                raise Objection(str(reason)) from None
            return output

        return checking_its_tensors(run)

    def repeated_kernel(
        self, op: LayerOp, device: torch.device, output: Any, otherwise: Kernel
    ) -> Kernel | None:
        if super().layer_kernel(op):
            return None
        name, signature, has_one_result = op.name, self._signature(op), len(op.results) == 1
        results = [output] if has_one_result else output or ()
        makers: Any = [partial(type(None)) if y is None else self._maker_of(y) for y in results]
        attributes = vars(self)

        def run(*args: Any) -> Any:
            if "run_layer" in attributes:  # where the profiler intercepts it
                return otherwise(args)
            made: Any = tuple(map(partial.__call__, makers))
            try:
                self._launch_layer(name, device, signature, args + made)
            except (ValueError, self._kernels.Unsupported):
                return otherwise(args)
            return made[0] if has_one_result else made

        return run

    def _signature(self, op: LayerOp) -> Any:
        results = [(name, "Optional[Tensor]") for name in op.results]
        return self._kernels.Signature([*op.arguments.items()], results)

    def _maker_of(self, y: Tensor) -> partial[Tensor]:
        """It makes uninitialized tensors like `y`."""
        return partial(torch.empty_strided, y.shape, y.stride(), dtype=y.dtype, device=y.device)

    def _launch_layer(self, op: str, device: torch.device, *call: Any) -> None:
        """Calls the extension's function of that name, with the place to run it put first."""
        raise NotImplementedError

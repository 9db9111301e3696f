"""The layer ops of a backend with compiled kernels: whichever its extension has registered.

The op's shape function allocates the results. The kernel then takes the arguments and the results
by name, and holds each to the size that it assumes: see csrc_common/call.h.
"""

from __future__ import annotations

from typing import Any

import torch

from apex_adapt.dispatch import LayerOp, LayerOps, Objection
from apex_adapt.dispatch._layer_contract import Kernel, checking_its_tensors


class NativeLayers(LayerOps):
    _kernels: Any

    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        registered = super().layer_kernel(op)
        if registered or self._kernels is None or op.name not in self._kernels.layer_ops:
            return registered
        results = [(name, "Optional[Tensor]") for name in op.results]
        signature = self._kernels.Signature([*op.arguments.items()], results)
        name, shapes, has_one_result = op.name, op.shapes, len(results) == 1

        def run(*args: Any) -> Any:
            output = shapes(*args)
            values = (*args, output) if has_one_result else args + tuple(output or ())
            try:
                self._launch_layer(name, args[0].device, signature, values)
            except self._kernels.Unsupported as reason:
                raise Objection(str(reason)) from None
            return output

        return checking_its_tensors(run)

    def _launch_layer(self, op: str, device: torch.device, *call: Any) -> None:
        """Calls the extension's function of that name, with the place to run it put first."""
        raise NotImplementedError

"""What a layer's checks are written with. The checks themselves are in each layer's own file."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ._bench import Bench, require

_ARITHMETIC = 2e-5  # what fp32 maths may lose, as a share of the largest value


def run(check: Callable[..., None], *arguments: Any) -> None:
    check(Trial(), *arguments)


class Trial:
    """Runs a layer on the device and its oracle in float64, and compares results and gradients."""

    # (rows, width): no rows, and widths either side of a vector, a warp, a block and a cache.
    SIZES = (
        *[(0, 8), (3, 1), (5, 7), (131, 24), (9, 33), (70, 64), (5, 250), (6, 768), (3, 1031)],
        *[(3, 2048), (2, 5120), (2, 8195), (2, 16384), (2, 65536)],
    )
    FEW_SIZES = ((37, 40), (3, 1031), (2, 4096))

    require = staticmethod(require)

    def __init__(self) -> None:
        self.restart()

    def restart(self, placement: str = "aligned") -> None:
        """Seeds the values again. An "offset" placement puts tensors at unaligned addresses."""
        self._bench = Bench(placement)
        self._generator = torch.Generator().manual_seed(0)

    def random(self, dtype: torch.dtype, *shape: int, mean: float = 0, std: float = 1) -> Tensor:
        """Normal values on the host."""
        return (torch.randn(shape, generator=self._generator) * std + mean).to(dtype)

    def place(self, value: Tensor) -> Tensor:
        """A contiguous copy on the device, between guard bands if it holds floats."""
        if not value.is_floating_point():
            return value.to(self._bench.device)
        return self._bench.column([value]).tensors[0]

    def compare(
        self,
        layer: Callable[..., Any],
        oracle: Callable[..., Any],
        inputs: Sequence[Tensor],
        constants: Sequence[Any] = (),
        slack: float = 0,
        gradient_slack: float = 0,
    ) -> Any:
        """Calls both on `inputs`, which get gradients, and `constants`. Returns the layer's result.

        That is a tensor or a tuple of them. The slacks allow for roundings on the way, as a share
        of the largest value.
        """
        ours = [self.place(x).requires_grad_() for x in inputs]
        exact = [x.double().requires_grad_() for x in inputs]
        result = layer(*ours, *(self.place(c) if isinstance(c, Tensor) else c for c in constants))
        ys, expected = _as_tuple(result), _as_tuple(oracle(*exact, *constants))
        require(len(ys) == len(expected), f"there are {len(ys)} results, not {len(expected)}")
        for index, (y, value) in enumerate(zip(ys, expected)):
            self.require_close(f"result {index}", y, value, slack)
        dys = [self.random(y.dtype, *y.shape) for y in ys]
        gradients = torch.autograd.grad(ys, ours, [self.place(dy) for dy in dys])
        wanted = torch.autograd.grad(expected, exact, [dy.double() for dy in dys])
        for index, (actual, gradient) in enumerate(zip(gradients, wanted)):
            self.require_close(f"gradient {index}", actual, gradient, max(slack, gradient_slack))
        for placed, given in zip(ours, inputs):
            same = placed.detach().cpu().isclose(given, rtol=0, atol=0, equal_nan=True)
            require(bool(same.all()), "an input was written to")
        self._bench.check_guards()
        return result

    def require_overflow_to_show(self, layer: Callable[[Tensor], Tensor], value: float) -> None:
        """An inf or a NaN in the second row of an fp16 [2, width] must spoil that row alone.

        Loss scaling can only skip a step whose overflow reaches the gradients.
        """
        for width in (40, 5002):
            x = self.random(torch.float16, 2, width)
            x[1, 17] = value
            finite = layer(self.place(x)).cpu().reshape(2, -1).isfinite().all(1).tolist()
            require(finite == [True, False], f"whether each row is finite is {finite}")

    @staticmethod
    def rounding(*dtypes: torch.dtype) -> float:
        """The slack for a value that is stored on the way, as a result is for its gradient."""
        return 2 * max(torch.finfo(dtype).eps for dtype in dtypes)

    @staticmethod
    def require_close(what: str, actual: Tensor, expected: Tensor, slack: float = 0) -> None:
        limits, expected = torch.finfo(actual.dtype), expected.detach()
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        torch.testing.assert_close(
            actual.detach().cpu().double(),
            expected,
            rtol=0.51 * limits.eps,
            atol=(_ARITHMETIC + slack) * largest + limits.tiny * limits.eps + 1e-9,
            msg=lambda problem: f"{what}, of shape {tuple(actual.shape)}: {problem}",
        )


def _as_tuple(result: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)

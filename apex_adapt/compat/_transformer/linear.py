"""Linear layers whose weight is cut across the tensor-parallel ranks."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...layers import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32
from .._autocast import cast_if_autocast_enabled
from . import mappings
from .labels import set_tensor_model_parallel_attributes
from .parallel_state import TENSOR
from .shards import Initializer, new_shard
from .sizes import require


def linear_with_grad_accumulation_and_async_allreduce(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gradient_accumulation_fusion: bool,
    async_grad_allreduce: bool,
    sequence_parallel_enabled: bool,
) -> Tensor:
    """`F.linear`, whose backward communicates while it computes.

    Args:
        gradient_accumulation_fusion: add the weight's gradient to `weight.main_grad`, not `.grad`.
        async_grad_allreduce: sum the input's gradient over the ranks.
        sequence_parallel_enabled: the input is this rank's part of the sequence. Only that part is
            kept for backward, and its gradient is summed too.
    """
    has_peers = TENSOR.size() > 1
    sums, gathers = async_grad_allreduce and has_peers, sequence_parallel_enabled and has_peers
    if not (sums or gathers or gradient_accumulation_fusion):
        return F.linear(input, weight, bias)
    accumulator = weight if gradient_accumulation_fusion else None
    return _Linear.apply(*cast_if_autocast_enabled(input, weight, bias), accumulator, sums, gathers)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        accumulator: Tensor | None,
        sums: bool,
        gathers: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.accumulator, ctx.sums, ctx.gathers = accumulator, sums, gathers
        if gathers:
            x = mappings.gather_from_sequence_parallel_region(x)
        # A view, which is what `F.linear` returns, could not be changed in place by the caller.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dx = dweight = gathering = reducing = None
        if wants_weight and ctx.gathers:
            x, gathering = mappings.start_gather(x)
        if wants_x:
            dx = dy @ weight
            if ctx.gathers:
                dx, reducing = mappings.start_reduce_scatter(dx)
            elif ctx.sums:
                reducing = dist.all_reduce(dx, group=TENSOR.group(), async_op=True)
        if gathering:
            gathering.wait()
        dy = dy.reshape(-1, dy.shape[-1])
        if wants_weight and ctx.accumulator is not None:
            _add_to_main_grad(ctx.accumulator, x, dy)
        elif wants_weight:
            dweight = dy.T @ x.reshape(-1, x.shape[-1])
        dbias = dy.sum(0) if wants_bias else None
        if reducing:
            reducing.wait()
        return dx, dweight, dbias, None, None, None


def _add_to_main_grad(weight: Tensor, x: Tensor, dy: Tensor) -> None:
    total = getattr(weight, "main_grad", None)
    if total is None:
        raise RuntimeError(
            "gradient_accumulation_fusion adds to weight.main_grad, which this weight lacks. Give "
            "it a tensor of zeros, or turn the option off."
        )
    (wgrad_gemm_accum_fp32 if total.dtype is torch.float32 else wgrad_gemm_accum_fp16)(x, dy, total)


class _ParallelLinear(nn.Module):
    """`forward` returns a pair: the output and None, or with `skip_bias_add` the bias to add."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        skip_bias_add: bool,
        gradient_accumulation_fusion: bool,
        sequence_parallel_enabled: bool,
        accumulation_in_fp16: bool | None,
    ) -> None:
        super().__init__()
        if accumulation_in_fp16 is not None:
            warnings.warn(
                "accumulation_in_fp16 has no effect: weight.main_grad's dtype decides", stacklevel=3
            )
        self.input_size, self.output_size, self.skip_bias_add = (
            input_size,
            output_size,
            skip_bias_add,
        )
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled

    def _hold(self, weight: nn.Parameter, whole: Tensor | None, has_bias: bool) -> None:
        self.weight, self.master_weight = weight, whole
        bias = nn.Parameter(weight.new_zeros(len(weight))) if has_bias else None
        self.register_parameter("bias", bias)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.output_size}, shard={tuple(self.weight.shape)}"


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes some of the output's features, and `gather_output` joins them."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        no_async_tensor_model_parallel_allreduce: bool = False,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        options = gradient_accumulation_fusion, sequence_parallel_enabled, accumulation_in_fp16
        super().__init__(input_size, output_size, skip_bias_add, *options)
        overlaps = TENSOR.size() > 1 and not no_async_tensor_model_parallel_allreduce
        if overlaps and sequence_parallel_enabled:
            raise RuntimeError(
                "sequence parallelism has no all-reduce to overlap. Pass "
                "no_async_tensor_model_parallel_allreduce=True with it."
            )
        weight, whole = new_shard(
            (output_size, input_size), 0, stride, init_method, params_dtype, use_cpu_initialization
        )
        self._hold(weight, whole if keep_master_weight_for_test else None, bias)
        if self.bias is not None:
            set_tensor_model_parallel_attributes(self.bias, True, 0, stride)
        self.gather_output, self.output_size_per_partition = gather_output, len(weight)
        self.async_tensor_model_parallel_allreduce = overlaps

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        overlaps, gathers = (
            self.async_tensor_model_parallel_allreduce,
            self.sequence_parallel_enabled,
        )
        require(
            not (gathers and self.gather_output), "sequence parallelism needs gather_output=False"
        )
        if not (overlaps or gathers):
            input_ = mappings.copy_to_tensor_model_parallel_region(input_)
        added, returned = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        output = linear_with_grad_accumulation_and_async_allreduce(
            input_, self.weight, added, self.gradient_accumulation_fusion, overlaps, gathers
        )
        if self.gather_output:
            output = mappings.gather_from_tensor_model_parallel_region(output)
        return output, returned


class RowParallelLinear(_ParallelLinear):
    """Each rank multiplies some of the input's features, and the products are summed."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: Initializer = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        options = gradient_accumulation_fusion, sequence_parallel_enabled, accumulation_in_fp16
        super().__init__(input_size, output_size, skip_bias_add, *options)
        if sequence_parallel_enabled and not input_is_parallel:
            raise RuntimeError("sequence parallelism needs input_is_parallel=True")
        weight, whole = new_shard(
            (output_size, input_size), 1, stride, init_method, params_dtype, use_cpu_initialization
        )
        self._hold(weight, whole if keep_master_weight_for_test else None, bias)
        if self.bias is not None:
            vars(self.bias).update(sequence_parallel_enabled=sequence_parallel_enabled)
        self.input_is_parallel, self.input_size_per_partition = input_is_parallel, weight.shape[1]

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.input_is_parallel:
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_)
        product = linear_with_grad_accumulation_and_async_allreduce(
            input_, self.weight, None, self.gradient_accumulation_fusion, False, False
        )
        if self.sequence_parallel_enabled:
            output = mappings.reduce_scatter_to_sequence_parallel_region(product)
        else:
            output = mappings.reduce_from_tensor_model_parallel_region(product)
        if self.skip_bias_add or self.bias is None:
            return output, self.bias
        return output + self.bias.to(output.dtype), None

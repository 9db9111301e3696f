"""The kernels that differ from torch's CPU ones, and the limits that torch_npu does not check.

They follow CANN's operator documentation and torch_npu's bindings, and use nothing of apex-adapt.
Each takes the simulated device, and the op's arguments with its tensors on the host.
"""

import math

import torch

UNDECLARED_WRITES = {"npu_get_float_status": {"self", "input"}, "npu_apply_adam_w": {"out"}}
READ_BACK = {"_amp_foreach_non_finite_check_and_unscale_"}  # it reads the status register

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# These work in fp32 and round once, and a norm's statistics stay fp32.
_WIDENED = {"mm", "addmm", "bmm", "matmul", "native_layer_norm", "native_layer_norm_backward"}
_KERNELS, _LIMITS = {}, {}
_ATTENTION = "npu_fusion_attention_v3", "npu_fusion_attention"  # The second is 2.7.1's.
_ATTENTION_GRAD = "npu_fusion_attention_grad_v3", "npu_fusion_attention_grad"
_BY_NAME = {*_ATTENTION, *_ATTENTION_GRAD}  # they have 20 arguments


class KernelError(RuntimeError):
    """On the chip, this call would fail or give wrong values."""


def leaves(*values):
    return [x for value in values for x in (leaves(*value) if _is_list(value) else [value])]


def _is_list(value):
    return isinstance(value, (list, tuple))


def run(device, op, arguments):
    name = op.overloadpacket.__name__
    if name in _KERNELS:
        defaults = {a.name: a.default_value for a in op._schema.arguments}
        named = {**defaults, **arguments}
        if name in _BY_NAME:
            return _KERNELS[name](device, **named)
        return _KERNELS[name](device, *named.values())
    _require(op.namespace == "aten", f"{op} has no simulated kernel")
    if name in _WIDENED and not op._schema.is_mutable:
        arguments = {key: x.float() if torch.is_tensor(x) else x for key, x in arguments.items()}
    positional = [a.name for a in op._schema.arguments if not a.kwarg_only and a.name in arguments]
    keywords = {key: value for key, value in arguments.items() if key not in positional}
    return op(*(arguments[key] for key in positional), **keywords)


def check_limits(device, name, arguments):
    check_dtypes(device, name, *arguments.values())
    if name.startswith("_foreach_"):
        on_chip = [x for x in leaves(*arguments.values()) if torch.is_tensor(x) and not x.is_cpu]
        _require(all(map(_has_base_format, on_chip)), f"{name} takes no private format")
    if name in _LIMITS:
        _LIMITS[name](device, *arguments.values())


def check_dtypes(device, name, *values):
    dtypes = {x.dtype for x in leaves(*values) if torch.is_tensor(x) and not x.is_cpu}
    _require(torch.float64 not in dtypes, f"{name}: the AI Cores have no fp64")
    _require(torch.bfloat16 not in dtypes or not device.first_generation, f"{name}: no bf16")


def _require(condition, problem):
    if not condition:
        raise KernelError(problem)


def _registers(table, *names):
    return lambda function: table.update(dict.fromkeys(names, function)) or function


def _require_plain(tensors):
    _require(
        len({x.dtype for x in tensors}) == 1 and tensors[0].dtype in _FLOATS, "one float dtype"
    )
    for x in tensors:
        _require(x.numel() and x.dim() <= 8 and x.is_contiguous(), "contiguous and not empty")
        _require(_has_base_format(x), "a base format")


def _is_950():
    return torch.npu.get_device_name().startswith("Ascend950")


def _has_base_format(x):
    return torch.ops.npu.get_npu_format(x) in (0, 2, 30)


@_registers(_LIMITS, "masked_select", "nonzero", "_unique2")
def _sized_by_values(device, *arguments):
    raise KernelError("an op whose values decide its size is not simulated")


@_registers(_LIMITS, "linalg_vector_norm", "_foreach_norm")
def _norm_limits(device, x, order=2, *rest):
    _require(order in (0, 1, 2, 3, math.inf, -math.inf) or _is_950(), f"no norm of order {order}")


@_registers(_LIMITS, "addcmul", "addcmul_")
def _addcmul_limits(device, *arguments):
    dtypes = {x.dtype for x in arguments if torch.is_tensor(x)}
    _require(dtypes.isdisjoint({torch.int16, torch.bool}), "no int16 or bool operand")


@_registers(_LIMITS, "_amp_foreach_non_finite_check_and_unscale_")
def _unscale_limits(device, grads, found_inf, inv_scale):
    _require(not found_inf.is_cpu, "found_inf must be on the device")
    _require_plain(grads)


@_registers(_KERNELS, "_amp_foreach_non_finite_check_and_unscale_")
def _unscale(device, grads, found_inf, inv_scale):
    if device.saturates():  # the values are not looked at, and the register is used up
        overflowed, device.overflowed = device.overflowed, False
    else:
        overflowed = not all(grad.isfinite().all() for grad in grads)
    if overflowed:
        found_inf.fill_(1)
    for grad in () if overflowed and device.saturates() else grads:
        grad.copy_(grad.float() * inv_scale.item())


@_registers(_LIMITS, "_fused_adamw_")
def _adamw_limits(device, params, grads, means, variances, maxima, steps, *rest):
    _require(not device.first_generation, "aclnnApplyAdamWV2 is absent on the first generation")
    for *row, step in zip(params, grads, means, variances, maxima or variances, steps):
        _require_plain(row)
        _require(len({x.shape for x in row}) == 1 and row[0].dim(), "one shape, of 1 to 8 dims")
        _require(not step.is_cpu and step.dtype in (torch.float32, torch.int64), "a device step")


@_registers(_KERNELS, "_fused_adamw_")
def _adamw_v2(device, params, grads, means, variances, maxima, steps, *options):
    """The binding drops `grad_scale` and `found_inf`, and narrows the options to fp32."""
    lr, beta1, beta2, decay, eps = torch.tensor(options[:5], dtype=torch.float32)
    amsgrad, maximize = options[5:7]
    _require(not maximize, "maximize is not simulated")
    _require(len(maxima) == len(params) or not amsgrad, "amsgrad needs the maxima")
    for index, (*row, step) in enumerate(zip(params, grads, means, variances, steps)):
        powers = beta1 ** step.item(), beta2 ** step.item()
        _adamw(*row, *powers, lr, decay, beta1, beta2, eps, maxima[index] if amsgrad else None)


@_registers(_KERNELS, "npu_apply_adam_w")
def _apply_adam_w(device, *arguments):
    """It takes the powers of the step before, and casts every number to the tensors' dtype."""
    *numbers, grad, maximum, amsgrad, maximize, (param, mean, variance) = arguments
    _require(maximum is None and not amsgrad and not maximize, "the legacy op has no amsgrad")
    _require(len({x.dtype for x in (grad, param, mean, variance)}) == 1, "one dtype")
    power1, power2, lr, decay, beta1, beta2, eps = torch.tensor(numbers, dtype=param.dtype)
    _adamw(
        param, grad, mean, variance, power1 * beta1, power2 * beta2, lr, decay, beta1, beta2, eps
    )


def _adamw(param, grad, mean, variance, power1, power2, lr, decay, beta1, beta2, eps, maximum=None):
    mean.copy_(beta1 * mean + (1 - beta1) * grad)
    variance.copy_(beta2 * variance + (1 - beta2) * grad * grad)
    if maximum is not None:
        variance = maximum.copy_(maximum.maximum(variance))
    direction = mean / (1 - power1) / ((variance / (1 - power2)).sqrt() + eps)
    param.copy_(param - lr * direction - lr * decay * param)


@_registers(_KERNELS, "npu_get_float_status")
def _get_float_status(device, status, mode):
    """The first generation writes to its argument, and later ones to a new int32 tensor."""
    result = status if device.first_generation else torch.zeros(8, dtype=torch.int32)
    result[0] += device.overflowed
    return result


@_registers(_KERNELS, "npu_clear_float_status")
def _clear_float_status(device, status, mode):
    device.overflowed = False


@_registers(_KERNELS, "npu_dtype_cast", "_npu_dtype_cast")
@_registers(_KERNELS, "npu_dtype_cast_backward", "_npu_dtype_cast_backward")
def _dtype_cast(device, x, dtype, *rest):
    return x.to(dtype)


@_registers(_KERNELS, "npu_format_cast", "_npu_format_cast")
def _format_cast(device, x, *rest):
    return x


@_registers(_KERNELS, "gelu")
def _gelu(device, x, approximate):
    """Before the 950, torch_npu by default drops `approximate`, and computes the tanh form."""
    return torch.nn.functional.gelu(x, approximate=_gelu_form(approximate))


@_registers(_KERNELS, "gelu_backward")
def _gelu_backward(device, grad, x, approximate):
    return torch.ops.aten.gelu_backward(grad, x, approximate=_gelu_form(approximate))


def _gelu_form(asked):
    return asked if _is_950() else "tanh"


@_registers(_KERNELS, "matmul_backward")
def _matmul_backward(device, grad, left, right, wanted):
    _require(left.dim() > 1 and right.dim() > 1, "vectors are not simulated")
    grad, left, right = grad.float(), left.float(), right.float()
    return (grad @ right.mT).sum_to_size(left.shape), (left.mT @ grad).sum_to_size(right.shape)


@_registers(_KERNELS, *_ATTENTION)
def _attention(device, query, key, value, scale, **options):
    return (_attention_weights(query, key, scale, **options) @ value.float(),)


@_registers(_KERNELS, *_ATTENTION_GRAD)
def _attention_backward(device, query, key, value, dy, scale_value, **options):
    weights = _attention_weights(query, key, scale_value, **options)
    of_weights = dy.float() @ value.float().mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale_value
    return of_scores @ key.float(), of_scores.mT @ query.float(), weights.mT @ dy.float()


def _attention_weights(query, key, scale, input_layout, atten_mask, sparse_mode, keep_prob, **_):
    """True in the mask means masked. Mode 2 is causal, with a fixed mask of 2048 by 2048."""
    _require((input_layout, keep_prob) == ("BNSD", 1) and sparse_mode in (0, 2), "not simulated")
    scores = query.float() @ key.float().mT * scale
    if sparse_mode == 2:
        _require(atten_mask is not None and atten_mask.shape == (2048, 2048), "the fixed mask")
        atten_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    if atten_mask is not None:
        scores = scores.masked_fill(atten_mask, -math.inf)
    return scores.softmax(-1)

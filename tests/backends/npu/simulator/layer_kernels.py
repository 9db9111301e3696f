"""torch_npu's fused layer kernels, and their limits, as the vendor documents them."""

import torch

from .kernels import _KERNELS, _LIMITS, _registers, _require

_STRAY = 7  # stands for a value from outside the tensor


@_registers(_LIMITS, "native_layer_norm")
def _layer_norm_limits(device, x, shape, weight, bias, eps):
    """Before 2.7.1.post4, the binding makes a missing parameter in x's dtype."""
    dtypes = {x.dtype if parameter is None else parameter.dtype for parameter in (weight, bias)}
    _require(dtypes <= {x.dtype} or dtypes == {torch.float32}, "parameters of x's dtype or fp32")
    _require(1 <= x.dim() <= 8, "1 to 8 dims")


@_registers(_LIMITS, "npu_rms_norm")
def _rms_norm_limits(device, x, gamma, *eps):
    wide = [] if device.first_generation else [torch.float32]
    _require(gamma.dtype in (x.dtype, *wide), f"no {gamma.dtype} gamma for {x.dtype}")
    _require(2 <= x.dim() <= 8 and x.numel(), "2 to 8 dims, and not empty")
    _require(gamma.shape == x.shape[-1:], "a gamma of the last dim is all that is simulated")


@_registers(_LIMITS, "npu_rms_norm_backward")
def _rms_norm_backward_limits(device, dy, x, gamma, rstd):
    _rms_norm_limits(device, x, gamma)
    _require((dy.dtype, dy.shape) == (x.dtype, x.shape), "dy like x")
    _require((rstd.dtype, rstd.shape) == (torch.float32, (*x.shape[:-1], 1)), "the forward's rstd")


@_registers(_KERNELS, "npu_rms_norm")
def _rms_norm(device, x, gamma, eps):
    rstd = 1 / (x.float().square().mean(-1, keepdim=True) + eps).sqrt()
    return x * rstd * gamma, rstd


@_registers(_KERNELS, "npu_rms_norm_backward")
def _rms_norm_backward(device, dy, x, gamma, rstd):
    dy, x = dy.float(), x.float()
    through_rstd = x * rstd**3 * (dy * gamma * x).mean(-1, keepdim=True)
    return dy * gamma * rstd - through_rstd, (dy * x * rstd).sum_to_size(gamma.shape)


@_registers(_LIMITS, "npu_scaled_masked_softmax")
def _softmax_limits(device, x, mask, scale=1, fixed_triu_mask=False):
    _require(x.dim() == mask.dim() == 4 and x.numel(), "4 dims, and not empty")
    _require(all(32 <= n <= 4096 and n % 32 == 0 for n in x.shape[2:]), "multiples of 32, to 4096")
    _require(
        mask.dtype is torch.bool and mask.shape[2:] == x.shape[2:], "a bool mask of the scores"
    )
    _require(not fixed_triu_mask, "fixed_triu_mask is not supported")


@_registers(_LIMITS, "npu_scaled_masked_softmax_backward")
def _softmax_backward_limits(device, dy, y, *rest):
    _softmax_limits(device, y, *rest)
    _require((dy.dtype, dy.shape) == (y.dtype, y.shape), "dy like y")


@_registers(_KERNELS, "npu_scaled_masked_softmax")
def _softmax(device, x, mask, scale, fixed_triu_mask):
    """It widens bf16 before it scales, but scales fp16 in fp16."""
    scores = x * x.new_tensor(scale) if x.dtype is torch.float16 else x.float() * scale
    return scores.float().masked_fill(mask, -10000).softmax(-1)


@_registers(_KERNELS, "npu_scaled_masked_softmax_backward")
def _softmax_backward(device, dy, y, mask, scale, fixed_triu_mask):
    dx = torch._softmax_backward_data(dy.float(), y.float(), -1, torch.float32)
    return (dx * scale).masked_fill(mask, 0)


@_registers(_LIMITS, "npu_rotary_mul")
def _rotary_limits(device, x, cos, sin, *rest):
    (first, second, third, channels), table = x.shape, tuple(cos.shape)
    _require(x.dtype is cos.dtype is sin.dtype and x.numel(), "one dtype, and not empty")
    _require(cos.shape == sin.shape and table[3] == channels, "tables of x's channels")
    layouts = [  # each layout's batch and heads, and the tables that it takes
        ((second, third), [(first, 1, 1), (first, second, 1)]),  # SBND
        ((first, third), [(1, second, 1), (first, second, 1)]),  # BSND
        ((first, second), [(1, 1, third), (first, 1, third)]),  # BNSD
    ]
    whole = first, second, third
    fits = any(max(counts) < 1000 and table[:3] in [*tables, whole] for counts, tables in layouts)
    _require(fits and channels < 896 and channels % 2 == 0, "a documented layout and size")
    if device.first_generation:
        _require(channels == 128, "a head size of 128")
        _require(x.numel() // cos.numel() <= 1024, "tables that are broadcast at most 1024 times")


@_registers(_KERNELS, "npu_rotary_mul")
def _rotary(device, x, cos, sin, mode, rotate=None):
    _require(mode == "half" and rotate is None, "only the half mode is simulated")
    first, second = x.float().chunk(2, -1)
    return x.float() * cos + torch.cat([-second, first], -1) * sin


@_registers(_LIMITS, "npu_add_rms_norm", "npu_add_layer_norm")
def _add_norm_limits(device, x1, x2, gamma, *rest):
    parameters = [gamma, *filter(torch.is_tensor, rest)]
    _require(not device.first_generation, "not on the first generation")
    _require(all(t.dtype is x1.dtype for t in (x2, *parameters)), "one dtype")
    _require(x1.shape == x2.shape and x1.dim() <= 8 and x1.numel(), "one shape, and not empty")
    _require(all(p.shape == x1.shape[-1:] for p in parameters), "parameters of the last dim")


@_registers(_KERNELS, "npu_add_rms_norm")
def _add_rms_norm(device, x1, x2, gamma, eps):
    return *_rms_norm(device, x1 + x2, gamma, eps), x1 + x2


@_registers(_KERNELS, "npu_add_layer_norm")
def _add_layer_norm(device, x1, x2, gamma, beta, eps, additional_output):
    x = x1.float() + x2
    results = torch.native_layer_norm(x, gamma.shape, gamma.float(), beta.float(), eps)
    return *results, x if additional_output else torch.full_like(x, torch.nan)


@_registers(_LIMITS, "npu_swiglu", "npu_geglu")
def _gated_limits(device, x, dim=-1, *rest):
    _require(not device.first_generation, "not on the first generation")
    _require(1 <= x.dim() <= 8 and x.numel() and x.is_contiguous(), "contiguous and not empty")
    _require(x.shape[dim] % 2 == 0, "an even size to split")


@_registers(_LIMITS, "npu_swiglu_backward", "npu_geglu_grad")
def _gated_backward_limits(device, dy, x, *rest):
    _gated_limits(device, x, *(option for option in rest if not torch.is_tensor(option)))
    _require(dy.dtype is x.dtype and 2 * dy.numel() == x.numel(), "dy like the result")


@_registers(_KERNELS, "npu_swiglu")
def _swiglu(device, x, dim):
    a, b = x.float().chunk(2, dim)
    return a * a.sigmoid() * b


@_registers(_KERNELS, "npu_swiglu_backward")
def _swiglu_backward(device, dy, x, dim):
    a, b = x.float().chunk(2, dim)
    return torch.cat([torch.ops.aten.silu_backward(dy * b, a), dy * a * a.sigmoid()], dim)


@_registers(_KERNELS, "npu_geglu")
def _geglu(device, x, dim, approximate, activate_left):
    gate, other = x.float().chunk(2, dim)[:: 1 if activate_left else -1]
    gelu = torch.nn.functional.gelu(gate, approximate=("none", "tanh")[approximate])
    return gelu * other, gelu


@_registers(_KERNELS, "npu_geglu_grad")
def _geglu_grad(device, dy, x, gelu, dim, approximate, activate_left):
    order = 1 if activate_left else -1
    gate, other = x.float().chunk(2, dim)[::order]
    dgate = torch.ops.aten.gelu_backward(
        dy * other, gate, approximate=("none", "tanh")[approximate]
    )
    return torch.cat([dgate, dy.float() * gelu][::order], dim)


@_registers(_KERNELS, "addmm")
def _addmm(device, addend, first, second, *rest):
    """It works in fp32 and rounds once. `rest` may begin with a dtype, and end with `out`."""
    beta, alpha = (value for value in rest if isinstance(value, (int, float)))
    result = torch.addmm(addend.float(), first.float(), second.float(), beta=beta, alpha=alpha)
    return rest[-1].copy_(result) if torch.is_tensor(rest[-1]) else result


@_registers(_KERNELS, "gather")
def _gather(device, x, dim, index, sparse_grad):
    """aclnnGather never compares an index with the size: it reads whatever lies that far along."""
    size = x.shape[dim]
    found = x.gather(dim, index.remainder(max(size, 1)))
    return found.masked_fill((index < -size) | (index >= size), _STRAY)


@_registers(_LIMITS, "npu_cross_entropy_loss")
def _cross_entropy_limits(device, x, target, *rest):
    _require(not device.first_generation, "not on the first generation")
    _require(x.dim() == 2 and x.numel() and len(x) <= 200_000, "1 to 200,000 rows of logits")
    _require(target.dtype is torch.int64 and target.shape == x.shape[:1], "a label for each row")


@_registers(_LIMITS, "npu_cross_entropy_loss_backward")
def _cross_entropy_backward_limits(device, dloss, log_p, target, *rest):
    _cross_entropy_limits(device, log_p, target)
    _require(len(log_p) < 200_000, "fewer than 200,000 rows")
    _require(dloss.dtype is log_p.dtype, "one dtype")


@_registers(_KERNELS, "npu_cross_entropy_loss")
def _cross_entropy(device, x, target, weight, reduction, ignore_index, smoothing, *zloss):
    """Both results have x's dtype. A label is not checked."""
    _require((weight, reduction, smoothing) == (None, "none", 0), "not simulated")
    log_p = x.float().log_softmax(1)
    loss = -_gather(device, log_p, 1, target[:, None], False)[:, 0]
    return loss.masked_fill(target == ignore_index, 0), log_p


@_registers(_KERNELS, "npu_cross_entropy_loss_backward")
def _cross_entropy_backward(device, dloss, log_p, target, weight, _, lse, *options):
    reduction, ignore_index, smoothing, _ = options
    _require((weight, reduction, smoothing) == (None, "none", 0), "not simulated")
    is_label = target[:, None] == torch.arange(log_p.shape[1])
    return (log_p.float().exp() - is_label.float()) * (dloss * (target != ignore_index))[:, None]


@_registers(_LIMITS, "npu_group_norm_swish")
def _group_norm_limits(device, x, groups, weight, bias, *rest):
    _require(not device.first_generation, "not on the first generation")
    _require(2 <= x.dim() <= 8 and x.numel(), "2 to 8 dims, and not empty")
    _require(x.dtype is weight.dtype is bias.dtype, "one dtype")
    _require(weight.shape == bias.shape == x.shape[1:2], "parameters of the channels")
    _require(x.shape[1] % groups == 0, "groups that divide the channels")


@_registers(_LIMITS, "npu_group_norm_swish_grad")
def _group_norm_backward_limits(device, dy, x, groups, weight, bias, mean, rstd, *rest):
    _group_norm_limits(device, x, groups, weight, bias)
    _require(x.shape[1] // groups <= 4000, "at most 4000 channels in a group")
    _require((dy.dtype, dy.shape) == (x.dtype, x.shape), "dy like x")
    for statistic in (mean, rstd):
        _require((statistic.dtype, statistic.shape) == (x.dtype, (len(x), groups)), "the forward's")


@_registers(_KERNELS, "npu_group_norm_swish")
def _group_norm(device, x, groups, weight, bias, eps, scale):
    sizes = *x.shape[:2], x.shape[2:].numel(), groups
    z, mean, rstd = torch.native_group_norm(x.float(), weight.float(), bias.float(), *sizes, eps)
    return z * (scale * z).sigmoid(), mean, rstd


@_registers(_KERNELS, "npu_group_norm_swish_grad")
def _group_norm_backward(device, dy, x, groups, weight, bias, mean, rstd, wanted, scale):
    _require(all(wanted) and scale == 1, "only all three gradients of a plain SiLU are simulated")
    dy, x, weight, bias, mean, rstd = (t.float() for t in (dy, x, weight, bias, mean, rstd))
    normalized = (x.reshape(len(x), groups, -1) - mean[..., None]) * rstd[..., None]
    z = normalized.view(*x.shape[:2], -1) * weight[:, None] + bias[:, None]
    dz = torch.ops.aten.silu_backward(dy, z.view(x.shape))
    sizes = *x.shape[:2], x.shape[2:].numel(), groups
    return torch.ops.aten.native_group_norm_backward(dz, x, mean, rstd, weight, *sizes, wanted)

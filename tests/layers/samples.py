"""One small call of each layer, with every option off its default."""

import pytest
import torch

from apex_adapt import layers


def _randn(*shape, dtype):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _layer_norm(dtype, efficient=False):
    inputs = [_randn(2, 3, 4, dtype=dtype), *(_randn(3, 4, dtype=dtype) for _ in range(2))]
    return lambda x, w, b: layers.fused_layer_norm_affine(x, w, b, (3, 4), 1e-3, efficient), inputs


def _rms_norm(dtype, efficient=False):
    inputs = [_randn(2, 3, 5, dtype=dtype), _randn(5, dtype=dtype)]
    return lambda x, w: layers.fused_rms_norm_affine(x, w, 5, 1e-3, efficient), inputs


def _softmax(dtype):
    mask = torch.tensor([[0, 1, 0, 0], [1, 1, 1, 1]], dtype=torch.bool).view(2, 1, 1, 4)
    softmax = layers.scaled_upper_triang_masked_softmax
    return lambda x: softmax(x, mask.to(x.device), 0.5), [_randn(2, 2, 4, 4, dtype=dtype)]


def _rotary(dtype):
    angles, rotate = torch.randn(2, 1, 1, 4), layers.fused_apply_rotary_pos_emb
    return lambda t: rotate(t, angles.to(t.device), True), [_randn(2, 3, 2, 6, dtype=dtype)]


def _packed_rotary(dtype):
    angles, offsets = torch.randn(2, 1, 1, 4), torch.tensor([0, 1, 2])
    rotate, t = layers.fused_apply_rotary_pos_emb_thd, _randn(2, 2, 4, dtype=dtype)
    return lambda t: rotate(t, offsets.to(t.device), angles.to(t.device)), [t]


def _image_rotary(dtype):
    tables, rotate = torch.randn(4, 1, 3, 1, 2), layers.fused_apply_rotary_pos_emb_2d
    return lambda t: rotate(t, 2, 3, *tables.to(t.device)), [_randn(2, 6, 2, 4, dtype=dtype)]


def _cross_entropy(dtype):
    labels, loss = torch.tensor([4, 1]), layers.SoftmaxCrossEntropyLoss.apply
    return lambda x: loss(x, labels.to(x.device), 0.1, 1), [_randn(2, 5, dtype=dtype)]


def _dense(dtype, activation):
    inputs = [_randn(2, 3, dtype=dtype), _randn(4, 3, dtype=dtype), _randn(4, dtype=dtype)]
    return lambda x, w, b: layers.fused_dense(x, w, b, activation), inputs


def _joined(results):
    return torch.cat([result.flatten() for result in results])


def _add_norm(dtype, centered):
    inputs = [_randn(2, 3, 5, dtype=dtype), _randn(2, 3, 5, dtype=dtype), _randn(5, dtype=dtype)]
    if centered:
        inputs.append(_randn(5, dtype=dtype))
        return lambda *x: _joined(layers.fused_add_layer_norm(*x, 1e-3)), inputs
    return lambda *x: _joined(layers.fused_add_rms_norm(*x, 1e-3, offset=1.0)), inputs


def _rotary_qk(dtype):
    tables = torch.randn(2, 2, 3, 4)
    inputs = [_randn(2, 2, 3, 6, dtype=dtype), _randn(2, 1, 3, 6, dtype=dtype)]
    return lambda q, k: _joined(layers.apply_rotary_pos_emb(q, k, *tables.to(q.device))), inputs


def _head_loss(dtype, reduction):
    labels = torch.tensor([[4, 1, 0], [1, 3, 2]])
    inputs = [_randn(2, 3, 4, dtype=dtype), _randn(5, 4, dtype=dtype), _randn(5, dtype=dtype)]
    options = dict(ignore_index=1, label_smoothing=0.1, softcap=4.0, z_loss=0.01, logit_scale=0.5)

    def loss(x, w, b):
        return layers.linear_cross_entropy(
            x, w, labels.to(x.device), b, reduction=reduction, chunk_size=3, **options
        )

    return loss, inputs


def _log_probs(dtype):
    labels = torch.tensor([[4, 1, 0], [1, 3, 2]])
    inputs = [_randn(2, 3, 4, dtype=dtype), _randn(5, 4, dtype=dtype), _randn(5, dtype=dtype)]
    options = dict(ignore_index=1, temperature=0.7, softcap=4.0, entropy=True, chunk_size=3)

    def scores(x, w, b):
        return _joined(layers.linear_log_probs(x, w, labels.to(x.device), b, **options)[:2])

    return scores, inputs


def _experts(dtype):
    index = torch.tensor([[2, 0], [0, 2], [3, 0]])
    inputs = [_randn(*shape, dtype=dtype) for shape in ([3, 4], [3, 2], [4, 8, 4], [4, 4, 4])]
    for weight in inputs[2:]:
        weight.detach().div_(2)
    return lambda x, w, a, b: layers.experts(x, index.to(x.device), w, a, b), inputs


def _focal_loss(dtype):
    labels, loss = torch.tensor([[2, -1], [-2, 0]]), layers.focal_loss
    return lambda x: loss(x, labels.to(x.device), 2.0, 3, 0.3, 1.5, 0.1), [
        _randn(2, 2, 4, dtype=dtype)
    ]


def _transducer_loss(dtype, packed):
    integers = [torch.tensor(x) for x in ([[2, 0], [0, 0]], [2, 3], [2, 0], [6, 9])]

    def loss(x):
        labels, f_len, y_len, offsets = (each.to(x.device) for each in integers)
        return layers.transducer_loss(x, labels, f_len, y_len, 1, offsets if packed else None, 3)

    return loss, [_randn(*([9] if packed else [2, 3, 3]), 3, dtype=dtype)]


def _group_norm(dtype, channel_dim):
    def norm(x, w, b):
        return layers.fused_group_norm(x.movedim(channel_dim, 1), 2, w, b, 1e-3, "silu")

    return norm, [_randn(*shape, dtype=dtype) for shape in ([2, 4, 4], [4], [4])]


SAMPLES = {
    "layer_norm": _layer_norm,
    "efficient_layer_norm": lambda dtype: _layer_norm(dtype, True),
    "rms_norm": _rms_norm,
    "efficient_rms_norm": lambda dtype: _rms_norm(dtype, True),
    "softmax": _softmax,
    "rotary": _rotary,
    "packed_rotary": _packed_rotary,
    "image_rotary": _image_rotary,
    "cross_entropy": _cross_entropy,
    "relu": lambda dtype: _dense(dtype, "relu"),
    "sigmoid": lambda dtype: _dense(dtype, "sigmoid"),
    "gelu": lambda dtype: _dense(dtype, "gelu"),
    "add_rms_norm": lambda dtype: _add_norm(dtype, False),
    "add_layer_norm": lambda dtype: _add_norm(dtype, True),
    "rotary_qk": _rotary_qk,
    "swiglu": lambda dtype: (layers.swiglu, [_randn(2, 3, 4, dtype=dtype) for _ in range(2)]),
    "geglu_of_halves": lambda dtype: (layers.geglu, [_randn(2, 3, 6, dtype=dtype)]),
    "mean_head_loss": lambda dtype: _head_loss(dtype, "mean"),
    "unreduced_head_loss": lambda dtype: _head_loss(dtype, "none"),
    "log_probs": _log_probs,
    "experts": _experts,
    "focal_loss": _focal_loss,
    "transducer_loss": lambda dtype: _transducer_loss(dtype, False),
    "packed_transducer_loss": lambda dtype: _transducer_loss(dtype, True),
    "group_norm": lambda dtype: _group_norm(dtype, 1),
    "channels_last_group_norm": lambda dtype: _group_norm(dtype, 2),
}
each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def all_samples():
    samples = [sample(torch.float32) for sample in SAMPLES.values()]
    counts = [len(inputs) for _, inputs in samples]

    def run(*inputs):
        results = []
        for (function, _), count in zip(samples, counts):
            results.append(function(*inputs[:count]).flatten())
            inputs = inputs[count:]
        return torch.cat(results)

    return run, [x for _, inputs in samples for x in inputs]


def result_and_gradients(function, inputs):
    y = function(*inputs)
    weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, torch.autograd.grad(y, inputs, weights)

"""The layers that are compositions of torch's ops, beside their formulas written out in torch."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import apex_adapt
from apex_adapt import layers
from apex_adapt._bench.timing import Trial, interleave, timed
from apex_adapt.compat import _rnn
from apex_adapt.compat._contrib import adam_swa, batch_norms, conv_bias_relu, openfold

from .results import Row


class Case(NamedTuple):
    ours: Callable[[], Tensor]
    stock: Callable[[], Tensor]
    leaves: Sequence[Tensor]


def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=apex_adapt.device(), requires_grad=True)


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=apex_adapt.device())


def both_passes(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Trial:
    dy = torch.randn_like(forward())
    return timed(lambda: torch.autograd.grad(forward(), leaves, dy))


def attend(q: Tensor, k: Tensor, v: Tensor, *added: Tensor, dropout: float = 0.0) -> Tensor:
    scores = q / math.sqrt(q.shape[-1]) @ k.mT
    return F.dropout(sum(added, scores).softmax(-1), dropout) @ v


def attention(dropout: float, encdec: bool) -> Case:
    kind = layers.EncdecMultiheadAttn if encdec else layers.SelfMultiheadAttn
    module, x = kind(512, 8, dropout).to(apex_adapt.device()), random(256, 4, 512)
    *weights, out = module.parameters()
    padding = random(4, 256) > 1
    hidden = torch.where(padding, -math.inf, 0)[:, None, None]

    def stock() -> Tensor:
        packed = [F.linear(x, weight).view(256, 4, 8, -1, 64) for weight in weights]
        q, k, v = (part.permute(1, 2, 0, 3) for each in packed for part in each.unbind(3))
        heads = attend(q, k, v, hidden, dropout=dropout)
        return F.linear(heads.permute(2, 0, 1, 3).flatten(2), out)

    return Case(lambda: module(x, x, x, padding)[0], stock, [x, *weights, out])


def masked_softmax() -> Case:
    x, mask = random(32, 256, 256), random(4, 256) > 1
    hidden = mask.repeat_interleave(8, 0)[:, None]
    return Case(
        lambda: layers.fast_mask_softmax_dropout_func(True, 8, x, mask, False, 0.1),
        lambda: F.dropout(x.masked_fill(hidden, -math.inf).softmax(-1), 0.1),
        [x],
    )


def packed_attention() -> Case:
    lengths = [384, 120, 512, 250, 64, 300]
    qkv, offsets = random(sum(lengths), 3, 8, 64), integers([0, *accumulate(lengths)])

    def stock() -> Tensor:
        sequences = (x.permute(1, 2, 0, 3) for x in qkv.split(lengths))
        return torch.cat([attend(*x).transpose(0, 1) for x in sequences])

    return Case(lambda: layers.packed_attention(qkv, offsets, 512), stock, [qkv])


def openfold_attention(biased: bool) -> Case:
    q, k, v = (random(1, 16, 4, 256, 32) for _ in range(3))
    mask, bias = (random(1, 16, 1, 1, 256) < 1).float(), [random(1, 1, 4, 256, 256)][:biased]
    return Case(
        lambda: openfold.AttnTri(q, k, v, mask, bias[0] if biased else None),
        lambda: attend(q, k, v, (mask - 1) * 1e9, *bias),
        [q, k, v, *bias],
    )


def openfold_norm() -> Case:
    x, weight, bias = random(256, 256, 128), random(128), random(128)
    return Case(
        lambda: openfold.LayerNormSmallShapeOptImpl.apply(x, (128,), weight, bias),
        lambda: F.layer_norm(x, (128,), weight, bias),
        [x, weight, bias],
    )


def joint(packed: bool) -> Case:
    f, g = random(4, 100, 256), random(4, 40, 256)
    f_len, g_len = integers([100, 80, 90, 60]), integers([40, 30, 20, 35])
    offsets, module = (f_len * g_len).cumsum(0), layers.TransducerJoint(packed, relu=True)
    frames, states, total = integers(range(100)), integers(range(40)), int(offsets[-1])

    def stock() -> Tensor:
        h = (f[:, :, None] + g[:, None]).relu()
        inside = (frames < f_len[:, None])[:, :, None] & (states < g_len[:, None])[:, None]
        return h[inside] if packed else h.masked_fill(~inside[..., None], -1)

    return Case(lambda: module(f, g, f_len, g_len, offsets, total), stock, [f, g])


def index_mul() -> Case:
    table, rows = random(2000, 128), random(50_000, 128)
    index = torch.randint(2000, (50_000,), device=table.device)
    return Case(
        lambda: layers.index_mul_2d(table, rows, index), lambda: table[index] * rows, [table, rows]
    )


def convolution(frozen: bool) -> Case:
    x, weight, bias = random(4, 64, 56, 56), random(64, 64, 3, 3), random(1, 64, 1, 1)
    scale, shift = random(2, 1, 64, 1, 1).detach()
    if frozen:
        return Case(
            lambda: conv_bias_relu.ConvFrozenScaleBiasReLU(x, weight, scale, shift, 1, 1),
            lambda: (F.conv2d(x, weight, padding=1) * scale + shift).relu(),
            [x, weight],
        )
    return Case(
        lambda: conv_bias_relu.ConvBiasReLU(x, weight, bias, 1, 1),
        lambda: (F.conv2d(x, weight, padding=1) + bias).relu(),
        [x, weight, bias],
    )


def bottleneck() -> Case:
    block, x = layers.Bottleneck(256, 64, 256).to(apex_adapt.device()), random(2, 256, 56, 56)

    def stage(x: Tensor, conv: nn.Module, norm: layers.FrozenBatchNorm2d) -> Tensor:
        scale, bias = norm.get_scale_bias()
        return conv(x) * scale + bias

    def stock() -> Tensor:
        y = stage(stage(x, block.conv1, block.bn1).relu(), block.conv2, block.bn2).relu()
        return (stage(y, block.conv3, block.bn3) + x).relu()

    return Case(lambda: block(x), stock, [x, *block.w_conv])


def group_batch_norm() -> Case:
    x, z = random(8, 56, 56, 64), random(8, 56, 56, 64)
    ours, plain = (
        batch_norms.BatchNorm2d_NHWC(64, True).to(x.device),
        nn.BatchNorm2d(64).to(x.device),
    )
    plain.weight, plain.bias = ours.weight, ours.bias
    return Case(
        lambda: ours(x, z),
        lambda: (plain(x.movedim(3, 1)).movedim(1, 3) + z).relu(),
        [x, z, *ours.parameters()],
    )


def mlstm() -> Case:
    x = random(32, 16, 256)
    stack = _rnn.mLSTM(256, 256, 1, bias=False).to(x.device)
    w_ih, w_hh, w_mih, w_mhh = stack.parameters()

    def ours() -> Tensor:
        stack.reset_hidden(16)  # type: ignore[operator]
        return stack(x)[0]

    def stock() -> Tensor:
        h = c = x.new_zeros(16, 256)
        outputs = []
        for step in x:
            product = F.linear(step, w_mih) * F.linear(h, w_mhh)
            h, c = torch.lstm_cell(step, (product, c), w_ih, w_hh)
            outputs.append(h)
        return torch.stack(outputs)

    return Case(ours, stock, [x, *stack.parameters()])


def adam_swa_steps() -> dict[str, Trial]:
    masters, averages = ([random(256, 256).detach() for _ in range(100)] for _ in range(2))
    copies = [x.bfloat16() for x in masters]
    for copy in copies:
        copy.grad = torch.randn_like(copy)
    ours = adam_swa.FusedAdamSWA(masters, copies, averages, 0.999)
    adam = torch.optim.Adam(masters, foreach=True)

    def stock() -> None:
        for master, copy in zip(masters, copies):
            master.grad = copy.grad.float().mul_(0.5)  # type: ignore[union-attr]
        adam.step()
        torch._foreach_copy_(copies, masters)
        torch._foreach_lerp_(averages, masters, 0.001)

    return {"ours": timed(lambda: ours.step(grad_clip_scale=0.5)), "stock": timed(stock)}


CASES: dict[str, Callable[[], Case]] = {
    "SelfMultiheadAttn, [256, 4, 512]": lambda: attention(0.0, encdec=False),
    "SelfMultiheadAttn with dropout": lambda: attention(0.1, encdec=False),
    "EncdecMultiheadAttn": lambda: attention(0.0, encdec=True),
    "Masked softmax with dropout, [32, 256, 256]": masked_softmax,
    "fmha, 6 sequences of 64 to 512": packed_attention,
    "OpenFold's attention, [16, 4, 256, 32]": lambda: openfold_attention(biased=False),
    "OpenFold's attention with a learned bias": lambda: openfold_attention(biased=True),
    "OpenFold's LayerNorm, [256, 256, 128]": openfold_norm,
    "TransducerJoint, [4, 100, 40, 256]": lambda: joint(packed=False),
    "TransducerJoint, packed": lambda: joint(packed=True),
    "index_mul_2d, [50000, 128]": index_mul,
    "ConvBiasReLU, [4, 64, 56, 56]": lambda: convolution(frozen=False),
    "ConvFrozenScaleBiasReLU": lambda: convolution(frozen=True),
    "Bottleneck, [2, 256, 56, 56]": bottleneck,
    "BatchNorm2d_NHWC with a sum and a ReLU, [8, 56, 56, 64]": group_batch_norm,
    "mLSTM, [32, 16, 256]": mlstm,
}


def compared(name: str, trials: dict[str, Trial], rounds: int = 11) -> Row:
    seconds = interleave(trials, rounds)
    times = {"Ours (ms)": 1e3 * seconds["ours"], "Peer (ms)": 1e3 * seconds["stock"]}
    return Row(name, {**times, "Speed-up": seconds["stock"] / seconds["ours"]})


def compositions() -> Iterator[Row]:
    """Layers that are compositions of torch's ops.

    Forward plus backward in fp32, beside the same formula written out in eager torch, and one step
    of `FusedAdamSWA` beside torch's foreach Adam. Medians of interleaved runs.
    """
    for name, build in CASES.items():
        ours, stock, leaves = build()
        yield compared(
            name, {"ours": both_passes(ours, leaves), "stock": both_passes(stock, leaves)}
        )
    yield compared("FusedAdamSWA, 100 tensors of [256, 256]", adam_swa_steps())

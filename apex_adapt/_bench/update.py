"""The update alone: everything from the end of backward to the end of `zero_grad`."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from ..dispatch import device
from ..dispatch._runtime import runtime
from .contenders import Ours, Stock
from .rows import Row
from .timing import Trial, interleave, now

Shapes = Sequence[Sequence[int]]

VARIANTS: dict[str, dict[str, Any]] = {
    "Default": {},
    "combine_grad": {"combine_grad": True},
    "With torch's clip": {"clips_with_torch": True},
}


def gpt2_shapes(layers: int, width: int = 768) -> Shapes:
    norm = [(width,), (width,)]
    block: list[Sequence[int]] = [*norm, *norm]
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *block * layers, *norm]


DISTILGPT2 = gpt2_shapes(layers=6)
SMALL_TENSORS = [(512,)] * 2000


def parameters(shapes: Shapes) -> nn.Module:
    return nn.ParameterList(torch.randn(*shape, device=device()) for shape in shapes)


def update_trial(contender: Ours | Stock) -> Trial:
    """Backward is replaced by fresh random gradients, as autograd would leave them."""
    params = list(contender.model.parameters())
    templates = [torch.randn_like(param) for param in params]
    loss = torch.ones((), device=device())
    start = 0.0

    def backward(_: Tensor) -> None:
        nonlocal start
        for param, template in zip(params, templates):
            param._grad = template.clone() if param._grad is None else param._grad.add_(template)
        start = now()

    def trial() -> float:
        contender.update(loss, backward)
        return now() - start

    return trial


def against_stock(shapes: Shapes, rounds: int) -> Iterator[Row]:
    for level in ("O1", "O2"):
        trials = {"stock": update_trial(Stock(parameters(shapes), level))}
        for variant, options in VARIANTS.items():
            trials[variant] = update_trial(Ours(parameters(shapes), level, **options))
        times = interleave(trials, rounds)
        ratios = {f"{variant} (x)": times["stock"] / times[variant] for variant in VARIANTS}
        yield Row(level, {"Stock (ms)": times["stock"] * 1e3, **ratios})


def large() -> Iterator[Row]:
    """The update on distilgpt2's shapes.

    Unscale, clip, AdamW and `zero_grad` for 82M parameters, in fp16. Stock is `GradScaler`,
    `clip_grad_norm_` and `AdamW(fused=True)`; at O2 it has fp32 master copies with preallocated
    gradients and `_foreach_copy_`. Ours has the fused clip, or in the last column `clip_grad_norm_`
    on the model's parameters. The update is bound by memory, so the ratios follow the bytes.
    """
    return against_stock(DISTILGPT2, rounds=15)


def small() -> Iterator[Row]:
    """The update on 2,000 tensors of 512 elements.

    As on distilgpt2's shapes. Here the update is bound by reading each tensor's address and
    version, so it is slower where Python has to walk the lists of tensors.
    """
    return against_stock(SMALL_TENSORS, rounds=60)


def narrow() -> Iterator[Row]:
    """The update with each storage.

    Unscale, clip, AdamW and `zero_grad` at O2, on distilgpt2's shapes, beside stock PyTorch at O2.
    The bytes are those of the weights, gradients, masters and moments, as the step begins.
    """
    dtypes = {"bf16": torch.bfloat16} if runtime().profile.supports_bfloat16 else {}
    for name, dtype in {**dtypes, "fp16": torch.float16}.items():
        contenders: dict[str, Ours | Stock] = {"stock": Stock(parameters(DISTILGPT2), "O2", dtype)}
        for storage in ("fp32", "16bit", "8bit"):
            contenders[storage] = Ours(parameters(DISTILGPT2), "O2", storage, half_dtype=dtype)
        times = interleave({key: update_trial(each) for key, each in contenders.items()}, rounds=15)
        for key, contender in contenders.items():
            figures = {
                "Update (ms)": times[key] * 1e3,
                "Speed (x)": times["stock"] / times[key],
                "Bytes per parameter": _bytes_per_parameter(contender),
            }
            yield Row(f"{name}, " + ("stock" if key == "stock" else f'storage="{key}"'), figures)


def _bytes_per_parameter(contender: Ours | Stock) -> float:
    weights, optimizer = list(contender.model.parameters()), contender.optimizer
    held: dict[int, int] = {}

    def count(*_: object) -> None:
        params = [*weights, *(x for group in optimizer.param_groups for x in group["params"])]
        state = [x for entry in optimizer.state.values() for x in entry.values()]
        # To read `.grad` would make an fp32 copy of a gradient that is still to be unscaled.
        gradients = getattr(optimizer, "_gradients", None)
        grads = gradients.own.read()[0].tensors if gradients else [x._grad for x in params]
        tensors = [*params, *grads, *state]
        held.update((x.data_ptr(), x.nbytes) for x in tensors)

    with optimizer.register_step_pre_hook(count):
        update_trial(contender)()
    return sum(held.values()) / sum(weight.numel() for weight in weights)

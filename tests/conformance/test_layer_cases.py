import pytest
import torch

import apex_adapt
from apex_adapt import conformance
from apex_adapt.dispatch._layer_contract import implementation, layer_ops
from apex_adapt.dispatch._registry import load_backend

CASES = conformance.cases()
CPU = load_backend("cpu")


@pytest.mark.parametrize(
    ("method", "argument", "spoil"),
    [
        ("norm", "eps", lambda eps: eps / 2),
        ("norm", "bias", lambda bias: None),
        ("norm", "dtype", lambda dtype: torch.float32),
        ("norm_backward", "centered", lambda centered: False),
        ("norm_backward", "from_output", lambda from_output: False),
        ("softmax", "mask", lambda mask: mask if mask is None else mask[:1].expand_as(mask)),
        ("softmax", "causal", lambda causal: False),
        ("softmax_backward", "scale", lambda scale: 1.0),
        (
            "rotary",
            "offsets",
            lambda offsets: (
                offsets if offsets is None else torch.cat([offsets[:1], offsets[3:], offsets[-1:]])
            ),
        ),
        ("rotary", "parts", lambda parts: 1),
        ("rotary", "batch_first", lambda batch_first: False),
        ("rotary", "backward", lambda backward: False),
        ("cross_entropy", "smoothing", lambda smoothing: 0.0),
        ("cross_entropy_backward", "smoothing", lambda smoothing: 0.0),
        ("cross_entropy_backward", "padding_idx", lambda padding_idx: -100),
        ("bias_act_backward", "bias", torch.zeros_like),
        ("weight_grad", "out", torch.clone),
        ("add_norm", "residual", torch.zeros_like),
        ("add_norm_backward", "dsum", lambda dsum: None),
        ("rotary_qk", "cos", lambda cos: cos[:1].expand_as(cos).contiguous()),
        ("rotary_qk", "tokens_first", lambda tokens_first: True),
        ("gated", "activation", lambda name: name.replace("exact_", "")),
        ("gated_backward", "activation", lambda name: name.replace("exact_", "")),
        ("logit_loss", "softcap", lambda softcap: 0.0),
        ("logit_loss", "z_loss", lambda z_loss: 0.0),
        ("logit_loss", "scale", lambda scale: 1.0),
        ("head_loss", "smoothing", lambda smoothing: 0.0),
        ("head_loss_backward", "dloss", torch.ones_like),
        ("log_probs", "softcap", lambda softcap: 0.0),
        ("log_probs_backward", "dentropy", torch.zeros_like),
        ("head_log_probs", "logit_dtype", lambda dtype: torch.bfloat16),
        ("head_log_probs_backward", "dlog_prob", torch.ones_like),
        ("grouped_matmul", "ends", lambda ends: ends[-1:].repeat(len(ends))),
        ("mixture", "activation", lambda name: name.replace("exact_", "")),
        ("mixture_backward", "weights", torch.ones_like),
        ("focal_loss", "smoothing", lambda smoothing: 0.0),
        ("focal_loss_backward", "gamma", lambda gamma: 2.0),
        ("transducer_loss", "blank", lambda blank: 0),
        ("transducer_loss_backward", "labels", torch.zeros_like),
        ("group_norm", "eps", lambda eps: eps / 2),
        ("group_norm_backward", "silu", lambda silu: False),
    ],
)
def test_the_suite_catches_an_argument_that_is_misread(method, argument, spoil, monkeypatch):
    op = layer_ops()[method]
    honest = implementation(CPU, op)

    def careless(*args):
        named = dict(zip(op.arguments, args))
        return honest(*{**named, argument: spoil(named[argument])}.values())

    monkeypatch.setitem(type(CPU)._layer_kernels, method, careless)
    apex_adapt.use_profile("cpu")
    with pytest.raises(AssertionError):
        [case.run() for case in CASES if case.name.startswith(method.replace("_backward", ""))]

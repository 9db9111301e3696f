from functools import partial

import pytest
from torch import ones, tensor

from apex_adapt import layers as L

X, T, TABLE = ones(2, 4), ones(3, 2, 1, 4), ones(3, 1, 1, 4)
IMAGE, ROWS = ones(1, 6, 1, 4), ones(1, 3, 1, 2)
LABELS, PADDING = tensor([0, 1]), L.AttnMaskType.padding
rope, cached = L.fused_apply_rotary_pos_emb, L.fused_apply_rotary_pos_emb_cached
packed, by_patch = L.fused_apply_rotary_pos_emb_thd, L.fused_apply_rotary_pos_emb_2d
softmax, loss = L.scaled_masked_softmax, L.softmax_cross_entropy
module, head, rope_qk = L.FusedScaleMaskSoftmax, L.linear_cross_entropy, L.apply_rotary_pos_emb
SIX, LONG_TABLE, COS = ones(6, 1, 4), ones(8, 1, 1, 4), ones(1, 4)

REFUSALS = {
    TypeError: [
        (L.fused_layer_norm, X.long(), 4, "input must be a float32.*int64"),
        (L.fused_rms_norm_affine, X, [1.0] * 4, 4, "weight must be .*list"),
        (softmax, T, T, 1.0, "mask is torch.float32; it must be bool"),
        (rope, T, TABLE.bfloat16(), "too coarse for an angle"),
        (packed, T[0], tensor([0.0, 2]), TABLE, "cu_seqlens must be int32"),
        (loss, X, LABELS.int(), "labels must be int64"),
        (loss, X, LABELS.numpy(), "in a tensor, not ndarray"),
        (packed, T[0], [0, 2], TABLE, "in a tensor, not list"),
        (softmax, T, [True], 1.0, "mask is list"),
        (L.fused_dense, X, X, LABELS, "bias must be a float32"),
        (L.MLP, [2, 3], True, "tanh", "activation is 'tanh'"),
        (L.wgrad_gemm_accum_fp32, X.half(), X.half(), ones(4, 4).half(), "d_weight torch.float32"),
        (L.wgrad_gemm_accum_fp16, X.half(), X, ones(4, 4).half(), "d_output must be torch.float16"),
        (head, X, X, LABELS.int(), "labels must be int64 indices"),
        (head, X.long(), X, LABELS, "hidden must be a float32"),
        (partial(L.FusedLinearCrossEntropy, smoothing=0.1), 2, 2, "keyword argument 'smoothing'"),
        (L.swiglu, X, X.half(), "gate and up must have one dtype"),
        (L.swiglu, X.to_sparse(), r"pass gate.to_dense\(\)"),
        (rope_qk, T, T.half(), COS, COS, "q and k must have one dtype"),
        (L.fuse_layers, [], "takes an nn.Module"),
    ],
    RuntimeError: [
        (L.FusedLayerNorm(5), X, r"\(2, 4\), which does not end in normalized_shape \(5,\)"),
        (L.fused_rms_norm, X, (1, 2, 4), "does not end in"),
        (L.fused_layer_norm_affine, X, X[0], X[:1], 4, r"bias has shape \(1, 4\)"),
        (partial(L.MixedFusedLayerNorm, elementwise_affine=False), 4, "use FusedLayerNorm"),
        (module, True, True, PADDING, True, None, True, None, "both set"),
        (module, True, False, PADDING, True, None, False, 2.0, "needs softmax_in_fp32"),
    ],
    ValueError: [
        (L.fused_layer_norm, X[:, :0], 0, "no element to normalize"),
        (L.fused_layer_norm, X, 4, -1e-5, "eps must not be negative"),
        (L.fused_rms_norm_affine, X, X[0].to("meta"), 4, "weight is on meta and the input on cpu"),
        (softmax, T[0], None, 1.0, r"must be \[batch, heads, queries, keys\]"),
        (softmax, T, T[:2] > 0, 1.0, r"mask has shape \(2, 2, 1, 4\)"),
        (softmax, T, T[0] > 0, 1.0, r"mask has shape \(2, 1, 4\)"),
        (softmax, T, None, ones((), requires_grad=True), "scale gets no gradient"),
        (module, True, False, "causal", True, None, True, None, "attn_mask_type is 'causal'"),
        (module(False, False, PADDING, True, None, True, None), T, T, "needs a mask_func"),
        (rope, T, TABLE[:2], "3 or more positions"),
        (rope, T, TABLE[..., :3], "an even number of channels"),
        (rope, T[..., :2], TABLE, "from 2 to 2"),
        (rope, T, T, r"freqs has shape \(3, 2, 1, 4\)"),
        (rope, T, TABLE.clone().requires_grad_(), r"freqs.detach\(\)"),
        (cached, T, TABLE, TABLE.half(), "one dtype and shape"),
        (packed, T, tensor([0, 3]), TABLE, r"t must be \[tokens, heads, channels\]"),
        (by_patch, IMAGE, 2, 2, *[ROWS] * 4, "6 patches"),
        (by_patch, IMAGE, 1, 6, *[ROWS] * 4, r"cos_w .* \[1, 6 or more, 1, 2\]"),
        (by_patch, IMAGE[..., :2], 2, 3, *[ROWS] * 4, "multiple of 4"),
        (loss, T, LABELS, r"logits must be \[rows, classes\]"),
        (loss, X, LABELS[:1], "one label per row"),
        (loss, X, LABELS, 1.5, "smoothing must be from 0 to 1"),
        (L.fused_bias_activation, X, X[0, :3], "relu", r"bias has shape \(3,\)"),
        (L.fused_bias_activation, X, X[0], "swish", "use one of relu, sigmoid, gelu"),
        (L.FusedDense(3, 2), X, r"weight has shape \(2, 3\)"),
        (L.fused_dense, X, X, X[0], "weight has 2 rows"),
        (L.MLP, [4], "needs the input's size and a layer's"),
        (L.wgrad_gemm_accum_fp32, X, X[:1], ones(4, 4), "as many rows"),
        (L.wgrad_gemm_accum_fp32, X, X, ones(4, 3), r"\(4, 3\)"),
        (head, X, X[:, :3], LABELS, r"weight has shape \(2, 3\).* of hidden"),
        (head, X, X, LABELS[None], r"labels have shape \(1, 2\)"),
        (head, X, X[:0], LABELS, "there is no class"),
        (partial(head, reduction="avg"), X, X, LABELS, "reduction is 'avg'"),
        (partial(head, label_smoothing=2), X, X, LABELS, "label_smoothing must be from 0 to 1"),
        (partial(head, softcap=0), X, X, LABELS, "softcap must be a positive"),
        (partial(head, z_loss=-1), X, X, LABELS, "z_loss must be 0 or"),
        (partial(head, logit_scale=ones(())), X, X, LABELS, "and not a tensor"),
        (partial(L.FusedLinearCrossEntropy, chunk_size=0), 2, 2, "chunk_size must be a positive"),
        (L.swiglu, X[:, :3], "must be even"),
        (L.swiglu, X, X[0], "gate and up must have one shape"),
        (partial(L.geglu, approximate="erf"), X, "approximate is 'erf'"),
        (L.fused_add_rms_norm, X, X[0], None, "input and residual must have one shape"),
        (partial(L.fused_rms_norm_affine, offset=1), X, None, 4, "no weight to add it to"),
        (partial(L.FusedRMSNorm, offset=1), 4, 1e-5, False, "without elementwise_affine"),
        (rope_qk, T, T[:2], COS, COS, "differ only in their heads"),
        (rope_qk, T, T, X, X, r"must be \[3 or 1, 1, an even"),
        (rope_qk, T, T, COS, COS, 0, "unsqueeze_dim is where the heads are"),
        (packed, SIX, tensor([]).long(), LONG_TABLE, "cu_seqlens is empty"),
        (packed, SIX, tensor([2, 4]), LONG_TABLE, "rise from 0 to the 6 tokens, but entry 0 is 2"),
        (packed, SIX, tensor([0, 4]).int(), LONG_TABLE, "entry 1 is 4"),
        (packed, SIX, tensor([0, 7]), LONG_TABLE, "entry 1 is 7"),
        (packed, SIX, tensor([0, 4, 2, 6]), LONG_TABLE, "entry 2 is 2"),
        (packed, SIX, tensor([0, 2**32 + 2, 6]), LONG_TABLE, "entry 2 is 6"),
    ],
    IndexError: [
        (head, X, X, tensor([-100, 2]), "label 2 is out of range for 2 classes"),
        (head, X, X, tensor([-1, 0]), "label -1 is out of range for 2"),
        (loss, X, tensor([0, 4]), "label 4 is out of range for 4 classes"),
        (loss, X, tensor([-1, 0]), "label -1 is out of range"),
        (loss, X, tensor([2**40, 0]), f"label {2**40} is out of range"),
        (packed, ones(5, 1, 4), tensor([0, 1, 5]), TABLE, "position 3 is out of range for 3 rows"),
    ],
}
CASES = [(error, case) for error, cases in REFUSALS.items() for case in cases]


@pytest.mark.parametrize(("error", "case"), CASES, ids=[case[-1] for _, case in CASES])
def test_bad_input_gets_an_error_that_names_it(error, case, each_backend):
    function, *arguments, message = case
    with pytest.raises(error, match=message):
        function(*arguments)

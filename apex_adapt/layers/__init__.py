"""Fused layers for every device, under apex's names. See docs/layers.md."""

from ._add_norm import fused_add_layer_norm, fused_add_rms_norm
from ._attention import EncdecMultiheadAttn, SelfMultiheadAttn, fast_mask_softmax_dropout_func
from ._bias_act import fused_bias_activation
from ._bottleneck import Bottleneck, FrozenBatchNorm2d, SpatialBottleneck
from ._cross_entropy import SoftmaxCrossEntropyLoss, softmax_cross_entropy
from ._dense import MLP, FusedDense, FusedDenseGeluDense, fused_dense
from ._experts import experts
from ._focal_loss import focal_loss
from ._fuse import FusionReport, fuse_layers, unfuse_layers
from ._gated import geglu, swiglu
from ._group_norm import GroupNorm, fused_group_norm
from ._index_mul import index_mul_2d
from ._linear_cross_entropy import FusedLinearCrossEntropy, linear_cross_entropy
from ._linear_log_probs import LogProbs, linear_log_probs
from ._norm import fused_layer_norm, fused_layer_norm_affine, fused_rms_norm, fused_rms_norm_affine
from ._norm_modules import (
    FastLayerNorm,
    FusedLayerNorm,
    FusedRMSNorm,
    MixedFusedLayerNorm,
    MixedFusedRMSNorm,
)
from ._packed_attention import packed_attention
from ._rotary import (
    fused_apply_rotary_pos_emb,
    fused_apply_rotary_pos_emb_2d,
    fused_apply_rotary_pos_emb_cached,
    fused_apply_rotary_pos_emb_thd,
)
from ._rotary_qk import apply_rotary_pos_emb
from ._softmax import (
    AttnMaskType,
    FusedScaleMaskSoftmax,
    GenericFusedScaleMaskSoftmax,
    scaled_masked_softmax,
    scaled_softmax,
    scaled_upper_triang_masked_softmax,
)
from ._transducer_joint import TransducerJoint
from ._transducer_loss import TransducerLoss, transducer_loss
from ._weight_grad import wgrad_gemm_accum_fp16, wgrad_gemm_accum_fp32

# apex has these apart; here each function takes any mix of dtypes, and any size.
mixed_dtype_fused_layer_norm_affine = fused_layer_norm_affine
mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine
generic_scaled_masked_softmax = scaled_masked_softmax

__all__ = [
    "MLP",
    "AttnMaskType",
    "Bottleneck",
    "EncdecMultiheadAttn",
    "FastLayerNorm",
    "FrozenBatchNorm2d",
    "FusedDense",
    "FusedDenseGeluDense",
    "FusedLayerNorm",
    "FusedLinearCrossEntropy",
    "FusedRMSNorm",
    "FusedScaleMaskSoftmax",
    "FusionReport",
    "GenericFusedScaleMaskSoftmax",
    "GroupNorm",
    "LogProbs",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "SelfMultiheadAttn",
    "SoftmaxCrossEntropyLoss",
    "SpatialBottleneck",
    "TransducerJoint",
    "TransducerLoss",
    "apply_rotary_pos_emb",
    "experts",
    "fast_mask_softmax_dropout_func",
    "focal_loss",
    "fuse_layers",
    "fused_add_layer_norm",
    "fused_add_rms_norm",
    "fused_apply_rotary_pos_emb",
    "fused_apply_rotary_pos_emb_2d",
    "fused_apply_rotary_pos_emb_cached",
    "fused_apply_rotary_pos_emb_thd",
    "fused_bias_activation",
    "fused_dense",
    "fused_group_norm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "geglu",
    "generic_scaled_masked_softmax",
    "index_mul_2d",
    "linear_cross_entropy",
    "linear_log_probs",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "packed_attention",
    "scaled_masked_softmax",
    "scaled_softmax",
    "scaled_upper_triang_masked_softmax",
    "softmax_cross_entropy",
    "swiglu",
    "transducer_loss",
    "unfuse_layers",
    "wgrad_gemm_accum_fp16",
    "wgrad_gemm_accum_fp32",
]

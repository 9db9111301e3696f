"""Which aten ops O1 runs in which precision. The lists are the same on every device.

They are CUDA autocast's, joined with the ops that CPU autocast widens, and with a few that apex
kept in fp32. An op that is on no list follows its inputs.
"""

from __future__ import annotations

_HALF = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear
    matmul mm mv prelu scaled_dot_product_attention _grouped_mm
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
"""

_FLOAT = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh softplus tan
    cumprod cumsum logsumexp prod std sum var log_softmax softmax
    group_norm layer_norm native_layer_norm rms_norm
    cdist cosine_similarity dist frobenius_norm linalg_matrix_norm linalg_vector_norm norm
    nuclear_norm pdist renorm

    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
    ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss
    soft_margin_loss triplet_margin_loss

    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
    adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d fractional_max_pool2d fractional_max_pool3d
    max_pool3d max_unpool2d max_unpool3d grid_sampler reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d replication_pad3d

    cholesky cholesky_inverse cholesky_solve geqrf inverse linalg_cholesky linalg_cholesky_ex
    linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_householder_product
    linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank linalg_qr linalg_solve linalg_svd
    linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve orgqr ormqr pinverse qr svd trace
    triangular_solve
    fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2
    fft_irfftn fft_rfft fft_rfft2 fft_rfftn polar stft view_as_complex
    fake_quantize_per_tensor_affine nanquantile quantile _sparse_mm _sparse_addmm
"""

_PROMOTE = """
    addcdiv addcmul atan2 bilinear cross dot index_copy index_put scatter_add tensordot vdot
"""

HALF = _HALF.split()

RULES = {
    **dict.fromkeys(HALF, "half"),
    **dict.fromkeys(_FLOAT.split(), "float"),
    **dict.fromkeys(_PROMOTE.split(), "promote"),
}

RECURRENT = dict.fromkeys(["gru", "lstm", "rnn_relu", "rnn_tanh"], "half")
"""Cast here unless the device's autocast does it further down, where it keeps cuDNN's layout."""

DISPUTED = frozenset(["binary_cross_entropy", "grid_sampler"])
"""Some device's autocast has a rule for these that is not ours, so ours must replace it."""

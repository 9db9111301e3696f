"""The map from apex's import paths to our objects. docs/migration.md is tested against it."""

from __future__ import annotations

from . import _transformer_map

VERSION = "0.1+adapt"
"""That of the `apex` distribution."""

_CASTS = """
    half_function float_function promote_function
    register_half_function register_float_function register_promote_function
"""
_LIST_NAMES = "MODULE FP16_FUNCS FP32_FUNCS CASTS SEQUENCE_CASTS BANNED_FUNCS"
_NORMS = "FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm"
_OPTIMIZERS = {
    "fused_adagrad": "FusedAdagrad",
    "fused_adam": "FusedAdam",
    "fused_lamb": "FusedLAMB",
    "fused_mixed_precision_lamb": "FusedMixedPrecisionLamb",
    "fused_novograd": "FusedNovoGrad",
    "fused_sgd": "FusedSGD",
    "lamb": "Lamb",
    "npu_fused_adadelta": "NpuFusedAdadelta",
    "npu_fused_adam": "NpuFusedAdam",
    "npu_fused_adamp": "NpuFusedAdamP",
    "npu_fused_adamw": "NpuFusedAdamW",
    "npu_fused_bert_adam": "NpuFusedBertAdam",
    "npu_fused_lamb": "NpuFusedLamb",
    "npu_fused_rmsprop": "NpuFusedRMSprop",
    "npu_fused_rmsprop_tf": "NpuFusedRMSpropTF",
    "npu_fused_sgd": "NpuFusedSGD",
}
_COMBINE = {
    "combine": """
        combine_npu get_aligned_storage_size get_part_combined_tensor is_combined_tensor_valid
    """
}
_DENSE = {
    "layers": """
        FusedDense FusedDenseGeluDense
        fused_dense_function=fused_dense dense_no_bias_function=fused_dense
    """,
    "compat._autograd": """
        FusedDenseFunc DenseNoBiasFunc FusedDenseGeluDenseFunc fused_dense_gelu_dense_function
    """,
}
_MLP = {"layers": "MLP", "compat._autograd": "MlpFunction mlp_function"}
_RNN = {"compat._rnn": "*"}
_CONV = {"compat._contrib.conv_bias_relu": "*"}
_BOTTLENECKS = "Bottleneck SpatialBottleneck"
_EXCHANGERS = {
    "parallel": "HaloExchangerAllGather HaloExchangerSendRecv",
    "compat._contrib.halos": "HaloExchangerNoComm HaloExchangerPeer",
}
_PEER_POOL = {"compat._contrib.peer_memory": "PeerMemoryPool"}
_TRANSDUCER = {"layers": "TransducerJoint TransducerLoss"}
_OPENFOLD = "compat._contrib.openfold"
_OPENFOLD_ATTENTION = "AttnBiasJIT AttnNoBiasJIT AttnTri CanSchTriMHA"

MODULES: dict[str, dict[str, str]] = {
    "amp_C": {"compat._multi_tensor": "*"},
    "apex": {"compat._warnings": "*"},
    "apex.RNN": _RNN,
    "apex.RNN.models": _RNN,
    "apex._autocast_utils": {
        "compat._autocast": "_cast_if_autocast_enabled=cast_if_autocast_enabled"
    },
    "apex.amp": {"amp": "*", "compat._handle": "init", "compat._private": "_amp_state"},
    "apex.amp._amp_state": {
        "amp": "master_params",
        "compat._private": "_amp_state maybe_print warn_or_err",
    },
    "apex.amp.amp": {"amp": _CASTS, "compat._handle": "init"},
    "apex.amp.frontend": {
        "amp": "initialize state_dict load_state_dict",
        "compat._opt_levels": "*",
    },
    "apex.amp.handle": {
        "amp": "scale_loss disable_casts",
        "compat._handle": "AmpHandle NoOpHandle",
    },
    "apex.amp.lists": {},
    "apex.amp.lists.functional_overrides": {"compat._lists:functional": _LIST_NAMES},
    "apex.amp.lists.tensor_overrides": {"compat._lists:methods": _LIST_NAMES},
    "apex.amp.lists.torch_overrides": {"compat._lists:functions": _LIST_NAMES},
    "apex.amp.opt": {"compat._handle": "OptimWrapper"},
    "apex.amp.scaler": {"compat._scaler": "LossScaler"},
    "apex.contrib": {},
    "apex.contrib.bottleneck": {"layers": _BOTTLENECKS, **_EXCHANGERS},
    "apex.contrib.bottleneck.bottleneck": {"layers": f"{_BOTTLENECKS} FrozenBatchNorm2d"},
    "apex.contrib.bottleneck.halo_exchangers": {
        **_EXCHANGERS,
        "compat._contrib.halos": "HaloExchanger HaloExchangerNoComm HaloExchangerPeer HaloPadder",
    },
    "apex.contrib.clip_grad": {"optimizers": "clip_grad_norm_"},
    "apex.contrib.clip_grad.clip_grad": {"optimizers": "clip_grad_norm_"},
    "apex.contrib.combine_tensors": _COMBINE,
    "apex.contrib.combine_tensors.combine_tensors": _COMBINE,
    "apex.contrib.conv_bias_relu": _CONV,
    "apex.contrib.conv_bias_relu.conv_bias_relu": _CONV,
    "apex.contrib.cudnn_gbn": {"compat._contrib.batch_norms": "GroupBatchNorm2d"},
    "apex.contrib.cudnn_gbn.batch_norm": {"compat._contrib.batch_norms": "GroupBatchNorm2d"},
    "apex.contrib.fmha": {"compat._contrib.fmha": "FMHAFun"},
    "apex.contrib.fmha.fmha": {"compat._contrib.fmha": "FMHA FMHAFun"},
    "apex.contrib.focal_loss": {},
    "apex.contrib.focal_loss.focal_loss": {"layers": "focal_loss", "compat._autograd": "FocalLoss"},
    "apex.contrib.gpu_direct_storage": {"compat._contrib.direct_storage": "GDSFile"},
    "apex.contrib.group_norm": {"layers": "GroupNorm"},
    "apex.contrib.group_norm.group_norm": {
        "layers": """
            GroupNorm cuda_group_norm_nhwc_one_pass=fused_group_norm
            cuda_group_norm_nhwc_two_pass=fused_group_norm cuda_group_norm_v2_nhwc=fused_group_norm
        """,
        "compat._autograd": "torch_group_norm",
        "compat._contrib.devices": "get_cc_and_sm_count",
    },
    "apex.contrib.groupbn": {"compat._contrib.batch_norms": "BatchNorm2d_NHWC"},
    "apex.contrib.groupbn.batch_norm": {"compat._contrib.batch_norms": "BatchNorm2d_NHWC"},
    "apex.contrib.index_mul_2d": {"layers": "index_mul_2d"},
    "apex.contrib.index_mul_2d.index_mul_2d": {"layers": "index_mul_2d"},
    "apex.contrib.layer_norm": {"layers": "FastLayerNorm"},
    "apex.contrib.layer_norm.layer_norm": {
        "layers": "FastLayerNorm",
        "compat._autograd": "FastLayerNormFN _fast_layer_norm",
    },
    "apex.contrib.multihead_attn": {
        "layers": "SelfMultiheadAttn EncdecMultiheadAttn fast_mask_softmax_dropout_func"
    },
    "apex.contrib.multihead_attn.encdec_multihead_attn": {"layers": "EncdecMultiheadAttn"},
    "apex.contrib.multihead_attn.mask_softmax_dropout_func": {
        "layers": "fast_mask_softmax_dropout_func"
    },
    "apex.contrib.multihead_attn.self_multihead_attn": {"layers": "SelfMultiheadAttn"},
    "apex.contrib.nccl_allocator": {"compat._contrib.nccl_allocator": "*"},
    "apex.contrib.nccl_allocator.nccl_allocator": {"compat._contrib.nccl_allocator": "*"},
    "apex.contrib.openfold_triton": {
        _OPENFOLD: f"""
            {_OPENFOLD_ATTENTION} LayerNormSmallShapeOptImpl
            sync_triton_auto_tune_cache_across_gpus _tuneable_triton_kernels
        """
    },
    "apex.contrib.openfold_triton._layer_norm_config_ampere": {
        _OPENFOLD: "_auto_tuned_config_ampere=_auto_tuned_config"
    },
    "apex.contrib.openfold_triton._layer_norm_config_hopper": {
        _OPENFOLD: "_auto_tuned_config_hopper=_auto_tuned_config"
    },
    "apex.contrib.openfold_triton.fused_adam_swa": {
        "compat._contrib.adam_swa": "FusedAdamSWA AdamMathType kApexAdam kApexAdamW kPyTorchAdam"
    },
    "apex.contrib.openfold_triton.layer_norm": {_OPENFOLD: "LayerNormSmallShapeOptImpl"},
    "apex.contrib.openfold_triton.mha": {
        _OPENFOLD: f"{_OPENFOLD_ATTENTION} enable disable is_enabled"
    },
    "apex.contrib.optimizers": {
        "optimizers": "FusedLAMB",
        "compat._deprecated": "FusedAdam FP16_Optimizer",
    },
    "apex.contrib.optimizers.distributed_fused_adam": {"parallel": "DistributedFusedAdam"},
    "apex.contrib.optimizers.distributed_fused_lamb": {"parallel": "DistributedFusedLAMB"},
    "apex.contrib.optimizers.fp16_optimizer": {"compat._deprecated": "FP16_Optimizer"},
    "apex.contrib.optimizers.fused_adam": {"compat._deprecated": "FusedAdam"},
    "apex.contrib.optimizers.fused_lamb": {"optimizers": "FusedLAMB"},
    "apex.contrib.optimizers.fused_sgd": {"compat._deprecated": "FusedSGD"},
    "apex.contrib.peer_memory": {"compat._contrib.halos": "PeerHaloExchanger1d", **_PEER_POOL},
    "apex.contrib.peer_memory.peer_halo_exchanger_1d": {
        "compat._contrib.halos": "PeerHaloExchanger1d"
    },
    "apex.contrib.peer_memory.peer_memory": _PEER_POOL,
    "apex.contrib.sparsity": {"sparsity": "ASP create_mask"},
    "apex.contrib.sparsity.asp": {"sparsity": "ASP"},
    "apex.contrib.sparsity.permutation_lib": {"compat._contrib.permutation": "Permutation"},
    "apex.contrib.sparsity.sparse_masklib": {"sparsity": "create_mask"},
    "apex.contrib.torchsched": {"compat._contrib.torchsched": "get_backend set_default_backend"},
    "apex.contrib.torchsched.backend": {"compat._contrib.torchsched": "get_backend"},
    "apex.contrib.torchsched.config": {"compat._contrib.torchsched:config": "*"},
    "apex.contrib.transducer": _TRANSDUCER,
    "apex.contrib.transducer.transducer": _TRANSDUCER,
    "apex.contrib.xentropy": {"layers": "SoftmaxCrossEntropyLoss"},
    "apex.contrib.xentropy.softmax_xentropy": {"layers": "SoftmaxCrossEntropyLoss"},
    "apex.fp16_utils": {
        "compat._fp16_models": "*",
        "compat._fp16_optimizer": "*",
        "compat._fp16_scalers": "*",
    },
    "apex.fp16_utils.fp16_optimizer": {"compat._fp16_optimizer": "*"},
    "apex.fp16_utils.fp16util": {"compat._fp16_models": "*"},
    "apex.fp16_utils.loss_scaler": {"compat._fp16_scalers": "*"},
    "apex.fused_dense": _DENSE,
    "apex.fused_dense.fused_dense": _DENSE,
    "apex.mlp": _MLP,
    "apex.mlp.mlp": _MLP,
    "apex.multi_tensor_apply": {"compat._multi_tensor": "MultiTensorApply multi_tensor_applier"},
    "apex.multi_tensor_apply.multi_tensor_apply": {"compat._multi_tensor": "MultiTensorApply"},
    "apex.normalization": {"layers": _NORMS},
    "apex.normalization.fused_layer_norm": {
        "layers": f"""
            {_NORMS} fused_layer_norm fused_layer_norm_affine mixed_dtype_fused_layer_norm_affine
            fused_rms_norm fused_rms_norm_affine mixed_dtype_fused_rms_norm_affine
        """,
        "compat._autograd": """
            FusedLayerNormFunction FusedLayerNormAffineFunction
            FusedLayerNormAffineMixedDtypesFunction FusedRMSNormFunction FusedRMSNormAffineFunction
            FusedRMSNormAffineMixedDtypesFunction manual_rms_norm
        """,
    },
    "apex.optimizers": {"optimizers": " ".join(_OPTIMIZERS.values()), "compat._optimizers": ""},
    **{f"apex.optimizers.{module}": {"optimizers": name} for module, name in _OPTIMIZERS.items()},
    "apex.optimizers.npu_fused_bert_adam": {
        "optimizers": "NpuFusedBertAdam",
        "compat._schedules": "*",
    },
    "apex.parallel": {
        "parallel": """
            DistributedDataParallel Reducer SyncBatchNorm convert_syncbn_model
            create_syncbn_process_group
        """,
        "compat._torch_names": "ReduceOp",
    },
    "apex.parallel.LARC": {"parallel": "LARC"},
    "apex.parallel.distributed": {
        "parallel": "DistributedDataParallel Reducer flat_dist_call",
        "compat._torch_names": "flatten unflatten",
    },
    "apex.parallel.multiproc": {"compat._multiproc": "main"},
    "apex.parallel.optimized_sync_batchnorm": {"parallel": "SyncBatchNorm"},
    "apex.parallel.sync_batchnorm": {"parallel": "SyncBatchNorm"},
    "apex.pyprof": {},
    "apex.pyprof.nvtx": {"profiler.pyprof.nvtx": "*"},
    "apex.pyprof.parse": {"profiler.pyprof.parse": "main"},
    "apex.pyprof.prof": {"profiler.pyprof.prof": "main"},
    "apex.reparameterization": {"compat._reparameterization": "*"},
    "apex.reparameterization.reparameterization": {
        "compat._reparameterization": "Reparameterization"
    },
    "apex.reparameterization.weight_norm": {"compat._reparameterization": "WeightNorm"},
    **_transformer_map.MODULES,
    "apex_C": {"compat._torch_names": "flatten unflatten"},
    "fast_layer_norm": {"compat._contrib.extensions": "ln_fwd ln_bwd"},
    "fused_layer_norm_cuda": {"compat._norm_extension": "*"},
    "fused_weight_gradient_mlp_cuda": {"layers": "wgrad_gemm_accum_fp32 wgrad_gemm_accum_fp16"},
    "generic_scaled_masked_softmax_cuda": {
        "compat._softmax_extensions": "forward=masked_forward backward"
    },
    "nccl_p2p_cuda": {"compat._contrib.nccl_p2p": "*"},
    "scaled_masked_softmax_cuda": {
        "compat._softmax_extensions": "forward=masked_forward backward get_batch_per_block"
    },
    "scaled_softmax_cuda": {"compat._softmax_extensions": "forward backward"},
    "scaled_upper_triang_masked_softmax_cuda": {
        "compat._softmax_extensions": "forward=causal_forward backward=causal_backward"
    },
    "syncbn": {"compat._syncbn_extension": "*"},
    "xentropy_cuda": {
        "compat._contrib.extensions": "forward=xentropy_forward backward=xentropy_backward"
    },
}
"""Each of apex's modules, with the names that it takes from modules of `apex_adapt`.

`module:name` takes them from an object in the module. `*` is its `__all__`, and `theirs=ours`
renames. A module that gives no name is imported for what it adds to our classes. A `property` among
the names is a variable of the module, which callers may assign.
"""

STARRED = ("amp", "fp16_utils", "normalization", "optimizers", "parallel", "pyprof", "transformer")
"""The packages that `from apex import *` gives."""

LACKING = {
    **dict.fromkeys(
        (f"apex.amp.{name}" for name in ("compat", "rnn_compat", "utils", "wrap")),
        "use amp.register_half_function and its siblings",
    ),
    **dict.fromkeys(("apex.amp._initialize", "apex.amp._process_optimizer"), "use amp.initialize"),
}
"""Parts of apex that we do not have, with what to use instead."""

ADVICE = {
    **LACKING,
    # apex moved it in 2019, and scripts take the ImportError as the sign to look there.
    "apex.optimizers.FP16_Optimizer": "use apex.contrib.optimizers, which has its FusedAdam too",
}

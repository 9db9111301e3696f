"""The part of the map that is below `apex.transformer`."""

from __future__ import annotations


def _ours(**names: str) -> dict[str, str]:
    return {f"compat._transformer.{module}": listed for module, listed in names.items()}


_ENUMS = {"layers": "AttnMaskType", "compat._autograd": "AttnType LayerType ModelType"}
_ROTARY = """
    fused_apply_rotary_pos_emb fused_apply_rotary_pos_emb_cached fused_apply_rotary_pos_emb_thd
    fused_apply_rotary_pos_emb_2d
"""
_NORMS = _ours(norms="FastLayerNorm FusedLayerNorm MixedFusedLayerNorm")
_LINEAR = "ColumnParallelLinear RowParallelLinear"
_LABELS = """
    copy_tensor_model_parallel_attributes set_tensor_model_parallel_attributes
    set_defaults_if_not_set_tensor_model_parallel_attributes
"""
_MAPPINGS = """
    copy_to_tensor_model_parallel_region gather_from_tensor_model_parallel_region
    reduce_from_tensor_model_parallel_region scatter_to_tensor_model_parallel_region
    scatter_to_sequence_parallel_region
"""
_RANDOM = """
    checkpoint get_cuda_rng_tracker model_parallel_cuda_manual_seed
    init_checkpointed_activations_memory_buffer reset_checkpointed_activations_memory_buffer
"""

_BELOW: dict[str, dict[str, str]] = {
    "amp": _ours(grad_scaler="GradScaler"),
    "amp.grad_scaler": _ours(grad_scaler="GradScaler"),
    "enums": _ENUMS,
    "functional": {"layers": f"FusedScaleMaskSoftmax {_ROTARY}"},
    "functional.fused_rope": {
        "layers": _ROTARY,
        "compat._autograd": "FusedRoPEFunc FusedRoPECachedFunc FusedRoPETHDFunc FusedRoPE2DFunc",
    },
    "functional.fused_softmax": {
        "layers": """
            FusedScaleMaskSoftmax GenericFusedScaleMaskSoftmax scaled_masked_softmax
            generic_scaled_masked_softmax scaled_upper_triang_masked_softmax
        """,
        "compat._autograd": """
            ScaledSoftmax ScaledMaskedSoftmax GenericScaledMaskedSoftmax
            ScaledUpperTriangMaskedSoftmax
        """,
    },
    "layers": _NORMS,
    "layers.layer_norm": _NORMS,
    "log_util": _ours(log="get_transformer_logger set_logging_level"),
    "microbatches": _ours(
        microbatches="""
            ConstantNumMicroBatches NumMicroBatchesCalculator RampupBatchsizeNumMicroBatches
            build_num_microbatches_calculator
        """
    ),
    "parallel_state": _ours(parallel_state="*"),
    "pipeline_parallel": _ours(models="build_model", schedules="get_forward_backward_func"),
    "pipeline_parallel.schedules": _ours(schedules="get_forward_backward_func"),
    "pipeline_parallel.schedules.common": _ours(
        models="build_model listify_model _get_params_for_weight_decay_optimization"
    ),
    "pipeline_parallel.schedules.fwd_bwd_no_pipelining": _ours(
        schedules="forward_backward_no_pipelining"
    ),
    "pipeline_parallel.schedules.fwd_bwd_pipelining_with_interleaving": _ours(
        schedules="_forward_backward_pipelining_with_interleaving"
    ),
    "pipeline_parallel.schedules.fwd_bwd_pipelining_without_interleaving": _ours(
        schedules="forward_backward_pipelining_without_interleaving"
    ),
    "pipeline_parallel.utils": _ours(
        batches="""
            average_losses_across_data_parallel_group get_kth_microbatch
            get_ltor_masks_and_position_ids
        """,
        microbatches="""
            get_current_global_batch_size get_micro_batch_size get_num_microbatches
            setup_microbatch_calculator update_num_microbatches _ensure_var_is_not_initialized
            _reconfigure_microbatch_calculator _GLOBAL_NUM_MICROBATCHES_CALCULATOR
        """,
        models="calc_params_l2_norm listify_model unwrap_model",
        parallel_state="param_is_not_shared",
    ),
    "tensor_parallel": _ours(
        batches="broadcast_data",
        labels=_LABELS,
        linear=_LINEAR,
        mappings=_MAPPINGS,
        rng=_RANDOM,
        sizes="split_tensor_along_last_dim",
        vocabulary="VocabParallelEmbedding vocab_parallel_cross_entropy",
    ),
    "tensor_parallel.cross_entropy": _ours(vocabulary="vocab_parallel_cross_entropy"),
    "tensor_parallel.data": _ours(batches="broadcast_data"),
    "tensor_parallel.layers": _ours(
        labels=_LABELS,
        linear=f"{_LINEAR} linear_with_grad_accumulation_and_async_allreduce",
        parallel_state="param_is_not_tensor_parallel_duplicate",
        vocabulary="VocabParallelEmbedding",
    ),
    "tensor_parallel.mappings": _ours(
        mappings=f"""
            {_MAPPINGS} gather_from_sequence_parallel_region
            reduce_scatter_to_sequence_parallel_region
        """
    ),
    "tensor_parallel.random": _ours(
        rng=f"{_RANDOM} CudaRNGStatesTracker _MODEL_PARALLEL_RNG_TRACKER_NAME"
    ),
    "tensor_parallel.utils": _ours(sizes="VocabUtility divide split_tensor_along_last_dim"),
    "utils": _ours(
        mappings="gather_split_1d_tensor split_tensor_into_1d_equal_chunks",
        sizes="divide ensure_divisibility",
    ),
}

MODULES = {
    "apex.transformer": _ENUMS,
    **{f"apex.transformer.{name}": places for name, places in _BELOW.items()},
}

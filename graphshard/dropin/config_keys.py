"""The entries that onnxruntime reads from its SessionOptions.

It cannot list those that are set, so each is asked for. It ignores any other, and so do we.
"""


def _keys(prefix: str, names: str) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for name in names.split())


#: These mean the same for each rank's part of a model, and are passed on.
HONOURED = (
    *_keys(
        "session",
        """disable_aot_function_inlining disable_double_qdq_remover disable_prepacking
        disable_qdq_constant_folding disable_quant_qdq dynamic_block_base
        enable_dq_matmulnbits_fusion enable_quant_qdq_cleanup force_spinning_stop
        graph_optimizations_loop_level inter_op.allow_spinning inter_op.spin_backoff_max
        inter_op.spin_duration_us intra_op.allow_spinning intra_op.spin_backoff_max
        intra_op.spin_duration_us prepack.enable_parallel qdq_matmulnbits_accuracy_level
        qdq_matmulnbits_block_size qdqisint8allowed set_denormal_as_zero
        use_device_allocator_for_initializers use_env_allocators x64quantprecision""",
    ),
    *_keys(
        "optimization",
        """constant_folding_max_output_size_in_bytes disable_specified_optimizers
        enable_cast_chain_elimination enable_gelu_approximation""",
    ),
    *_keys(
        "mlas",
        """disable_kleidiai enable_gemm_fastmath_arm64_bfloat16 kleidiai.conv_igemm_max_work
        nchwc_depthwise_sliding nchwc_pointwise_conv_max_input_channel_batch qnbit.force_fp32
        use_lut_gemm""",
    ),
)

#: These are about the model's file, or about placing a whole model's nodes and threads.
REFUSED = (
    *_keys(
        "session",
        """allow_released_opsets_only collect_node_memory_stats_to_file compile_only
        debug_layout_transformation disable_cpu_ep_fallback disable_model_compile
        enable_moe_expert_counting enable_moe_expert_statistics enable_saved_runtime_optimizations
        external_data_loader.chunk_bytes external_data_loader.min_size_bytes
        external_data_loader.pinned_memory_bytes external_data_loader.threads
        fail_on_suboptimal_compiled_model function_expansion_byte_limit
        function_expansion_node_limit gqa_value_layout intra_op_thread_affinities
        kernel_dispatch_policy layer_assignment_settings load_model_format max_shape_override
        model_external_initializers_file_folder_path moe.offload.mode moe_expert_counter_state_file
        name_based_layer_assignment node_partition_config_file
        optimized_model_external_initializers_file_name record_ep_graph_assignment_info
        resource_cuda_partitioning_settings save_external_prepacked_constant_initializers
        save_model_format strict_shape_type_inference strict_workspace_verification
        use_external_initializer_file_buffers_directly use_ort_model_bytes_directly
        use_ort_model_bytes_for_initializers""",
    ),
    *_keys("optimization", "minimal_build_optimizations"),
    *_keys("ep", "context_enable enable_weightless"),
)

"""The releases of SGLang that are supported, and what a newer one must still have to be tried."""

TESTED = ("0.5.23", "1.0.1")


def _in(module: str, *names: str) -> list[str]:
    return [f"sglang.srt.{module}:{name}" for name in names]


def _of(owner: str, names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names.split()]


BACKEND = (
    *_in(
        "mem_cache.hicache_storage",
        "HiCacheStorage.register_mem_pool_host(mem_pool_host)",
        "HiCacheStorageExtraInfo.prefix_keys",
        "PoolTransferResult(kv_hit_pages, extra_pool_hit_pages, restorable_prefix_pages)",
        *_of("HiCacheStorageConfig", "tp_rank tp_size pp_rank pp_size attn_cp_rank attn_cp_size dcp_size"),
        *_of("HiCacheStorageConfig", "extra_config model_name is_mla_model is_rank_replicated"),
        *_of("HiCacheStorageConfig", "unified_suffixes unified_pool_plans"),
        *_of("PoolHitPolicy", "ALL_PAGES TRAILING_PAGES"),
        *_of("PoolName", "KV MAMBA DRAFT DRAFT_SWA"),
        *_of("PoolTransfer", "name keys host_indices hit_policy"),
    ),
    *_in(
        "mem_cache.pool_host.mha",
        "MHATokenToKVPoolHost.get_page_buffer_meta(indices)",
        *_of("MHATokenToKVPoolHost", "page_size layout dtype kv_buffer start_layer storage_format_tag"),
    ),
    *_in("mem_cache.pool_host.page_interleave", "PageInterleaveHostPool"),
    # The backend takes the KV cache's dtype from the name that this makes.
    *_in("managers.cache_controller", "storage_model_name(model_name, host_pool, kv_cache_dtype)"),
    *_in("arg_groups.arg_utils", "namespace_of(cls)"),
    *_in("runtime_context", "get_context()", "get_lora()", "get_server_args()"),
    *_in("runtime_context", "RuntimeContext.resolved_server_args_dict()"),
    *_in(
        "managers.scheduler_components.weight_updater", "SchedulerWeightUpdaterManager._observe_weight_load"
    ),
    *_in(
        "model_executor.model_runner_components.weight_updater",
        *_of("WeightUpdater", "begin_weight_update end_weight_update"),
    ),
    *_in("model_executor.weight_checker", "WeightChecker._reset_tensors"),
)

RADIX_CACHE = (
    *_in(
        "mem_cache.registry",
        "create_unified_radix_cache(ctx, cache_class=)",
        *_of("TreeCacheBuildContext", "params is_hybrid_swa full_tokens_per_layer"),
    ),
    *_in(
        "mem_cache.cache_init_params", *_of("CacheInitParams", "page_size eviction_policy tree_core_backend")
    ),
    *_in("mem_cache.base_prefix_cache", "InitLoadBackParams.req"),
    *_in("mem_cache.radix_cache", *_of("RadixKey", "token_ids extra_key cache_salt")),
    *_in(
        "mem_cache.unified_radix_cache",
        *_of("UnifiedRadixCache", "init_load_back(params) maybe_hand_to_session(req) claim_kv_row(req)"),
        *_of("UnifiedRadixCache", "reset() supports_swa() is_write_back cache_controller tree_core"),
        *_of(
            "UnifiedRadixCache",
            "checkpoint_into_tree(req,up_to=) _apply_cache_actions(actions) tree_components",
        ),
    ),
    *_in(
        "mem_cache.unified_cache.unified_tree_core",
        "get_and_increase_time_counter()",
        *_of("UnifiedTreeCore", "eviction_strategy node_by_id(node_id) _split_node(key,child,split_len)"),
        *_of("UnifiedTreeNode", "parent key creation_time last_access_time"),
    ),
    *_in(
        "managers.req",
        *_of("Req", "origin_input_ids output_ids full_untruncated_fill_ids extra_key cache_salt"),
    ),
    *_in("managers.req", *_of("Req", "last_node finished() kv"), "ReqKvInfo.req_pool_idx"),
    *_in("runtime_context", "get_memory()"),
)

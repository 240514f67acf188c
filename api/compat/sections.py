"""The tables of TensorRT-LLM's option classes, which are also sections of its option files.

A rule's targets are written as our own `LLM` takes them: a key of `build` or `runtime` needs no section.
"""

from typing import Any

from llmctl.api.compat.quantization import KV_CACHE_DTYPE
from llmctl.api.compat.rules import (
    SAME,
    Rule,
    Table,
    Values,
    choice,
    each,
    note,
    only,
    renamed,
    switch,
    to,
    word,
)

KERNELS = note("llmctl chooses its own kernels")
LOGS = note("llmctl keeps its own logs and statistics")
BUILDS = note("llmctl builds in its own way, and caches every build")
NO_LOGITS = note("log-probabilities need no switch, and logits are not returned")
INPUT_LENGTH = note("only max_seq_len limits a prompt")
LORA_RANK = to("peft_cache_config.max_adapter_size")
ANY_TARGET = note("an adapter may target every projection")
CPU_LORAS = note("peft_cache_config.host_cache_size sizes the host's pool")
NO_EXPERT_PARALLELISM = "llmctl has no expert parallelism; tensor_parallel_size splits each expert"
NO_PROMPT_ADAPTERS = "llmctl has no prompt adapters, only LoRA"
NO_TRAINED_HEADS = "llmctl has no speculation with separately trained heads; use NGram, DraftTarget or MTP"
LACKING_SPECULATION = dict.fromkeys(
    ("eagle", "eagle3", "medusa", "mlp_speculator", "pard", "dflash"), NO_TRAINED_HEADS
)
DECODING_TYPES = {
    **dict.fromkeys(("draft_target", "draft_model"), "DraftTarget"),
    **dict.fromkeys(("qwen3_5_mtp", "qwen3_next_mtp"), "MTP"),
}
DRAFT_MODEL = to("speculative_config.speculative_model_dir", str)


def _draft_model(model: Any, beside: Values) -> Values | str:
    """Both tools name the model itself as the one with the MTP head. In vLLM a name implies its method."""
    method = str(word(beside.get("decoding_type") or beside.get("method") or ""))
    if "mtp" in method:
        return "llmctl takes the MTP head from the model's own checkpoint"
    if word(model) in ("ngram", "[ngram]"):
        return {"speculative_config.decoding_type": "NGram"}
    implied = {} if method else {"speculative_config.decoding_type": "DraftTarget"}
    return {**implied, "speculative_config.speculative_model_dir": str(model)}


GRAPH_LIMIT = to("cuda_graph_max_batch_size", lambda size: size or None)  # There, 0 means that it is not set.
CUDA_GRAPH_CONFIG = Table(
    {
        **each("enable_padding padding_enabled", to("cuda_graph_padding_enabled")),
        "batch_sizes": to("cuda_graph_batch_sizes"),
        "max_batch_size": GRAPH_LIMIT,
    },
    if_none={"use_cuda_graph": False},
)
_COMPILE_OPTIONS = each(
    "torch_compile_fullgraph torch_compile_inductor_enabled torch_compile_piecewise_cuda_graph "
    "torch_compile_enable_userbuffers",
    KERNELS,
)
TORCH_COMPILE_CONFIG = Table(
    {
        **each("enable_fullgraph enable_inductor enable_piecewise_cuda_graph enable_userbuffers", KERNELS),
        **each("capture_num_tokens max_num_streams", KERNELS),
        **_COMPILE_OPTIONS,
    },
    implies={"torch_compile": True},
)
PERF_KNOB_CONFIG = Table(
    {
        "cuda_graph_mode": to("use_cuda_graph", default=True),
        **each("multi_block_mode enable_context_fmha_fp32_acc cuda_graph_cache_size", KERNELS),
    }
)
MOE_CONFIG = Table(
    {
        **each("backend max_num_tokens disable_finalize_fusion use_low_precision_moe_combine", KERNELS),
        "load_balancer": only(lacking=NO_EXPERT_PARALLELISM),
    }
)
LORA_CONFIG = Table(
    {
        "max_lora_rank": LORA_RANK,
        "max_loras": to("max_loras"),
        "max_cpu_loras": CPU_LORAS,
        "lora_dir": note("each LoRARequest names its adapter"),
        "lora_ckpt_source": only("hf", lacking="llmctl reads only PEFT's adapters"),
        **each("lora_target_modules trtllm_modules_to_hf_modules", ANY_TARGET),
    },
    implies={"enable_lora": True},
)
PLUGIN_CONFIG = Table(
    {
        "tokens_per_block": to("tokens_per_block"),
        "lora_plugin": to("enable_lora", lambda kind: kind not in ("disable", False)),
        **each(
            "gpt_attention_plugin low_latency_gemm_plugin low_latency_gemm_swiglu_plugin moe_plugin "
            "nccl_plugin fp8_rowwise_gemm_plugin gemm_allreduce_plugin context_fmha use_paged_context_fmha "
            "use_fp8_context_fmha remove_input_padding paged_kv_cache multiple_profiles use_fused_mlp "
            "reduce_fusion user_buffer enable_xqa manage_weights dtype",
            KERNELS,
        ),
        "streamingllm": note("kv_cache_config's max_attention_window and sink_token_length need no switch"),
    },
    home="build.plugin_config",
)
BUILD_CONFIG = Table(
    {
        **each("max_batch_size max_num_tokens max_beam_width", SAME),
        "max_input_len": INPUT_LENGTH,
        "plugin_config": PLUGIN_CONFIG,
        "lora_config": LORA_CONFIG,
        **each("gather_context_logits gather_generation_logits", NO_LOGITS),
        **each("opt_batch_size opt_num_tokens strongly_typed profiling_verbosity monitor_memory", BUILDS),
        **each("input_timing_cache output_timing_cache use_refit kv_cache_type", BUILDS),
        **each("max_draft_len speculative_decoding_mode", note("speculative_config needs no other build")),
        "max_prompt_embedding_table_size": only(0, lacking=NO_PROMPT_ADAPTERS),
        "weight_sparsity": only(False, lacking="llmctl has no sparse weights"),
        "weight_streaming": only(False, lacking="llmctl keeps all weights on the device"),
    },
    home="build",
)
KV_CACHE_CONFIG = Table(
    {
        "free_gpu_memory_fraction": SAME,
        "secondary_offload_min_priority": SAME,
        "dtype": KV_CACHE_DTYPE,
        "tokens_per_block": to("tokens_per_block"),
        "use_uvm": only(False, lacking="llmctl has no KV cache in unified memory; see host_cache_size"),
        "max_gpu_total_bytes": only(0, lacking="llmctl sizes the KV cache by max_tokens, or by a share"),
        "mamba_ssm_cache_dtype": only("auto", "float32", lacking="recurrent states are kept in float32"),
        "attention_dp_events_gather_period_ms": LOGS,
        "use_kv_cache_manager_v2": KERNELS,
    },
    home="kv_cache_config",
)
SCHEDULER_CONFIG = Table({"context_chunking_policy": SAME}, home="scheduler_config")
PEFT_CACHE_CONFIG = Table({"host_cache_size": SAME}, home="peft_cache_config")
SPECULATIVE_CONFIG = Table(
    {
        **each(
            "decoding_type method",
            renamed("speculative_config.decoding_type", DECODING_TYPES, LACKING_SPECULATION),
        ),
        "max_draft_len": SAME,
        **each(
            "prompt_lookup_num_tokens num_speculative_tokens num_nextn_predict_layers",
            to("speculative_config.max_draft_len"),
        ),
        "prompt_lookup_max": to("speculative_config.max_matching_ngram_size"),
        **each(
            "is_keep_all is_use_oldest is_public_pool prompt_lookup_min max_concurrency",
            note("llmctl guesses in its own way, which can't change the output"),
        ),
        **each("model speculative_model speculative_model_dir pytorch_weights_path", Rule(_draft_model)),
        **each("use_mtp_vanilla mtp_eagle_one_model draft_tensor_parallel_size", KERNELS),
        "use_relaxed_acceptance_for_thinking": only(False, lacking="llmctl accepts only drafts that it drew"),
        **each("relaxed_topk relaxed_delta", note("it is for relaxed acceptance, which is off")),
    },
    home="speculative_config",
)
PYTORCH_CONFIG = Table(
    {
        **each("use_cuda_graph cuda_graph_padding_enabled cuda_graph_batch_sizes", SAME),
        "cuda_graph_max_batch_size": GRAPH_LIMIT,
        "disable_overlap_scheduler": SAME,
        "enable_overlap_scheduler": to("disable_overlap_scheduler", lambda on: not switch(on)),
        "torch_compile_enabled": to("torch_compile"),
        **_COMPILE_OPTIONS,
        "kv_cache_dtype": KV_CACHE_DTYPE,
        "load_format": choice(
            {"dummy": {"weights": "random"}},
            anyway=("auto", "safetensors", "hf"),
            lacking="llmctl reads only safetensors",
        ),
        **each("attn_backend moe_backend moe_max_num_tokens enable_min_latency autotuner_enabled", KERNELS),
        **each(
            "enable_trtllm_decoder enable_trtllm_sampler mixed_decoder mixed_sampler enable_mixed_sampler",
            note("one sampler serves every mix of requests", False),
        ),
        **each("print_iter_log enable_iter_perf_stats enable_iter_req_stats", LOGS),
        "enable_layerwise_nvtx_marker": LOGS,
        "stream_interval": note("a stream gets every token as it comes", 1),
        "use_kv_cache": only(True, lacking="llmctl always keeps a KV cache"),
        "moe_load_balancer": only(lacking=NO_EXPERT_PARALLELISM),
    }
)

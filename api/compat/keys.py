"""The tables of the keywords of TensorRT-LLM's and vLLM's `LLM`, which are also the keys of option files."""

from typing import Any

from llmctl.api.compat.quantization import CALIB_CONFIG, QUANT_CONFIG, QUANTIZATION
from llmctl.api.compat.rules import (
    ANYWAY,
    SAME,
    LackingError,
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
from llmctl.api.compat.sections import (
    BUILD_CONFIG,
    BUILDS,
    CPU_LORAS,
    CUDA_GRAPH_CONFIG,
    DRAFT_MODEL,
    INPUT_LENGTH,
    KERNELS,
    KV_CACHE_CONFIG,
    LOGS,
    LORA_CONFIG,
    LORA_RANK,
    MOE_CONFIG,
    NO_EXPERT_PARALLELISM,
    NO_LOGITS,
    NO_PROMPT_ADAPTERS,
    PEFT_CACHE_CONFIG,
    PERF_KNOB_CONFIG,
    PYTORCH_CONFIG,
    SCHEDULER_CONFIG,
    SPECULATIVE_CONFIG,
    TORCH_COMPILE_CONFIG,
)

PROCESSES = note("llmctl arranges its own processes and streams")
NO_PIPELINE = "llmctl has no pipeline parallelism; use tensor_parallel_size"
SCHEDULING = note("llmctl starts each request as soon as it fits")


def _attention_dp(enabled: Any, beside: Values) -> str:
    if not switch(enabled):
        return ANYWAY
    if word(beside.get("tensor_parallel_size")) == 1:
        return "there is only one rank"
    raise LackingError("llmctl has no data-parallel attention; tensor_parallel_size splits the heads")


def _same_as(key: str, *unset: Any, lacking: str) -> Rule:
    return Rule(
        lambda value, beside: only(*unset, word(beside.get(key)), lacking=lacking).apply(value, beside)
    )


TRTLLM: dict[str, Rule | Table] = {
    **PYTORCH_CONFIG.rules,
    **each("max_batch_size max_num_tokens max_beam_width tensor_parallel_size enable_chunked_prefill", SAME),
    "backend": renamed(
        "backend", {"pytorch": "torch", "trt": "tensorrt"}, {"_autodeploy": "llmctl has torch and tensorrt"}
    ),
    "pytorch_backend_config": PYTORCH_CONFIG,
    "build_config": BUILD_CONFIG,
    "kv_cache_config": KV_CACHE_CONFIG,
    "scheduler_config": SCHEDULER_CONFIG,
    "peft_cache_config": PEFT_CACHE_CONFIG,
    "speculative_config": SPECULATIVE_CONFIG,
    "quant_config": QUANT_CONFIG,
    "calib_config": CALIB_CONFIG,
    "cuda_graph_config": CUDA_GRAPH_CONFIG,
    "torch_compile_config": TORCH_COMPILE_CONFIG,
    "lora_config": LORA_CONFIG,
    "moe_config": MOE_CONFIG,
    "extended_runtime_perf_knob_config": PERF_KNOB_CONFIG,
    **each(
        "kv_cache_free_gpu_memory_fraction free_gpu_memory_fraction",
        to("kv_cache_config.free_gpu_memory_fraction"),
    ),
    "batching_type": choice(
        {"static": {"scheduler_config.capacity_scheduler_policy": "STATIC_BATCH"}},
        anyway=("inflight",),
        lacking="it takes INFLIGHT or STATIC",
    ),
    "max_input_len": INPUT_LENGTH,
    "gather_generation_logits": NO_LOGITS,
    **each("sampler_type allreduce_strategy enable_autotuner embedding_parallel_mode", KERNELS),
    **each("guided_decoding_backend nvfp4_gemm_config disable_flashinfer_sampling", KERNELS),
    **each("use_cute_dsl_blockscaling_mm use_cute_dsl_blockscaling_bmm", KERNELS),
    **each("enable_energy_metrics max_stats_len layer_wise_benchmarks_config", LOGS),
    **each("fast_build enable_build_cache workspace", BUILDS),
    **each("enable_tqdm iter_stats_max_iterations request_stats_max_iterations", LOGS),
    **each("return_perf_metrics perf_metrics_max_requests otlp_traces_endpoint", LOGS),
    **each("num_postprocess_workers postprocess_tokenizer_dir garbage_collection_gen0_threshold", PROCESSES),
    **each("gpus_per_node orchestrator_type sampler_force_async_worker", PROCESSES),
    **each("batch_wait_timeout_ms batch_wait_timeout_iters batch_wait_max_tokens_ratio", SCHEDULING),
    "attention_dp_config": note("it is for enable_attention_dp"),
    "reasoning_parser": note("the chat template says how the model reasons"),
    "enable_attention_dp": Rule(_attention_dp, False),
    "enable_lm_head_tp_in_adp": only(False, lacking="llmctl has no data-parallel attention"),
    "pipeline_parallel_size": only(1, lacking=NO_PIPELINE),
    "pp_partition": only(lacking=NO_PIPELINE),
    **each("context_parallel_size cp_config", only(1, {}, lacking="llmctl has no context parallelism")),
    **each("moe_expert_parallel_size moe_cluster_parallel_size", only(-1, 1, lacking=NO_EXPERT_PARALLELISM)),
    "moe_tensor_parallel_size": _same_as("tensor_parallel_size", -1, 1, lacking=NO_EXPERT_PARALLELISM),
    **each("auto_parallel auto_parallel_world_size", only(False, 1, lacking="set tensor_parallel_size")),
    **each("enable_prompt_adapter max_prompt_adapter_token", only(False, lacking=NO_PROMPT_ADAPTERS)),
    "cache_transceiver_config": only({}, lacking="llmctl has no disaggregated serving"),
    "kv_connector_config": only(lacking="llmctl has no KV cache connectors; see host_cache_size"),
    "sparse_attention_config": only(lacking="llmctl has no sparse attention"),
    "batched_logits_processor": only(lacking="llmctl runs no Python on logits; see logit_bias"),
    "decoding_config": only(lacking="llmctl takes speculative_config in its place"),
    "normalize_log_probs": only(False, lacking="llmctl does not divide log-probabilities by the length"),
    "force_dynamic_quantization": only(False, lacking="the checkpoint decides how inputs are scaled"),
    "checkpoint_format": only("hf", lacking="llmctl reads only Hugging Face's layout"),
    "checkpoint_loader": only(lacking="llmctl reads only Hugging Face's layout"),
    "custom_tokenizer": only(lacking="Python's LLM takes another one as `tokenizer`"),
    "mm_encoder_only": only(False, lacking="llmctl runs only text"),
    "sleep_config": only(lacking="llmctl frees memory only by shutting down"),
    "env_overrides": only({}, lacking="llmctl sets no environment variables; export them before it starts"),
    **each(
        "ray_placement_config ray_worker_extension_cls ray_worker_nsight_options",
        only(lacking="llmctl's ranks are plain processes, and only its replicas run on Ray"),
    ),
    "fail_fast_on_attention_window_too_large": note("a request that the KV cache can't hold is refused"),
}

VLLM: dict[str, Rule | Table] = {
    "max_model_len": to("max_seq_len", lambda length: None if length in (-1, "auto") else length),
    "max_num_seqs": to("max_batch_size"),
    "max_num_batched_tokens": to("max_num_tokens"),
    "enforce_eager": to("use_cuda_graph", lambda eager: not switch(eager)),
    "enable_prefix_caching": to("kv_cache_config.enable_block_reuse"),
    "block_size": to("tokens_per_block"),
    "dtype": renamed("dtype", {"half": "float16", "float": "float32"}),
    "quantization": QUANTIZATION,
    "max_lora_rank": LORA_RANK,
    "max_cpu_loras": CPU_LORAS,
    **each("compilation_config max_seq_len_to_capture disable_custom_all_reduce attention_backend", KERNELS),
    **each("fully_sharded_loras structured_outputs_config use_v2_block_manager", KERNELS),
    **each("disable_log_stats disable_log_requests use_tqdm_on_load", LOGS),
    **each("distributed_executor_backend async_scheduling disable_async_output_proc", PROCESSES),
    "swap_space": note("a preempted request is computed again"),
    "max_logprobs": note("a request may ask for up to 100"),
    "limit_mm_per_prompt": note("llmctl runs only text"),
    "tokenizer_mode": note("the tokenizer's files decide its kind", "auto"),
    "skip_tokenizer_init": note("prompts that are token ids need no switch", False),
    "tokenizer": _same_as("model", lacking="only Python's LLM takes a tokenizer apart from the model"),
    **each(
        "tokenizer_revision code_revision",
        _same_as("revision", lacking="all files come from the one commit that `revision` names"),
    ),
    **each("task runner", only("auto", "generate", lacking="llmctl only generates text")),
    "generation_config": only("vllm", "trtllm", lacking="llmctl takes no sampling defaults from a model"),
    **each("hf_overrides model_kwargs rope_scaling", only({}, lacking="edit the model's config.json")),
    **each("download_dir hf_token", only(lacking="llmctl goes by HF_HOME and HF_TOKEN")),
    "speculative_model": DRAFT_MODEL,
    "enable_expert_parallel": only(False, lacking=NO_EXPERT_PARALLELISM),
    "data_parallel_size": only(1, lacking="one LLM is one replica; `llmctl serve --replicas` runs several"),
    "cpu_offload_gb": only(0, lacking="llmctl keeps all weights on the device"),
    "calculate_kv_scales": only(False, lacking="llmctl calibrates them, with quantization.kv_cache: fp8"),
    "kv_transfer_config": only(lacking="llmctl has no disaggregated serving"),
    **each(
        "num_gpu_blocks_override kv_cache_memory_bytes",
        only(lacking="llmctl sizes the KV cache by kv_cache_config.max_tokens, or by a share"),
    ),
    "enable_sleep_mode": only(False, lacking="llmctl frees memory only by shutting down"),
    "disable_sliding_window": only(False, lacking="llmctl always keeps to a model's window"),
}

_RUNTIME = {
    name: TRTLLM[name]
    for name in ("kv_cache_config", "scheduler_config", "peft_cache_config", "speculative_config")
}
KEYWORDS = Table(
    {**TRTLLM, **VLLM, "build": BUILD_CONFIG, "runtime": Table(_RUNTIME, home="runtime")}, home=""
)

# The shape of Llama-3.1-8B in INT4 with an FP8 cache and random weights: for speed tests.
model: ./llama-3.1-8b
weights: random
backend: torch
quantization: {algo: int4_awq, kv_cache: fp8}
build: {max_batch_size: 2048, max_num_tokens: 8192, max_seq_len: 8192}
runtime:
  kv_cache_config: {enable_block_reuse: false, free_gpu_memory_fraction: 0.95}
  scheduler_config:
    dynamic_batch_config: {enable_batch_size_tuning: true}
bench: {isl: 128, osl: 128}

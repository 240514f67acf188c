# The shape of Gemma 4 31B's text model in FP8 with random weights: for speed tests, with nothing to download.
model: ./gemma-4-31b
weights: random
backend: torch
quantization: {algo: fp8, kv_cache: fp8}
build: {max_batch_size: 256, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {enable_block_reuse: false, free_gpu_memory_fraction: 0.95}
bench: {isl: 128, osl: 128}

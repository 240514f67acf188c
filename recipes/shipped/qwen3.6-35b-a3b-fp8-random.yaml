# The shape of Qwen3.6-35B-A3B in block FP8 with random weights: for speed tests, with nothing to download.
model: ./qwen3.6-35b-a3b-fp8
weights: random
backend: torch
build: {max_batch_size: 512, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {dtype: fp8, enable_block_reuse: false, free_gpu_memory_fraction: 0.95}
# Greedy tokens of random weights repeat, and would then visit too few experts.
bench: {isl: 128, osl: 128, temperature: 1.0}

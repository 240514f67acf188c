# The shape of Gemma 4 26B-A4B's text model in FP8 with random weights: for speed tests, with nothing to download.
model: ./gemma-4-26b-a4b
weights: random
backend: torch
quantization: {algo: fp8, kv_cache: fp8}
build: {max_batch_size: 512, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {enable_block_reuse: false, free_gpu_memory_fraction: 0.95}
# Greedy tokens of random weights repeat, and would then visit too few experts.
bench: {isl: 128, osl: 128, temperature: 1.0}

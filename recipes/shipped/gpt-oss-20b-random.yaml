# The shape of gpt-oss-20b in MXFP4 with random weights: for speed tests, with nothing to download.
model: ./gpt-oss-20b
weights: random
backend: torch
build: {max_batch_size: 1024, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {dtype: fp8, enable_block_reuse: false, free_gpu_memory_fraction: 0.95}
# Greedy tokens of random weights repeat, and would then visit too few experts.
bench: {isl: 128, osl: 128, temperature: 1.0}

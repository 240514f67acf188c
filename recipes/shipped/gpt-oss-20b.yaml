# gpt-oss-20b as OpenAI publishes it, with its experts in MXFP4: 13 GiB of weights. It needs no calibration.
model: openai/gpt-oss-20b
build: {max_batch_size: 512, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {free_gpu_memory_fraction: 0.95}
bench: {isl: 128, osl: 128}

# Qwen3.6-35B-A3B as Qwen publishes it in block FP8, for one 80 GB GPU. It needs no calibration.
model: Qwen/Qwen3.6-35B-A3B-FP8
backend: torch  # TensorRT's plans would hold the mixers' weights in 16 bits.
build: {max_batch_size: 512, max_num_tokens: 8192, max_seq_len: 16384}
runtime:
  kv_cache_config: {free_gpu_memory_fraction: 0.95}
bench: {isl: 128, osl: 128}

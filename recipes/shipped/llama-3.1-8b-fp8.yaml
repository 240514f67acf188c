# Llama-3.1-8B-Instruct with FP8 weights and cache, for one 80 GB GPU. The model is gated: run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
quantization:
  algo: fp8
  kv_cache: fp8
  calibration: {dataset: cnn_dailymail}
build: {max_batch_size: 2048, max_num_tokens: 8192, max_seq_len: 8192}
runtime:
  kv_cache_config: {free_gpu_memory_fraction: 0.95}
  scheduler_config:
    dynamic_batch_config: {enable_batch_size_tuning: true}
bench: {isl: 128, osl: 128}

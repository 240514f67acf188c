# Granite 3.1 1B-A400M, a small mixture of experts, with FP8 weights, activations and KV cache.
model: ibm-granite/granite-3.1-1b-a400m-instruct
quantization:
  algo: fp8
  kv_cache: fp8
  calibration:
    dataset: cnn_dailymail
    fallback: self  # Without the data set hub, calibrate on text that the model samples itself.
build: {max_batch_size: 256, max_num_tokens: 8192, max_seq_len: 8192}
bench: {isl: 128, osl: 128}

# SmolLM2-135M-Instruct with FP8 weights, activations and cache. Small enough for a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

quantization:
  algo: fp8
  kv_cache: fp8
  calibration:
    dataset: cnn_dailymail
    samples: auto
    max_seq_len: 512
    fallback: self  # Without the data set hub, calibrate on text that the model samples itself.

build:
  max_batch_size: 256
  max_num_tokens: 8192
  max_seq_len: 2048

bench:
  isl: 128
  osl: 128

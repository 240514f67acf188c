# SmolLM2-135M-Instruct with 4-bit weights. Small enough for a CPU; so small a model loses much by it.
model: HuggingFaceTB/SmolLM2-135M-Instruct

quantization:
  algo: int4_awq
  group_size: auto  # 128, or 64 for this model, whose width of 576 is no multiple of 128.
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

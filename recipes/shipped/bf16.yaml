# SmolLM2-135M-Instruct, not quantized: the baseline for fp8.yaml.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: auto  # bfloat16 on a GPU. A CPU computes in float32, which is several times faster there.

build:
  max_batch_size: 256
  max_num_tokens: 8192
  max_seq_len: 2048

bench:
  isl: 128
  osl: 128

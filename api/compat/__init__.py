"""TensorRT-LLM's and vLLM's spellings, translated by tables into a recipe and `SamplingParams`. No torch."""

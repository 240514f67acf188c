"""Reading the tensors of each quantized format."""

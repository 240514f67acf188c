"""Triton kernels. Each has a plain PyTorch twin that says what it computes."""

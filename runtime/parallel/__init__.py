"""Tensor parallelism: one model, split among processes that run every step together."""

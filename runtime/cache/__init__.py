"""The paged cache of keys and values: its size, its tensors, and who holds which block."""

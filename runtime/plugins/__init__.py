"""Plugins: the operations that TensorRT lacks, each defined once for every back end."""

"""Kernel settings: measured on Hopper with tools/tune_*.py, and modest ones for other GPUs."""

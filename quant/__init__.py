"""Calibration, and writing quantized checkpoints."""

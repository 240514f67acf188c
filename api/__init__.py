"""llmctl's Python API."""

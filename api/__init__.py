"""`LLM`, and the cached chain from a recipe to a running engine."""

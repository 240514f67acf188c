"""The decoder, and the mapping of each model family onto it."""

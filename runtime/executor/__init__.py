"""In-flight batching over a paged cache."""

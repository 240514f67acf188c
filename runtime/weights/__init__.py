"""Weight types, and reading them from a checkpoint."""

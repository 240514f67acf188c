"""Scripts that measure speed. Run them from the repository's root: `python -m benchmarks.NAME`."""

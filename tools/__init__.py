"""Scripts that measure speed. Run them from the repository's root: `python -m tools.NAME`."""

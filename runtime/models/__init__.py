"""The decoder and its blocks, written once for every back end."""

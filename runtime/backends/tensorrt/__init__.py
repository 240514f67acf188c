"""The `tensorrt` back end: an engine's plans, with plugins between or inside them."""

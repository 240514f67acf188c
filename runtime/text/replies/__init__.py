"""Reasoning and tool calls: how each family writes them, reading them, and enforcing them."""

"""The recipe schema, its loader and the shipped recipes."""

"""Drafters that run on the device, right after a step's draws."""

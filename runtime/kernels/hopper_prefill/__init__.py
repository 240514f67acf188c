"""Causal attention for chunks on Hopper, in Gluon: one warpgroup loads keys, and two attend to them."""

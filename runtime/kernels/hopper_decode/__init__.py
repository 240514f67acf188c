"""Attention on Hopper for steps that only decode, in one Gluon kernel with RoPE and the KV cache's write."""

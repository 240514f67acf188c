"""Hopper's GEMMs with INT4 weights in groups of 128, written in Gluon."""

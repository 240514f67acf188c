"""Several engines, on Ray: behind one port, or working through one file."""

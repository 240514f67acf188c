"""The program of a rank that rank 0 has spawned: `python -m ... RANK SIZE PARENT_PID`."""

import sys

from llmctl.runtime.engine.ranks import load_job
from llmctl.runtime.parallel.spawn import follow

if __name__ == "__main__":
    rank, size, parent = map(int, sys.argv[1:])
    follow(rank, size, parent, load_job)

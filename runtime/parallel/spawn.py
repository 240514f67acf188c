"""Starting the other ranks on this machine. Each runs this module, never the caller's script."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Kind, Link, decode, encode

logger = logging.getLogger(__name__)

COMMAND = [sys.executable, "-P", "-m", "llmctl.runtime.parallel.spawn"]


def spawn(size: int, gpus: Sequence[int] | None = None, backend: str | None = None) -> Leader:
    """Make this process rank 0 of `size`. By default they take the GPUs in turn, from the current one on."""
    logger.info("Starting %d ranks", size)
    links, children = [], []
    for rank in range(1, size):
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (rank, size, os.getpid()))
            # A session of its own, so that Ctrl-C reaches only rank 0. Results are rank 0's to print.
            child = subprocess.Popen(
                [*COMMAND, *arguments], stdin=theirs.fileno(), stdout=2, start_new_session=True
            )
        links.append(Link(ours))
        children.append(child)
    leader = Leader(links, children)
    try:
        with leader.together():
            _form_group(leader, gpus, backend)
    except BaseException:
        leader.close()
        raise
    return leader


def _form_group(leader: Leader, gpus: Sequence[int] | None, backend: str | None) -> None:
    import torch  # Only now, so that all ranks import it at once.

    from llmctl.runtime.parallel import group

    group.require_no_group()
    if gpus is None and torch.cuda.is_available():
        first, count = torch.cuda.current_device(), torch.cuda.device_count()
        gpus = [(first + rank) % count for rank in range(leader.size)]
    store = group.open_store()
    leader.send(Kind.VALUE, encode((store.port, gpus, backend, torch.get_num_threads())))
    group.join(leader, store, gpus[0] if gpus else None, local=True, backend=backend)
    leader.in_group = True


def main(rank: int, size: int, parent: int) -> None:
    follower = Follower(Link(socket.socket(fileno=0)), rank, size, speaks=rank == 1)

    def watch_parent() -> None:
        """A process that rank 0 has forked keeps the link open after rank 0's death."""
        while os.getppid() == parent:
            time.sleep(1)
        follower.orphaned()

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        import torch

        from llmctl.runtime.parallel import group
        from llmctl.runtime.parallel.jobs import serve

        port, gpus, backend, threads = decode(follower.receive() or b"")
        torch.set_num_threads(threads)
        group.join(
            follower, group.reach_store(port), gpus[rank] if gpus else None, local=True, backend=backend
        )
        serve(follower)
    except Exception as error:
        follower.fail(error)
    os._exit(0)  # Rank 0 is waiting, and unloading torch takes a second.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

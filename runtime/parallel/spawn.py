"""Starting the other ranks on this machine. Each runs a module of ours, never the caller's script."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.parallel.messages import Invitation, pack, unpack

if TYPE_CHECKING:
    from llmctl.runtime.parallel.jobs import Loader

logger = logging.getLogger(__name__)

COMMAND = [sys.executable, "-P", "-m", "llmctl.runtime.engine.spawned_rank"]
"""Calls `follow` with a loader of engines."""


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
    invitation = Invitation(store.port, list(gpus) if gpus else None, backend, torch.get_num_threads())
    leader.send(Kind.VALUE, pack(invitation))
    group.join(leader, store, gpus[0] if gpus else None, local=True, backend=backend)
    leader.in_group = True


def follow(rank: int, size: int, parent: int, load: "Loader") -> NoReturn:
    """Be a spawned rank, whose standard input is its link to rank 0, until that has no more engines."""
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

        invitation = unpack(follower.receive() or b"", Invitation)
        torch.set_num_threads(invitation.num_threads)
        store, gpus = group.reach_store(invitation.store_port), invitation.gpus
        group.join(follower, store, gpus[rank] if gpus else None, local=True, backend=invitation.backend)
        serve(follower, load)
    except Exception as error:
        follower.fail(error)
    os._exit(0)  # Rank 0 is waiting, and unloading torch takes a second.

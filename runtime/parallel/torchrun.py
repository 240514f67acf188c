"""Joining the ranks that torchrun has started, on any number of machines."""

import contextlib
import os
import secrets
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Link

if TYPE_CHECKING:
    from torch.distributed import Store

    from llmctl.runtime.parallel.jobs import Loader

SECONDS_TO_ARRIVE = 300
SECONDS_TO_LINGER = 2
"""torchrun ends a machine's ranks as soon as one fails, and one of them must first say why."""
TOKEN_BYTES = 16

_leader: Leader | None = None


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    """Rank 0's machine."""
    port: int

    @classmethod
    def find(cls) -> "World | None":
        """This process's place, if torchrun has started it as one of several."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        try:
            numbers = [int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
            rank, size, local_rank, local_size = numbers
            world = cls(
                rank, size, local_rank, local_size, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            )
        except (KeyError, ValueError) as error:
            raise InputError(
                f"TORCHELASTIC_RUN_ID is set, but another of torchrun's variables is not right ({error}); "
                "unset it, or start this with torchrun"
            ) from None
        return world if size > 1 else None

    @property
    def is_local(self) -> bool:
        return self.local_size == self.size or self.address == "localhost" or self.address.startswith("127.")

    def require_size(self, size: int) -> None:
        if size != self.size:
            raise InputError(
                f"torchrun has started {self.size} ranks, but build.tensor_parallel_size is {size}; "
                "make them equal"
            )


def join(world: World, load: "Loader") -> Leader:
    """Returns on rank 0 only. The others run its engines for as long as it lives, and then exit."""
    global _leader
    if _leader:
        return _leader
    import torch

    from llmctl.runtime.parallel import group
    from llmctl.runtime.parallel.jobs import serve

    group.require_no_group()
    gpu = world.local_rank if torch.cuda.is_available() else None
    try:
        store = _store(world)
        links = [_connect(world, store)] if world.rank else _accept(world, store)
    except (OSError, RuntimeError) as error:
        raise LlmctlError(
            f"rank {world.rank} could not meet the other ranks at {world.address} ({error}); "
            "see that all have started, and that no firewall is between their machines"
        ) from error
    if world.rank == 0:
        Leader.owns_process = True
        _leader = Leader(links)
        with _leader.together():
            group.join(_leader, store, gpu, local=world.is_local)
            _leader.in_group = True
        return _leader
    speaks = world.rank == 1 or world.local_rank == 0
    follower = Follower(links[0], world.rank, world.size, speaks=speaks, linger=SECONDS_TO_LINGER)
    try:
        group.join(follower, store, gpu, local=world.is_local)
        serve(follower, load)
    except Exception as error:
        follower.fail(error)
    sys.exit(0)


def _store(world: World) -> "Store":
    import torch.distributed as dist

    ours = world.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    timeout = timedelta(seconds=SECONDS_TO_ARRIVE)
    store = dist.TCPStore(world.address, world.port, is_master=ours, timeout=timeout, wait_for_workers=False)
    # torchrun's store outlives its ranks, and may serve several programs of theirs in turn.
    turn = store.add(f"llmctl/turns/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{world.rank}", 1)
    return dist.PrefixStore(f"llmctl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{turn}", store)


def _accept(world: World, store: "Store") -> list[Link]:
    """Listen on a free port until each rank has come with the token that the store holds for it."""
    both = not world.is_local and socket.has_dualstack_ipv6()
    family, host = socket.AF_INET6 if both else socket.AF_INET, "127.0.0.1" if world.is_local else ""
    expected = {secrets.token_bytes(TOKEN_BYTES): rank for rank in range(1, world.size)}
    links, deadline = {}, time.monotonic() + SECONDS_TO_ARRIVE
    with socket.create_server((host, 0), family=family, dualstack_ipv6=both) as listener:
        for token, rank in expected.items():
            store.set(f"link/{rank}", f"{listener.getsockname()[1]} {token.hex()}")
        while expected:
            listener.settimeout(max(deadline - time.monotonic(), 0.01))
            connection, token = listener.accept()[0], b""
            connection.settimeout(5)
            with contextlib.suppress(OSError):
                token = connection.recv(TOKEN_BYTES, socket.MSG_WAITALL)
            if token in expected:
                links[expected.pop(token)] = Link(connection)
            else:
                connection.close()
    return [links[rank] for rank in sorted(links)]


def _connect(world: World, store: "Store") -> Link:
    port, token = store.get(f"link/{world.rank}").decode().split()
    connection = socket.create_connection(("127.0.0.1" if world.is_local else world.address, int(port)), 20)
    connection.sendall(bytes.fromhex(token))
    return Link(connection)

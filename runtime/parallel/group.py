"""This process's torch.distributed group: NCCL between GPUs, gloo between CPUs."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from llmctl.recipes.errors import InputError
from llmctl.runtime.backends.device import device_name
from llmctl.runtime.host.deadline import within
from llmctl.runtime.host.team import Team, ranks_ended
from llmctl.runtime.plugins.collective import collective

LOOPBACK = "127.0.0.1"
TO_CONNECT = timedelta(seconds=20)
"""Short, since nothing else interrupts the wait for a rank that dies just then."""
TO_ANSWER = timedelta(minutes=10)
"""A rank may be compiling kernels. One that dies is noticed by its link, not by this."""
SECONDS_TO_LEAVE = 5


def require_no_group() -> None:
    if dist.is_initialized():
        raise InputError(
            "this process has a torch.distributed group already, and tensor parallelism needs its own; "
            "shut down the LLM that has it, or start this one in another process"
        )


def open_store() -> dist.TCPStore:
    """A store on a free port. Left to itself, it would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(port: int) -> dist.TCPStore:
    return dist.TCPStore(LOOPBACK, port, timeout=TO_CONNECT)


def join(team: Team, store: dist.Store, gpu: int | None, *, local: bool, backend: str | None = None) -> None:
    """Form the group, with this rank on that GPU or on the CPU. `local` keeps it to loopback."""
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if gpu is not None:
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)
    # Each rank pads steps and draws tokens for itself, and only like devices are sure to do so alike.
    names = team.gather(device_name(device))
    for rank, name in enumerate(names):
        if name != names[0]:
            raise InputError(
                f"the ranks need devices of one kind, but rank 0 has {names[0]} and rank {rank} has {name}; "
                "choose like ones with CUDA_VISIBLE_DEVICES"
            )
    backend, hook = backend or ("gloo" if gpu is None else "nccl"), sys.excepthook
    with _environment(_loopback_only() if local else {}), collective():
        try:
            dist.init_process_group(
                backend,
                store=store,
                rank=team.rank,
                world_size=team.size,
                timeout=TO_CONNECT,
                device_id=device if backend == "nccl" else None,  # Connects now, not inside a step.
            )
        except BaseException:
            # torch numbers groups, also those that fail, and new ranks would not find one numbered 1.
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            leave()
            raise
        finally:
            sys.excepthook = hook  # torch's would mark every later traceback of the caller's with a rank.
    assert dist.group.WORLD
    dist.group.WORLD.set_timeout(TO_ANSWER)


def abort() -> None:
    """End NCCL's kernels, which would wait for a dead rank for ever. gloo's calls fail by themselves."""
    ranks_ended.set()
    if (world := dist.group.WORLD) and dist.get_backend() == "nccl":
        # It may not return until the CUDA graphs that hold its kernels are freed.
        threading.Thread(target=world.abort, daemon=True).start()


def leave() -> None:
    ranks_ended.clear()
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError, TimeoutError):
            within(SECONDS_TO_LEAVE, dist.destroy_process_group)


def _loopback_only() -> dict[str, str]:
    name = "lo0" if sys.platform == "darwin" else "lo"
    # NCCL's status service would listen on a fixed port.
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name, "NCCL_RAS_ENABLE": "0"}


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)

"""The program of the executor's process: start the engine, then carry out orders until the server goes."""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Mapping
from pathlib import Path

from llmctl.api import pipeline, selection
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.engine import Engine
from llmctl.runtime.executor import wire
from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.executor.messages import Order, Update
from llmctl.runtime.executor.thread import ExecutorThread
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import LoRARequest
from llmctl.serve.messages import Load, Ready, Start


def run(descriptor: int) -> None:
    connection = socket.socket(fileno=descriptor)
    link = Link(connection)
    if not (message := link.receive()):
        return
    start: Start = wire.decode(message[1], Start)
    recipe = Recipe.from_dict(start.recipe)
    opened = Engine.open(Path(os.fsdecode(start.engine))) if start.engine else None
    selection.meet_ranks(recipe, opened)
    with contextlib.closing(pipeline.engine_for(recipe, opened).start(recipe)) as started:
        adapters = {name: _adapter(started, name, folder) for name, folder in start.adapters.items()}
        started.executor.guidance.prepare()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A supervisor may signal us too, while we drain.
        carry_out_orders(connection, link, started, adapters)


def carry_out_orders(
    connection: socket.socket, link: Link, started: InprocClient, adapters: Mapping[str, Adapter]
) -> None:
    """An order names its adapter, which is too large to send each time."""
    errors: list[BaseException] = []
    told, nothing = Load(), Update()

    def report(update: Update) -> None:
        """Most orders change nothing yet, and waking the server for each would only delay the next step."""
        nonlocal told
        if (load := _load(started.executor)) != told or update != nothing:
            link.send(Kind.STEP, wire.encode((update, told := load)))

    def fail(error: BaseException) -> None:
        errors.append(error)
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    gc.freeze()  # A full collection would otherwise walk all of torch, in the middle of a step.
    setup = started.setup
    ready = Ready(os.fsencode(setup.checkpoint.folder), str(setup.dtype).removeprefix("torch."), setup.limits)
    link.send(Kind.VALUE, wire.encode(ready))
    with contextlib.closing(ExecutorThread(started.executor, report, fail)) as thread:
        while message := link.receive():
            order, adapter = wire.decode(message[1], tuple[Order, str | None])
            if adapter:
                order.adapter = adapters[adapter]
            thread.send(order)
    if errors:
        raise errors[0]


def _adapter(started: InprocClient, name: str, folder: bytes) -> Adapter:
    """One that the engine can't run fails the start, and not each request for it."""
    try:
        adapter = started.adapters.get(LoRARequest(name, 0, os.fsdecode(folder)))
        started.cancel(started.submit([0], SamplingParams(max_tokens=1), adapter))
    except InputError as error:
        raise InputError(f"--lora {name}: {error}") from error
    return adapter


def _load(executor: Executor) -> Load:
    scheduler = executor.scheduler
    usage = max(1 - pool.num_free / pool.capacity for pool in scheduler.cache.pools)
    return Load(len(scheduler.running), usage, scheduler.num_preemptions, executor.stats.steps)

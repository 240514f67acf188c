"""`llmctl serve` for one engine: HTTP and text in this process, and the step loop in another."""

from collections.abc import Callable
from contextlib import closing

import uvloop

from llmctl.serve.executor_process import ExecutorProcess
from llmctl.serve.listener import Listener
from llmctl.serve.options import HttpOptions, Served


def serve_engine(served: Served, http: HttpOptions, announce: Callable[[str], None]) -> None:
    """Runs until a signal, or raises if the executor stops. `announce` gets the URL once that answers."""
    with closing(Listener(http)) as listener, closing(ExecutorProcess(served)) as process:
        from llmctl.serve.app import create_app  # Only now, so that both processes import torch at once.
        from llmctl.serve.model import Model

        model = Model(served, process.wait_until_ready())

        async def run() -> None:
            executor = model.executor
            await executor.connect(process.connection)
            executor.listening.add_done_callback(lambda _: listener.stop())
            await listener.run(create_app(model, http.api_key), announce, executor.close)
            if executor.listening.done():
                executor.listening.result()
                raise process.failure()

        uvloop.run(run())

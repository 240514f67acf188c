"""An executor on a thread of its own, which takes orders from a queue and hands over each update."""

import queue
import threading
from collections.abc import Callable

from llmctl.runtime.executor.executor import Executor
from llmctl.runtime.executor.messages import Cancel, Order, Update


class ExecutorThread:
    """It carries out orders between steps, and sleeps when idle. Both callbacks run on this thread."""

    def __init__(
        self,
        executor: Executor,
        on_update: Callable[[Update], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._on_update, self._on_error = on_update, on_error
        self._thread = threading.Thread(
            target=self._run, args=(executor,), name="llmctl-executor", daemon=True
        )
        self._thread.start()

    def send(self, order: Order) -> None:
        self._orders.put(order)

    def cancel(self, request_id: int) -> None:
        self.send(Cancel(request_id))

    def close(self) -> None:
        """Cancel every request, and release the executor."""
        self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, executor: Executor) -> None:
        try:
            while self._take_orders(executor):
                if executor.has_work:
                    self._on_update(executor.step())
            self._on_update(executor.cancel_all())
        except BaseException as error:
            self._on_error(error)
        finally:
            executor.close()

    def _take_orders(self, executor: Executor) -> bool:
        """False once told to close. Orders that arrive meanwhile wait, so that steps are never starved."""
        for _ in range(self._orders.qsize() or int(not executor.has_work)):
            if (order := self._orders.get()) is None:
                return False
            self._on_update(executor.handle(order))
        return True

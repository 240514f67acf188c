"""The one thread that drives an executor, on behalf of any number of callers."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llmctl.api.handle import RequestHandle
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.scheduler.request import RequestOutput, SamplingParams

if TYPE_CHECKING:
    from llmctl.runtime.executor.executor import Executor
    from llmctl.runtime.lora.adapter import Adapter


class Driver:
    """Callers only post orders. The thread carries them out between steps, and sleeps when idle."""

    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self._orders: queue.SimpleQueue[tuple[RequestHandle, Callable[[], None]] | None] = queue.SimpleQueue()
        self._handles: dict[RequestOutput, RequestHandle] = {}
        self._requests: dict[RequestHandle, RequestOutput] = {}
        self._door = threading.RLock()  # Nothing is posted once `_closed` is set, so no order is stranded.
        self._closed: str | None = None
        self._thread = threading.Thread(target=self._run, name="llmctl-executor", daemon=True)
        self._thread.start()

    def submit(
        self, prompt_ids: Sequence[int], params: SamplingParams, prompt: str | None, adapter: "Adapter | None"
    ) -> RequestHandle:
        handle = RequestHandle(self._post_cancel)
        with self._door:
            if self._closed:
                raise LlmctlError(self._closed)
            self._orders.put(
                (handle, functools.partial(self._admit, handle, prompt_ids, params, prompt, adapter))
            )
        return handle

    def take_cache_events(self) -> list[dict[str, Any]]:
        with self._door:
            if self._closed:
                raise LlmctlError(self._closed)
            return self._executor.take_cache_events()

    def close(self) -> None:
        """Cancel every request and release the executor."""
        with self._door:
            self._closed = self._closed or "this LLM has been shut down; make a new one"
            self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post_cancel(self, handle: RequestHandle) -> None:
        self._orders.put((handle, functools.partial(self._cancel, handle)))

    def _run(self) -> None:
        try:
            while self._take_orders():
                if self._executor.has_work:
                    for request in self._executor.step():
                        self._publish(request)
            for handle in list(self._requests):
                self._cancel(handle)
        except BaseException as error:
            self._fail_all(error)
        finally:
            self._executor.close()
            del self._executor

    def _take_orders(self) -> bool:
        """False once told to close. Orders that arrive meanwhile wait, so that steps are never starved."""
        for _ in range(self._orders.qsize() or int(not self._executor.has_work)):
            order = self._orders.get()
            if order is None:
                return False
            order[1]()
        return True

    def _admit(
        self,
        handle: RequestHandle,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        prompt: str | None,
        adapter: "Adapter | None",
    ) -> None:
        try:
            request = self._executor.submit(prompt_ids, params, adapter)
        except Exception as error:
            handle.fail(error, refused=isinstance(error, InputError))
            return
        request.prompt = prompt
        self._handles[request], self._requests[handle] = handle, request

    def _cancel(self, handle: RequestHandle) -> None:
        if request := self._requests.get(handle):
            self._executor.cancel(request)
            self._publish(request)

    def _publish(self, request: RequestOutput) -> None:
        if handle := self._handles.get(request):
            if request.finished:
                del self._handles[request], self._requests[handle]
            handle.publish(request)

    def _fail_all(self, error: BaseException) -> None:
        with self._door:
            self._closed = f"the executor has stopped: {error}"
        waiting = list(self._requests)
        while not self._orders.empty():
            if order := self._orders.get():
                waiting.append(order[0])
        for handle in waiting:
            if not handle.done:
                handle.fail(error)

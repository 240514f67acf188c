"""`LLM`'s link to its executor, which runs on another thread. Nothing but messages crosses it."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llmctl.api.handle import RequestHandle
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.scheduler.params import SamplingParams

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient
    from llmctl.runtime.executor.messages import Update
    from llmctl.runtime.lora.adapter import Adapter
    from llmctl.runtime.text.replies.reply import Reply


class ClosedError(LlmctlError, RuntimeError):
    """The executor has been shut down, or has failed."""


class ThreadClient:
    """Any number of threads may submit. Each checks its own request, before the executor sees it."""

    def __init__(self, started: "InprocClient") -> None:
        from llmctl.runtime.executor.thread import ExecutorThread

        self._client = started.client
        self._handles: dict[int, RequestHandle] = {}
        self._lock = threading.RLock()  # Nothing is sent once `_closed` is set, so no request is stranded.
        self._closed: str | None = None
        self._exit_status = ClosedError.exit_status
        self._thread = ExecutorThread(started.executor, self._receive, self._fail_all)

    def submit(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        prompt: str | None,
        adapter: "Adapter | None",
        reply: "Reply | None" = None,
    ) -> RequestHandle:
        """Raises InputError for a request that is wrong in itself."""
        self._require_open()
        request, order = self._client.open(prompt_ids, params, adapter, reply)
        request.prompt = prompt
        handle = RequestHandle(lambda _: self._thread.cancel(request.request_id), request)
        with self._lock:
            self._require_open()
            self._handles[request.request_id] = handle
            self._thread.send(order)
        return handle

    def take_cache_events(self) -> list[dict[str, Any]]:
        with self._lock:
            self._require_open()
            return self._client.take_cache_events()

    def close(self) -> None:
        """Cancel every request and release the executor."""
        with self._lock:
            self._closed = self._closed or "this LLM has been shut down; make a new one"
        self._thread.close()
        self._client.adapters.clear()

    def _require_open(self) -> None:
        if self._closed:
            error = ClosedError(self._closed)
            error.exit_status = self._exit_status  # As for the requests that came before the failure.
            raise error

    def _receive(self, update: "Update") -> None:
        changes = self._client.apply(update)
        for order in changes.orders:
            self._thread.send(order)
        handles = self._handles
        for request, index in zip(changes.requests, changes.indices, strict=True):
            handles[request.request_id].mark(request, index)
        for request in dict.fromkeys(changes.requests):
            if request not in changes.ended:
                handles[request.request_id].publish(finished=False)
            elif error := changes.ended[request]:
                handles.pop(request.request_id).fail(InputError(error), refused=True)
            else:
                handles.pop(request.request_id).publish(finished=True)

    def _fail_all(self, error: BaseException) -> None:
        with self._lock:
            self._exit_status = getattr(error, "exit_status", ClosedError.exit_status)
            self._closed = f"the executor has stopped: {error}"
        while self._handles:
            self._handles.popitem()[1].fail(error)

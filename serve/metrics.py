"""What /metrics tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from llmctl.runtime.scheduler.request import RequestOutput
from llmctl.serve.messages import Load

SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 3) for digit in (1, 1.5, 2.5, 4, 6)]


class Metrics:
    def __init__(self, num_unfinished: Callable[[], int]) -> None:
        """`num_unfinished` counts sequences, whether they run or wait."""
        self.registry, self._load = CollectorRegistry(), Load()
        ProcessCollector(registry=self.registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"llmctl_{name}", text, registry=self.registry).set_function(read)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"llmctl_{name}", text, labels, registry=self.registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"llmctl_{name}_seconds", text, buckets=SECONDS, registry=self.registry)

        gauge("num_requests_running", "Sequences in the batch.", lambda: self._load.running)
        gauge(
            "num_requests_waiting",
            "Sequences in the queue.",
            lambda: max(num_unfinished() - self._load.running, 0),
        )
        gauge("kv_cache_usage_ratio", "The share of blocks in use.", lambda: self._load.cache_usage)
        gauge("prefix_cache_hit_ratio", "Cached over all prompt tokens, since the start.", self._hit_ratio)
        self._cached = self._prompted = 0
        self._prompt_tokens = counter("prompt_tokens", "Of the prompts that have been run.")
        self._cached_tokens = counter("prompt_tokens_cached", "Those of them found in the KV cache.")
        self._generated = counter("generation_tokens", "Output tokens.")
        self._steps = counter("steps", "Forward passes.")
        self._preemptions = counter("preemptions", "Sequences sent back to the queue for lack of blocks.")
        self._finished = counter("sequences_finished", "By why they ended.", "reason")
        self.refused = counter("requests_refused", "Requests that found the queue full.")
        self._ttft = histogram("time_to_first_token", "From a request's arrival.")
        self._tpot = histogram("time_per_output_token", "A sequence's mean, after its first token.")
        self._e2e = histogram("e2e_request_latency", "From a request's arrival to a sequence's last token.")

    def count_update(self, load: Load, num_tokens: int) -> None:
        self._steps.inc(load.steps - self._load.steps)
        self._preemptions.inc(load.preemptions - self._load.preemptions)
        self._generated.inc(num_tokens)
        self._load = load

    def count_request(self, request: RequestOutput, arrival: float) -> None:
        """One that has ended. Both processes' `perf_counter` is the machine's monotonic clock."""
        if any(output.token_ids for output in request.outputs):
            self._prompt_tokens.inc(len(request.prompt_token_ids))
            self._cached_tokens.inc(request.cached_tokens)
            self._prompted += len(request.prompt_token_ids)
            self._cached += request.cached_tokens
        for output in request.outputs:
            self._finished.labels(output.finish_reason).inc()
            if times := output.token_times:
                self._ttft.observe(times[0] - arrival)
            if len(times) > 1:
                self._tpot.observe((times[-1] - times[0]) / (len(times) - 1))
            if output.finish_reason in ("stop", "length"):
                self._e2e.observe(times[-1] - arrival)

    def _hit_ratio(self) -> float:
        return self._cached / max(self._prompted, 1)

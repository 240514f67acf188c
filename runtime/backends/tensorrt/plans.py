"""An engine's plans, loaded on the GPU."""

import contextlib
import logging
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.tensorrt.library import Library
from llmctl.runtime.backends.tensorrt.plugin import register_plugins
from llmctl.runtime.host.files import replacing
from llmctl.runtime.host.machine import RTX

logger = logging.getLogger(__name__)

COMPILING_THREADS = 8


class Run(NamedTuple):
    """Every tensor is contiguous, and starts where its allocation does."""

    plan: str
    inputs: Mapping[str, torch.Tensor]
    outputs: Mapping[str, torch.Tensor]


class Plans:
    """Plans that run one after another, and so share one activation buffer and their compiled kernels.

    TensorRT-RTX's kernels for any shape are ten times slower than those for one, which by default it
    compiles in the background. That would race the capture of a CUDA graph and freeze the slow kernels into
    it, so each shape's are compiled on its first run. The plans named in `any_size` have no GEMM, and keep
    the general kernels.

    Kernels are read from `cache_file`, or else from `built_kernels`, and are saved to the former.
    """

    def __init__(
        self,
        library: Library,
        files: Sequence[Path],
        device: torch.device,
        *,
        cache_file: Path | None = None,
        built_kernels: Path | None = None,
        any_size: Collection[str] = (),
    ) -> None:
        self._library, self._device = library, device
        self._cache_file, self._cache, self._saved_bytes = cache_file, None, 0
        self._built_kernels, self._any_size = built_kernels, any_size
        self._stream = torch.cuda.Stream(device)
        if library.name != RTX:
            register_plugins(library.trt)
        self._runtime = library.trt.Runtime(library.logger)
        self._engines = {file.name: self._load(file) for file in files}
        self._configs = {
            name: self._config(name) for name in self._engines
        }  # No context keeps its own alive.
        needed = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._activations = torch.empty(max(needed, 1), dtype=torch.uint8, device=device)
        self._contexts = dict(zip(self._engines, self._on_threads(self._context, self._engines), strict=True))
        self._shapes: dict[str, list[torch.Size]] = {}
        self.weight_bytes = sum(file.stat().st_size for file in files)

    @classmethod
    def of(
        cls, library: Library, folder: Path, program: Program, device: torch.device, **files: Path
    ) -> Self:
        """The plans of a program, which lie in `folder`."""
        any_size = {step.plan for step in program.plans if not step.has_gemm}
        return cls(
            library, [folder / step.plan for step in program.plans], device, any_size=any_size, **files
        )

    @property
    def has_kernels(self) -> bool:
        """Whether any were read or saved."""
        return self._saved_bytes > 0

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        """Where plans run: the current stream, unless it is the default one, which TensorRT waits on."""
        current = torch.cuda.current_stream(self._device)
        if current.cuda_stream:
            yield
            return
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def run(self, plan: str, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor]) -> None:
        """Fill `outputs`."""
        run, context = Run(plan, inputs, outputs), self._contexts[plan]
        shapes = [tensor.shape for tensor in inputs.values()]
        if self._shapes.get(plan) != shapes:
            if self._lay_out(context, run) > self._activations.nbytes:
                raise self._library.failure(f"fit {plan} in the memory that it had asked for")
            context.set_device_memory(self._activations.data_ptr(), self._activations.nbytes)
            self._shapes[plan] = shapes
        self._bind(context, run)
        self._execute(context, plan, torch.cuda.current_stream(self._device))

    def compile(self, runs: Iterable[Run], advance: Callable[[int], None]) -> None:
        """Runs them side by side, for the kernels that this leaves in the cache.

        Each needs a context and memory of its own. Once half of the free memory is taken, the rest are left
        to compile when they first run.
        """
        stream, ready = torch.cuda.current_stream(self._device), []
        reserve = torch.cuda.mem_get_info(self._device)[0] // 2
        for run in runs:
            context = self._context(run.plan)
            size = max(self._lay_out(context, run), 1)
            if torch.cuda.mem_get_info(self._device)[0] - size < reserve:
                break
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            context.set_device_memory(memory.data_ptr(), size)
            self._bind(context, run)
            ready.append((context, run, memory))
        for _ in self._on_threads(lambda each: self._execute(each[0], each[1].plan, stream), ready):
            advance(1)
        stream.synchronize()

    def save_kernels(self) -> None:
        """Keep what has been compiled for the next start, if there is anything new."""
        if self._cache is None or self._cache_file is None:
            return
        blob = self._cache.serialize()
        if blob is None or blob.nbytes == self._saved_bytes:
            return
        try:
            with replacing(self._cache_file) as partial:
                partial.write_bytes(blob)
        except OSError as error:
            logger.warning("TensorRT's kernels were not kept, so the next start compiles them: %s", error)
        self._saved_bytes = blob.nbytes

    def _load(self, file: Path) -> Any:
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as plan:
            engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise self._library.failure(f"load {file}")
        return engine

    def _config(self, plan: str) -> Any:
        trt = self._library.trt
        ours = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.name != RTX:
            return ours
        config = self._engines[plan].create_runtime_config()
        config.set_execution_context_allocation_strategy(ours)
        strategies = trt.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.NONE if plan in self._any_size else strategies.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        config.set_runtime_cache(self._kernel_cache(config))
        return config

    def _context(self, plan: str) -> Any:
        context = self._engines[plan].create_execution_context(self._configs[plan])
        if context is None:
            raise self._library.failure(f"prepare {plan}")
        return context

    def _lay_out(self, context: Any, run: Run) -> int:
        """The bytes that the plan's own values take at these shapes. The context gets them afterwards."""
        for name, tensor in run.inputs.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise self._library.failure(f"give {run.plan} a {tuple(tensor.shape)} {name}")
        return int(context.update_device_memory_size_for_shapes())

    def _bind(self, context: Any, run: Run) -> None:
        for name, tensor in (*run.inputs.items(), *run.outputs.items()):
            if not context.set_tensor_address(name, tensor.data_ptr()):
                raise self._library.failure(f"bind {name} of {run.plan}")

    def _execute(self, context: Any, plan: str, stream: torch.cuda.Stream) -> None:
        if not context.execute_async_v3(stream.cuda_stream):
            raise self._library.failure(f"run {plan}")

    def _on_threads(self, call: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Only for the calls that compile, which release the GIL. TensorRT needs that to log, so a call that
        keeps it must not run meanwhile: it might wait for a lock of the thread that logs."""

        def on_device(item: Any) -> Any:
            with torch.cuda.device_of(self._activations):
                return call(item)

        with ThreadPoolExecutor(COMPILING_THREADS) as pool:
            yield from pool.map(on_device, items)

    def _kernel_cache(self, config: Any) -> Any:
        if self._cache is None:
            self._cache = cache = config.create_runtime_cache()
            for file in filter(None, (self._cache_file, self._built_kernels)):
                with contextlib.suppress(OSError):
                    # It refuses one from another GPU, driver or release.
                    if (blob := file.read_bytes()) and cache.deserialize(blob):
                        self._saved_bytes = len(blob)
                        break
        return self._cache

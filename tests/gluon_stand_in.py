"""Runs a Gluon kernel's source on a CPU, for which Triton has no interpreter. Each warpgroup is a thread.

It follows addresses, masks and the phases of barriers, and ignores layouts. Asynchronous work happens as late
as it may, so a buffer that is released too soon shows in the result.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, SimpleNamespace

import torch
from triton.language import constexpr

PATIENCE = 20
"""Seconds after which a wait counts as a deadlock."""
own = threading.local()


class Pointer:
    def __init__(self, memory, at=0):
        self.memory, self.at = memory.view(-1), torch.as_tensor(at)
        self.dtype = SimpleNamespace(element_ty=memory.dtype)

    def __add__(self, offsets):
        return Pointer(self.memory, self.at + offsets)


def load(pointer, mask=True, other=0, **_):
    at, mask = torch.broadcast_tensors(pointer.at, torch.as_tensor(mask))
    assert (at[mask] >= 0).all()
    values = torch.full(at.shape, other).to(pointer.memory.dtype)
    values[mask] = pointer.memory[at[mask]]
    return values


def store(pointer, values, mask):
    at, mask = torch.broadcast_tensors(pointer.at, mask)
    pointer.memory[at[mask]] = values[mask]


class Shared:
    def __init__(self, values):
        self.values, self.dtype, self.store = values, values.dtype, values.copy_

    def index(self, index):
        return Shared(self.values[int(index)])

    def slice(self, start, length):
        return Shared(self.values[start : start + length])

    def permute(self, order):
        return Shared(self.values.permute(order))


class Barrier:
    def init(self, count):
        self.count, self.arrivals, self.changed = count, 0, threading.Condition()

    def arrive(self):
        with self.changed:
            self.arrivals += 1
            self.changed.notify_all()

    def wait(self, phase):
        with self.changed:
            assert self.changed.wait_for(lambda: self.arrivals // self.count % 2 != phase, PATIENCE), (
                "deadlock"
            )


def allocate(dtype, shape, layout):
    if dtype == torch.int64:
        return SimpleNamespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
    return Shared(torch.full(shape, torch.nan).to(dtype))


def start_product(a, b, acc, *, use_acc=True, is_async):
    own.products.append(product := SimpleNamespace(result=None))
    a = a.values if isinstance(a, Shared) else a
    product.compute = lambda: a.float() @ b.values.float() + (getattr(acc, "result", acc) if use_acc else 0)
    return product


def await_products(outstanding, deps):
    while len(own.products) > outstanding:
        product = own.products.pop(0)
        product.result = product.compute()
    results = [getattr(each, "result", each) for each in deps]
    return results if len(deps) > 1 else results[0]


def finish_copies(barrier):
    while own.copies:
        buffer, *source = own.copies.pop()
        buffer.store(load(*source))


def warp_specialize(partitions, warps, registers):
    def run(function, arguments, program=own.program):
        own.program, own.products, own.copies = program, [], []
        function(*arguments)

    with ThreadPoolExecutor(len(partitions)) as pool:
        for future in [pool.submit(run, *partition) for partition in partitions]:
            future.result()


def nothing(*_, **__):
    pass


def elementwise(function):
    return lambda *values: function(*map(torch.as_tensor, values))


LAYOUTS = "BlockedLayout", "SliceLayout", "DotOperandLayout", "NVMMADistributedLayout"
LANGUAGE = SimpleNamespace(
    **dict.fromkeys(LAYOUTS, nothing),
    **{name: elementwise(getattr(torch, name)) for name in ("where", "minimum", "maximum")},
    **{name: getattr(torch, name) for name in ("abs", "exp2", "rsqrt", "sigmoid", "clamp", "sum")},
    **{name: getattr(torch, name) for name in ("float16", "float32", "int64")},
    float8e4nv=torch.float8_e4m3fn,
    NVMMASharedLayout=SimpleNamespace(get_default_for=nothing),
    constexpr=int,
    static_range=range,
    load=load,
    store=store,
    allocate_shared_memory=allocate,
    warp_specialize=warp_specialize,
    program_id=lambda axis: own.program[0],
    num_programs=lambda axis: own.program[1],
    arange=lambda start, end, layout: torch.arange(start, end),
    full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype),
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
    convert_layout=lambda values, layout, **_: values,
    cdiv=lambda a, b: (a + b - 1) // b,
    max=torch.amax,
    split=lambda values: values.unbind(-1),
    join=lambda *values: torch.stack(values, dim=-1),
)
STAND_INS = {
    "gl": LANGUAGE,
    "tl": LANGUAGE,
    "mbarrier": SimpleNamespace(
        init=Barrier.init, arrive=Barrier.arrive, wait=Barrier.wait, MBarrierLayout=nothing
    ),
    "async_copy": SimpleNamespace(
        async_copy_global_to_shared=lambda *copy: own.copies.append(copy), mbarrier_arrive=finish_copies
    ),
    "warpgroup_mma": start_product,
    "warpgroup_mma_wait": await_products,
    "prefetch": load,
    "await_inputs": nothing,
    "fence_async_shared": nothing,
}


def on_cpu(value):
    """A kernel's function with stand-ins for all that it names, or an argument for such a function."""
    if isinstance(value, torch.Tensor):
        return Pointer(value)
    if isinstance(value, constexpr):
        return value.value
    if isinstance(value, tuple):
        return type(value)(*map(on_cpu, value))
    if not isinstance(function := getattr(value, "fn", None), FunctionType):
        return value
    names = set(function.__code__.co_names) & set(function.__globals__)
    scope = {name: STAND_INS.get(name) or on_cpu(function.__globals__[name]) for name in names}
    return FunctionType(function.__code__, scope)


class Kernel:
    """Takes the place of a kernel. Its programs run one after another."""

    def __init__(self, kernel):
        self._function = on_cpu(kernel)

    def __getitem__(self, grid):
        def launch(*arguments, **_):
            for program in range(grid[0]):
                own.program = program, grid[0]
                self._function(*map(on_cpu, arguments))

        return launch

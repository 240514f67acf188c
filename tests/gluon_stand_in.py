"""Runs a Gluon kernel's source on a CPU, for which Triton has no interpreter. Each partition is a thread.

It follows addresses, masks and the phases of barriers, and ignores layouts. A product reads its operands as
late as it may, so a buffer that is released too soon shows in the result. An argument named `x` is the input,
which may be read only after the wait for the kernel before.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import FunctionType, SimpleNamespace

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import constexpr

from tests.gluon_memory import (
    Barrier,
    Descriptor,
    Pointer,
    Shared,
    Tile,
    allocate,
    atomic_add,
    load,
    own,
    store,
)
from tests.ptx import run_on_pairs


def start_product(a, b, acc, *, use_acc=True, is_async):
    own.products.append(started := SimpleNamespace(result=None))
    a = a.values if isinstance(a, Shared) else a
    started.compute = lambda: a.float() @ b.values.float() + (getattr(acc, "result", acc) if use_acc else 0)
    return started


def await_products(outstanding, deps):
    while len(own.products) > outstanding:
        started = own.products.pop(0)
        started.result = started.compute()
    results = [each if getattr(each, "result", None) is None else each.result for each in deps]
    return results if len(deps) > 1 else results[0]


def finish_copies(outstanding):
    """All but so many groups. None ends a group."""
    while own.copies and (not outstanding or own.copies.count(None) > outstanding):
        if copy := own.copies.pop(0):
            copy[0].store(load(*copy[1:]))


def await_inputs(*_):
    own.has_waited = True


def launch_dependents():
    assert own.has_waited


def prefetch_bytes(starts, size):
    assert size % 16 == 0
    assert not (starts.at % 16).any()
    load(starts), load(starts + (size - 1))


def run(function, arguments, program, grid, has_waited=False):
    own.program, own.grid, own.has_waited, own.products, own.copies = program, grid, has_waited, [], []
    function(*arguments)
    assert not own.products


def warp_specialize(partitions, warps, registers):
    with ThreadPoolExecutor(len(partitions)) as pool:
        for future in [pool.submit(run, *each, own.program, own.grid, own.has_waited) for each in partitions]:
            future.result()


def nothing(*_, **__):
    pass


def first(value, *_, **__):
    return value


def elementwise(function):
    return lambda *values: function(*map(torch.as_tensor, values))


LAYOUTS = "BlockedLayout", "SliceLayout", "DotOperandLayout", "NVMMADistributedLayout", "SwizzledSharedLayout"
TYPES = "float16", "bfloat16", "float32", "int16", "int32", "int64"
LANGUAGE = SimpleNamespace(
    **dict.fromkeys((*LAYOUTS, "DistributedLinearLayout", "debug_barrier", "static_assert"), nothing),
    **{name: elementwise(getattr(torch, name)) for name in ("where", "minimum", "maximum")},
    **{name: getattr(torch, name) for name in (*TYPES, "abs", "exp2", "rsqrt", "sigmoid", "clamp", "sum")},
    **dict.fromkeys(("convert_layout", "pointer_type", "multiple_of", "max_contiguous"), first),
    float8e4nv=torch.float8_e4m3fn,
    NVMMASharedLayout=SimpleNamespace(get_default_for=nothing),
    constexpr=int,
    static_range=range,
    load=load,
    store=store,
    atomic_add=atomic_add,
    broadcast=torch.broadcast_tensors,
    allocate_shared_memory=allocate,
    warp_specialize=warp_specialize,
    program_id=lambda axis: own.program[axis],
    num_programs=lambda axis: own.grid[axis],
    num_warps=lambda: 4,
    arange=lambda start, end, layout: torch.arange(start, end).as_subclass(Tile),
    full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype).as_subclass(Tile),
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype).as_subclass(Tile),
    cast=lambda value, dtype: torch.as_tensor(value).to(dtype),
    cdiv=lambda a, b: (a + b - 1) // b,
    fdiv=torch.div,
    max=torch.amax,
    split=lambda values: values.unbind(-1),
    join=lambda *values: torch.stack(values, dim=-1),
    inline_asm_elementwise=lambda code, _, operands, dtype, *__: run_on_pairs(code, operands).view(dtype),
)
HOPPER = {
    "mbarrier": SimpleNamespace(
        **{name: getattr(Barrier, name) for name in ("init", "arrive", "expect", "wait")},
        MBarrierLayout=nothing,
    ),
    "async_copy": SimpleNamespace(
        commit_group=lambda: own.copies.append(None),
        wait_group=finish_copies,
        mbarrier_arrive=lambda barrier: finish_copies(0),
    ),
    "async_load": lambda *copy: own.copies.append(copy),
    "tma_load": Descriptor.copy,
    "mma_v2": lambda a, b, acc: a.float() @ b.float() + acc,
    "warpgroup_mma": start_product,
    "warpgroup_mma_init": first,
    "warpgroup_mma_wait": await_products,
    "fence_async_shared": nothing,
}
STAND_INS = {
    **HOPPER,
    **dict.fromkeys(("gl", "tl"), LANGUAGE),
    **dict.fromkeys(("await_inputs", "gdc_wait"), await_inputs),
    "hopper": SimpleNamespace(**HOPPER),
    "gdc_launch_dependents": launch_dependents,
    "prefetch_bytes": prefetch_bytes,
    "prefetch": lambda pointer: load(Pointer(pointer.memory, pointer.at)),
}


def on_cpu(value, name=""):
    """A kernel's function with stand-ins for all that it names, or an argument for such a function."""
    if isinstance(value, torch.Tensor):
        return Pointer(value, is_input=name == "x")
    if isinstance(value, TensorDescriptor):
        return Descriptor(value, is_input=name == "x")
    if isinstance(value, constexpr):
        return value.value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(on_cpu, value))
    if not isinstance(function := getattr(value, "fn", None), FunctionType):
        return value
    names = set(function.__code__.co_names) & set(function.__globals__)
    scope = {name: STAND_INS.get(name) or on_cpu(function.__globals__[name]) for name in names}
    return FunctionType(function.__code__, scope)


class Kernel:
    """Takes the place of a kernel. Its programs run one after another."""

    def __init__(self, kernel):
        self._function, self._names = on_cpu(kernel), kernel.fn.__code__.co_varnames

    def __getitem__(self, grid):
        def launch(*arguments, **_):
            for program in product(*map(range, grid)):
                own.barriers = []
                run(self._function, list(map(on_cpu, arguments, self._names)), program, grid)
                assert not any(barrier.bytes_due for barrier in own.barriers)

        return launch

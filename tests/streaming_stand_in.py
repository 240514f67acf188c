"""Runs the streaming GEMM's source in PyTorch, since Gluon has no interpreter.

It follows indices and the order of things: a wait that would hang fails, and a product reads its operands
only when it is waited for. It knows nothing of layouts, warps or PTX.
"""

from itertools import product
from types import FunctionType, SimpleNamespace

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from llmctl.runtime.kernels import streaming_gemm


class Tile(torch.Tensor):
    type = SimpleNamespace(layout=None)

    def index(self, at):
        return self[at]

    def slice(self, start, length, dim=0):
        return self.narrow(dim, start, length)

    def load(self, layout):
        return self.clone()


class Pointer:
    def __init__(self, tensor, at=0):
        self.flat, self.at, self.dtype = tensor.view(-1), at, SimpleNamespace(element_ty=tensor.dtype)

    def __add__(self, offset):
        return Pointer(self.flat, self.at + offset)

    def load(self, mask=True, other=0.0):
        return torch.where(torch.as_tensor(mask), self.flat[self.at * mask], other)

    def store(self, values, mask):
        self.flat[self.at[mask]] = values[mask]


class Descriptor:
    def __init__(self, host):
        self.view, self.strides, self.layout = (
            host.base.as_strided(host.shape, host.strides),
            host.strides,
            None,
        )
        self.dtype = SimpleNamespace(primitive_bitwidth=8 * host.base.itemsize, own=host.base.dtype)
        nbytes = torch.Size(host.block_shape).numel() * host.base.itemsize
        self.block_type = SimpleNamespace(shape=list(host.block_shape), nbytes=nbytes)


class Program:
    """Stands in for `gl`, `tl`, `hopper`, `mbarrier` and `tma` at once."""

    int32, int64, float32, bfloat16 = torch.int32, torch.int64, torch.float32, torch.bfloat16
    static_range = range
    load, store = staticmethod(Pointer.load), staticmethod(Pointer.store)
    sum, exp2, fdiv = staticmethod(torch.sum), staticmethod(torch.exp2), staticmethod(torch.div)

    def __init__(self, ids, grid, warps, x):
        self.program_id, self.num_programs, self.num_warps = ids.__getitem__, grid.__getitem__, lambda: warps
        self.x, self.waited, self.running, self.barriers = x, False, [], []

    def __getattr__(self, name):
        assert name.endswith("Layout") or name in ("fence_async_shared", "debug_barrier"), name
        return lambda *arguments: None

    def allocate_shared_memory(self, dtype, shape, layout):
        if dtype is torch.int64:
            self.barriers = [SimpleNamespace(due=0, phases=0) for _ in range(shape[0])]
            return SimpleNamespace(index=self.barriers.__getitem__)
        return torch.zeros(shape, dtype=dtype.own).as_subclass(Tile)

    def init(self, barrier, count):
        assert count == 1

    def expect(self, barrier, size, wanted):
        assert not (wanted and barrier.due)
        barrier.due += size * wanted

    def async_copy_global_to_shared(self, source, at, barrier, slot, wanted):
        if wanted:
            assert self.waited or source is not self.x
            inside = source.view[tuple(slice(a, a + n) for a, n in zip(at, slot.shape, strict=True))]
            slot.zero_()[tuple(map(slice, inside.shape))] = inside
            barrier.due -= slot.nbytes
            barrier.phases += barrier.due == 0

    def wait(self, barrier, phase):
        assert barrier.due == 0
        assert barrier.phases % 2 != phase

    def gdc_wait(self):
        self.waited = True

    def gdc_launch_dependents(self):
        assert self.waited

    def warpgroup_mma(self, left, right, acc, is_async):
        self.running.append((left, right))
        return acc

    def warpgroup_mma_wait(self, count, sums):
        while len(self.running) > count:
            left, right = self.running.pop(0)
            sums[0] += left.float() @ right.float()
        return sums[0]

    def warpgroup_mma_init(self, acc):
        return acc

    def inline_asm_elementwise(self, code, constraints, operands, dtype, is_pure, pack):
        words, groups, shift = operands
        scale, zero = groups.contiguous().view(dtype).split(1, dim=1)
        return ((words >> shift & 15).to(dtype) - zero) * scale

    def arange(self, start, end, layout):
        return torch.arange(start, end).as_subclass(Tile)

    def full(self, shape, value, dtype, layout):
        return torch.full(shape, value, dtype=dtype).as_subclass(Tile)

    def zeros(self, shape, dtype, layout):
        return self.full(shape, 0, dtype, layout)

    def where(self, condition, yes, no):
        return torch.where(condition, yes, no) if torch.is_tensor(condition) else yes if condition else no

    def minimum(self, a, b):
        return a.clamp(max=b) if torch.is_tensor(a) else min(a, b)

    def cdiv(self, a, b):
        return (a + b - 1) // b

    def split(self, pairs):
        return pairs.unbind(-1)


class Kernel:
    def __getitem__(self, grid):
        def launch(out, *others, num_warps, launch_pdl):
            out.copy_(torch.full(out.shape, torch.nan))
            arguments = [_on_device(each) for each in (out, *others)]
            for ids in product(*map(range, grid)):
                program = Program(ids, grid, num_warps, arguments[1])
                _functions(program)["streaming_gemm_kernel"](*arguments)
                assert not any(barrier.due for barrier in program.barriers)

        return launch


def _on_device(argument):
    if isinstance(argument, TensorDescriptor):
        return Descriptor(argument)
    return Pointer(argument) if torch.is_tensor(argument) else argument


def _functions(program):
    names = vars(streaming_gemm) | dict.fromkeys(["gl", "tl", "hopper", "mbarrier", "tma"], program)
    names |= {"gdc_wait": program.gdc_wait, "gdc_launch_dependents": program.gdc_launch_dependents}
    names |= {
        name: FunctionType(each.fn.__code__, names) for name, each in names.items() if "fn" in dir(each)
    }
    names["narrow"] = torch.Tensor.to
    return names

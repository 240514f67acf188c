"""The registers, memories and barriers of gluon_stand_in.py."""

import threading
from types import SimpleNamespace

import torch

PATIENCE = 20
"""Seconds after which a wait counts as a deadlock."""
own = threading.local()


class Tile(torch.Tensor):
    """A value in registers. No operator changes it in place."""

    type = SimpleNamespace(layout=None)
    __iadd__, __isub__, __imul__ = torch.Tensor.__add__, torch.Tensor.__sub__, torch.Tensor.__mul__

    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else super().to(dtype)


class Pointer:
    def __init__(self, memory, at=0, is_input=False):
        self.memory, self.at, self.is_input = memory.view(-1), torch.as_tensor(at), is_input
        self.dtype = SimpleNamespace(element_ty=memory.dtype)

    def __add__(self, offsets):
        return Pointer(self.memory, self.at + offsets, self.is_input)

    def __getitem__(self, axes):
        return Pointer(self.memory, self.at[axes], self.is_input)

    def to(self, dtype):
        at, rest = divmod(int(self.at) * self.memory.itemsize, dtype.itemsize)
        assert not rest
        return Pointer(self.memory.view(dtype), at, self.is_input)


def load(pointer, mask=True, other=0, **_):
    at, mask = torch.broadcast_tensors(pointer.at, torch.as_tensor(mask))
    assert (at[mask] >= 0).all()
    assert own.has_waited or not pointer.is_input
    values = torch.full(at.shape, other).to(pointer.memory.dtype)
    values[mask] = pointer.memory[at[mask]]
    return values.as_subclass(Tile)


def store(pointer, values, mask=True):
    at, values, mask = torch.broadcast_tensors(*map(torch.as_tensor, (pointer.at, values, mask)))
    pointer.memory[at[mask]] = values[mask].to(pointer.memory.dtype)


def atomic_add(pointer, value, sem):
    store(pointer, (before := load(pointer)) + value)
    return before


class Descriptor:
    def __init__(self, host, is_input):
        self.view, self.is_input, self.layout = host.base.as_strided(host.shape, host.strides), is_input, None
        self.dtype = SimpleNamespace(primitive_bitwidth=8 * host.base.itemsize, own=host.base.dtype)
        nbytes = torch.Size(host.block_shape).numel() * host.base.itemsize
        self.block_type = SimpleNamespace(shape=list(host.block_shape), nbytes=nbytes)

    def copy(self, at, barrier, buffer, wanted=True):
        """What lies beyond the tensor's ends arrives as zeros."""
        if wanted:
            assert own.has_waited or not self.is_input
            inside = self.view[tuple(slice(a, a + n) for a, n in zip(at, buffer.shape, strict=True))]
            buffer.values.zero_()[tuple(map(slice, inside.shape))] = inside
            barrier.update(0, -buffer.values.nbytes)


class Shared:
    def __init__(self, values):
        self.values, self.dtype, self.shape, self.store = values, values.dtype, values.shape, values.copy_

    def index(self, index):
        return Shared(self.values[int(index)])

    def slice(self, start, length, dim=0):
        return Shared(self.values.narrow(dim, start, length))

    def permute(self, order):
        return Shared(self.values.permute(order))

    def reshape(self, shape):
        return Shared(self.values.view(shape))

    def load(self, layout):
        return self.values.clone().as_subclass(Tile)

    def _keep_alive(self):
        pass


class Barrier:
    def init(self, count):
        self.count, self.arrivals, self.bytes_due, self.phase = count, 0, 0, 0
        self.changed = threading.Condition()

    def update(self, arrivals, size):
        with self.changed:
            self.arrivals, self.bytes_due = self.arrivals + arrivals, self.bytes_due + size
            assert self.arrivals <= self.count
            if self.arrivals == self.count and not self.bytes_due:
                self.arrivals, self.phase = 0, 1 - self.phase
                self.changed.notify_all()

    def arrive(self):
        self.update(1, 0)

    def expect(self, size, wanted=True):
        if wanted:
            self.update(1, size)

    def wait(self, phase):
        with self.changed:
            assert self.changed.wait_for(lambda: self.phase != phase, PATIENCE), "deadlock"


def allocate(dtype, shape, layout, values=None):
    if values is not None:
        return Shared(values)
    if dtype == torch.int64:
        own.barriers += (barriers := [Barrier() for _ in range(shape[0])])
        return SimpleNamespace(index=barriers.__getitem__)
    return Shared(torch.full(shape, torch.nan).to(getattr(dtype, "own", dtype)))

"""Interprets the few instructions of PTX with which INT4 weights are widened."""

from functools import partial

import torch


def _halves(word):
    return torch.stack(torch.broadcast_tensors(word, word >> 16), dim=-1).to(torch.int16)


def _word(halves):
    return halves[..., 0].long() & 0xFFFF | (halves[..., 1].long() & 0xFFFF) << 16


def _fma(dtype, *words):
    a, b, c = (_halves(word).view(dtype).double() for word in words)
    return _word((a * b + c).to(dtype).view(torch.int16))


def _permute(low, high, selectors):
    both = low | high << 32
    return sum((both >> 8 * (int(selectors) >> 4 * at & 7) & 255) << 8 * at for at in range(4))


def _look_up(a, b, c, table):
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": torch.bitwise_and,
    "xor.b32": torch.bitwise_xor,
    "shl.b32": torch.bitwise_left_shift,
    "shr.u32": torch.bitwise_right_shift,
    "mad.lo.s32": lambda a, b, c: a * b + c,
    "prmt.b32": _permute,
    "lop3.b32": _look_up,
    "fma.rn.bf16x2": partial(_fma, torch.bfloat16),
    "fma.rn.f16x2": partial(_fma, torch.float16),
}


def run_on_pairs(code, operands):
    """As inline assembly that takes two neighbours at a time, and gives two results of 16 bits."""
    tiles, inputs = torch.broadcast_tensors(*(each.as_subclass(torch.Tensor) for each in operands)), []
    for pairs in (tile.unflatten(-1, (-1, 2)) for tile in tiles):
        inputs += [_word(pairs)] if pairs.itemsize == 2 else (pairs.long() & 0xFFFFFFFF).unbind(-1)
    registers = {f"${at}": value for at, value in enumerate(inputs, start=1)}
    for line in code.strip("{;}").split(";")[1:]:
        instruction, target, *sources = line.replace(",", " ").split()
        values = [registers[name] if name in registers else torch.tensor(int(name, 0)) for name in sources]
        registers[target] = INSTRUCTIONS[instruction](*values) & 0xFFFFFFFF
    return _halves(registers["$0"]).flatten(-2).as_subclass(type(operands[0]))

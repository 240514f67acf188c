"""Random steps of a gated delta net, shared by the interpreter's tests, the GPU's, and the tuner."""

from dataclasses import replace

import torch

from llmctl.runtime.kernels.delta_args import DeltaNetState
from llmctl.runtime.kernels.delta_net import Launch
from llmctl.runtime.plugins.delta_net import GatedDeltaNet
from llmctl.runtime.weights.fp8 import narrow, widen
from tests.kernel_cases import poisoned_output, random_tensor, relative_error

QWEN_27B = GatedDeltaNet(0, 16, 48, 128, 128, 4, 1e-6)
QWEN_35B = GatedDeltaNet(0, 16, 32, 128, 128, 4, 1e-6)
EMPTY = (0, 0, 0)
RAGGED = (
    [0, 1, 2, 3, 900],
    [
        (7, 1, 1),
        (0, 1000, 1000),
        EMPTY,
        (2, 17, 17),
        (64, 129, 125),
        (0, 16, 16),
        (30, 9, 2),
        (5, 64, 64),
        EMPTY,
    ],
)


def delta_case(op, decodes, chunks, *, dtype, device, padding=0):
    """A step with decodes at the given positions, `(position, rows, kept rows)` chunks, and rows of padding.

    Slots are shuffled, and what a new sequence or no sequence finds in them is NaN.
    """
    sequences = [(position, 1, 1) for position in decodes] + list(chunks)
    used = sum(rows > 0 for _, rows, _ in sequences)
    free = (torch.randperm(used + 1) + 1).tolist()
    heads = op.num_value_heads
    rings = random_tensor((used + 2, op.conv_width, op.channels), dtype, device)
    states = torch.randn((used + 2, heads, op.key_dim, op.value_dim), device=device) * 0.1
    positions, table = [], []
    for position, rows, keep in sequences:
        slot = free.pop() if rows else 0
        table.append((len(positions), rows, keep, slot) if rows else (0, 0, 0, 0))
        positions += range(position, position + rows)
        rings[slot, position:] = torch.nan
        if position == 0:
            states[slot] = torch.nan
    positions += [0] * padding

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    # From heads that remember thousands of tokens to heads that forget the last one.
    rates = torch.logspace(-3, 1.2, heads, device=device)
    state = DeltaNetState(
        gates=random_tensor((len(positions), 2 * heads), dtype, device, 2.0),
        conv_state=rings,
        delta_state=states,
        decodes=ints([slot for *_, slot in table[: len(decodes)]]),
        chunks=ints(table[len(decodes) :]).view(-1, 4),
        conv_weight=torch.randn((op.conv_width, op.channels), device=device) * 0.5,
        decay_weight=torch.stack([rates, torch.randn(heads, device=device) - 1]),
        norm_weight=torch.rand(op.value_dim, device=device) + 0.5,
        positions=ints(positions),
    )
    return random_tensor((len(positions), op.channels + heads * op.value_dim), dtype, device), state


def copied(step):
    return step._replace(conv_state=step.conv_state.clone(), delta_state=step.delta_state.clone())


def expected_of(op, x, step):
    """The float32 reference's output, and the step as it leaves it."""
    after = copied(step)
    out = torch.empty((len(x), op.num_value_heads * op.value_dim), device=x.device)
    replace(op, output_scale=0.0).reference(out, x, *after)
    return widen(narrow(out, op.output_scale, out.dtype)), after


def kernel_errors(op, x, step, expected, tiles=None):
    """The relative errors of the output, and of the worst slot's state. The rings must be the reference's."""
    (wanted, after), step, out = expected, copied(step), poisoned_output(op, x)
    launch = Launch(op, out, x, step, tiles)
    for scratch in launch.scratch[:3]:
        scratch.fill_(torch.nan)
    launch.run()
    assert torch.equal(step.conv_state.nan_to_num(), after.conv_state.nan_to_num())
    written = ~after.delta_state.isnan().flatten(1).any(1)
    pairs = zip(step.delta_state[written], after.delta_state[written], strict=True)
    worst = torch.tensor([relative_error(got + 1e-20, state + 1e-20) for got, state in pairs]).max().item()
    return relative_error(widen(out), wanted), worst

"""The words of a step's description that depend on how many drafts the step before has accepted.

They come in runs, which count up from a first value plus that number. The device writes them.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.scheduler.drafting import ACCEPTED
from llmctl.runtime.scheduler.sampling import POSITION_WORD
from llmctl.runtime.scheduler.step import Step


class Run(NamedTuple):
    """Places are indices into the device's buffer."""

    counter: int
    """The place of the number of accepted drafts."""
    place: int
    length: int
    first: int
    stride: int = 1
    table: int = 0
    """The place of a block table, if the values are positions whose slots in the KV cache are wanted."""


def most_runs(num_groups: int) -> int:
    """Of one sequence."""
    return 5 + num_groups


def runs_of(
    step: Step, at: Mapping[str, int], tables: Mapping[int, np.ndarray], lane_width: int
) -> Iterator[tuple[Run, int | None]]:
    """Each run, and whose position its first value is, if it is one.

    `tables` says, for each group of attention layers, where in `blocks` each sequence's table starts.
    """
    assert step.chains
    chains, rows, draft_rows = step.chains, step.rows(), step.draft_rows()
    columns = chains.rows, chains.lanes, (rows.cumsum() - rows)[chains.rows]
    for index, lane, first_row in zip(*(column.tolist() for column in columns), strict=True):
        lane = at["lanes"] + lane * lane_width
        counter, start, known = lane + ACCEPTED, int(step.starts[index]), int(step.counts[index])
        guessed, own = draft_rows.get(index, range(0)), int(rows[index])
        for draw, count, offset in (index, 1, known - 1), (guessed.start, len(guessed), known):
            place = at["settings"] + 8 * draw + POSITION_WORD
            yield Run(counter, place, count, start + offset + 1, stride=8), index
            if chains.replays:
                yield Run(counter, at["sample_rows"] + draw, count, first_row + offset), None
        skipped = at["zero"] if chains.replays else counter
        yield Run(skipped, at["sources"] + first_row, own, lane + chains.column), None
        if chains.replays:
            for group in set(range(len(step.tables))) - set(tables):
                yield Run(counter, at[f"state_chunks.{group}"] + 4 * index + 2, 1, known), None
            continue
        yield Run(counter, at["positions"] + first_row, own, start), index
        for group, starts in tables.items():
            table = at["blocks"] + starts[index]
            yield Run(counter, at[f"slots.{group}"] + first_row, own, start, table=table), index


def write_runs(buffer: torch.Tensor, place: int, count: int, block_size: int) -> None:
    """Carry out the runs that lie in the buffer from that place on. A run of zeros does nothing."""
    if buffer.is_cuda:
        from llmctl.runtime.kernels import drafts

        return drafts.write_runs(buffer, place, count, block_size)
    return write_runs_reference(buffer, place, count, block_size)


def write_runs_reference(buffer: torch.Tensor, place: int, count: int, block_size: int) -> None:
    words = buffer.numpy()
    runs = words[place:][: count * len(Run._fields)].reshape(count, -1)
    for run in map(Run._make, runs[runs.any(axis=1)].tolist()):
        values = run.first + words[run.counter] + np.arange(run.length)
        if run.table:
            values = words[run.table + values // block_size] * block_size + values % block_size
        words[run.place :: run.stride][: run.length] = values

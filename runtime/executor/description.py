"""A step as the int32 words that the device reads."""

from array import array
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from llmctl.runtime.executor.late_words import Run, runs_of
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.scheduler.block_pool import PADDING_BLOCK
from llmctl.runtime.scheduler.sampling import POSITION_WORD
from llmctl.runtime.scheduler.step import Step

SPARE_TOKENS = 128
"""A description has room in its block tables for its sequences to grow by so many."""


class Geometry(NamedTuple):
    paged: list[bool]
    """For each group of layers: whether it has blocks, or a recurrent state."""
    block_size: int
    span: int
    lane_width: int


class Description:
    """Serves every step with the same `outline`, for which it writes only what has moved.

    A NumPy call takes microseconds however small its arrays, so a steady decode makes only a dozen.
    """

    def __init__(self, step: Step, decodes: int, layout: Mapping[str, slice], geometry: Geometry) -> None:
        """The rows of the first `decodes` sequences are decodes."""
        self._geometry, self._at = geometry, {name: place.start for name, place in layout.items()}
        counts, rows, drafted, at = step.counts, step.rows(), step.drafted(), self._at
        first_rows, everyone = rows.cumsum() - rows, np.arange(len(counts))
        known, owners = ranges(first_rows, counts), everyone.repeat(rows)
        draws = np.concatenate([first_rows + counts - 1, ranges(first_rows + counts, drafted)])
        arrays = _rows(step, first_rows, known, draws, at["literals"])

        width, self._last_starts = step.tables.shape[2], step.starts + SPARE_TOKENS
        sizes = np.minimum(cdiv(self._last_starts + counts + step.ahead, geometry.block_size), width)
        self._slots, self._draw_slots = step.slots, step.slots[owners[draws]]
        self._entries, self._decodes = ranges(step.slots * width, sizes), decodes
        self._cached = known if step.has_trees else slice(len(owners))
        self._table_rows = step.slots[owners[self._cached]] * width
        spans, span_owners = _spans(step.starts, rows, first_rows, decodes, geometry.span)
        tables = {}
        for group, is_paged in enumerate(geometry.paged):
            if is_paged:  # The padding rows' table comes first.
                starts = tables[group] = 1 + group * len(self._entries) + sizes.cumsum() - sizes
                arrays[f"decodes.{group}"] = starts[:decodes].repeat(rows[:decodes])
                if len(spans):
                    arrays[f"spans.{group}"] = np.column_stack([spans, starts[span_owners]])
            else:
                arrays[f"state_chunks.{group}"] = np.column_stack([first_rows, rows, counts, rows])[decodes:]
        runs = list(runs_of(step, at, tables, geometry.lane_width)) if step.chains else []
        arrays["runs"] = np.array([run for run, _ in runs])

        # Padding rows have the position 0, in the padding block.
        self._words = np.zeros(at["blocks"] + 1 - at["literals"], np.int32)
        self._words[-1] = PADDING_BLOCK
        for name, values in arrays.items():
            self._words[at[name] - at["literals"] :][: values.size] = values.ravel()
        self.end = at["blocks"] + 1 + len(geometry.paged) * len(self._entries)

        offsets = arrays["positions"] - step.starts[owners]
        moving = [
            (at["positions"] + np.arange(len(owners)), owners, offsets),
            (at["settings"] + 8 * np.arange(len(draws)) + POSITION_WORD, owners[draws], offsets[draws] + 1),
        ]
        firsts = [
            (
                at["runs"] + index * len(run) + Run._fields.index("first"),
                owner,
                run.first - step.starts[owner],
            )
            for index, (run, owner) in enumerate(runs)
            if owner is not None
        ]
        self._places, self._owners, self._offsets = np.hstack(moving + [np.transpose(firsts)] * bool(firsts))
        """The words that hold a position: whose each is, and how far it lies past that one's start."""

    def has_room(self, step: Step) -> bool:
        return not np.count_nonzero(step.starts > self._last_starts)

    def write(self, step: Step, words: np.ndarray) -> None:
        """Into the host's image of the device's buffer, up to `end`."""
        at, size, blocks = self._at, self._geometry.block_size, self._at["blocks"] + 1
        words[at["literals"] : blocks] = self._words
        settings = step.settings.take(self._draw_slots).view(np.int32)
        words[at["settings"] : at["settings"] + len(settings)] = settings
        words[self._places] = positions = step.starts[self._owners] + self._offsets
        columns, within = np.divmod(positions[self._cached], size)
        for group, is_paged in enumerate(self._geometry.paged):
            table = step.tables[group]
            if is_paged:
                slots = table.take(self._table_rows + columns) * size + within
                words[at[f"slots.{group}"] :][self._cached] = slots
                words[blocks : blocks + len(self._entries)] = table.take(self._entries)
            else:
                states, decodes = table[self._slots, 0], self._decodes
                words[at[f"state_decodes.{group}"] :][:decodes] = states[:decodes]
                words[at[f"state_chunks.{group}"] + 3 :: 4][: len(states) - decodes] = states[decodes:]
            blocks += len(self._entries)


def outline(step: Step) -> Hashable:
    """All that a description of decodes depends on, apart from what its `write` reads."""
    chains = step.chains
    return (
        step.slots.tobytes(),
        step.counts.tobytes(),
        array("i", step.token_ids).tobytes(),
        tuple([(row, len(draft.tokens)) for row, draft in step.drafts.items()]),
        chains and (chains.rows.tobytes(), chains.lanes.tobytes(), chains.column),
        step.ahead,
    )


def num_decoding(step: Step) -> int:
    """How many of the first sequences have decodes for rows.

    A chain's rows are decodes that share a table, since a layer writes all keys before it attends. They so
    replay the plain graphs, and attend just as they would one at a time.
    """
    if step.has_trees or (step.chains and step.chains.replays):
        return 0
    if len(step.token_ids) == len(step.slots):
        return len(step.slots)
    single = step.counts == 1
    if step.chains:
        single[step.chains.rows] = True
    return int(single.cumprod().sum())


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    if len(starts) == 1:
        return np.arange(starts[0], starts[0] + counts[0])
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


def _rows(
    step: Step, first_rows: np.ndarray, known: np.ndarray, draws: np.ndarray, literals_at: int
) -> dict[str, np.ndarray]:
    """What all layers read of each row. `known` are the rows that hold no drafts."""
    counts, rows = step.counts, step.rows()
    token_ids, positions = np.zeros(step.num_rows, np.int32), ranges(step.starts, rows)
    token_ids[known] = step.token_ids
    trees = np.zeros((len(positions) * step.has_trees, 2), np.int32)
    for index, draft in step.drafts.items() if step.has_trees else ():
        at = first_rows[index] + counts[index] + np.arange(len(draft.tokens))
        token_ids[at], positions[at] = draft.tokens, step.starts[index] + counts[index] + draft.depths
        trees[at] = counts[index] + np.transpose([draft.forks, draft.branches])
    arrays = {
        "literals": token_ids,
        "sources": np.where(token_ids < 0, -2 - 2 * token_ids, literals_at + np.arange(len(token_ids))),
        "positions": positions,
        "trees": trees,
        "sample_rows": draws,
    }
    if step.scored:
        arrays["sample_rows"] = np.append(draws, ranges(first_rows[step.scored], counts[step.scored]))
    if step.adapters:
        arrays["owners"] = step.adapters.owners.repeat(rows)
        arrays["sampled_owners"] = arrays["owners"][arrays["sample_rows"]]
        arrays["adapter_columns"] = step.adapters.columns
    return arrays


def _spans(
    starts: np.ndarray, rows: np.ndarray, first_rows: np.ndarray, decodes: int, span: int
) -> tuple[np.ndarray, np.ndarray]:
    """The chunks in pieces that the attention kernel takes, longest context first, and whose they are."""
    if decodes == len(rows):
        return np.empty((0, 3), np.int32), np.empty(0, np.int32)
    pieces = cdiv(rows[decodes:], span)
    owners = np.arange(decodes, len(rows)).repeat(pieces)
    before = ranges(np.zeros_like(pieces), pieces) * span
    spans = np.column_stack(
        [first_rows[owners] + before, np.minimum(rows[owners] - before, span), first_rows[owners]]
    )
    order = np.argsort(-starts[owners] - before, kind="stable")
    return spans[order], owners[order]

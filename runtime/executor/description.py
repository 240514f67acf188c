"""A step as the arrays of int32 words that the device reads."""

import numpy as np

from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.executor.cache_tensors import cache_groups
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.block_pool import PADDING_BLOCK
from llmctl.runtime.scheduler.step import Step

Arrays = dict[str, np.ndarray]


class Describer:
    def __init__(self, setup: Setup, span: int) -> None:
        self._limits, self._specs, self._span = setup.limits, list(cache_groups(setup)), span

    def describe(self, step: Step, decodes: int, literals_at: int) -> tuple[Arrays, dict[int, np.ndarray]]:
        """So many sequences' rows are decodes. Also returns where each one's table starts, by group."""
        counts, rows, drafted, size = step.counts, step.rows(), step.drafted(), self._limits.tokens_per_block
        first_rows, everyone = rows.cumsum() - rows, np.arange(len(counts))
        known, guessed = ranges(first_rows, counts), ranges(first_rows + counts, drafted)
        token_ids, positions = np.zeros(rows.sum(), np.int32), ranges(step.starts, rows)
        token_ids[known] = step.token_ids
        trees = np.zeros((len(positions) * step.has_trees, 2), np.int32)
        for index, draft in step.drafts.items() if step.has_trees else ():
            at = first_rows[index] + counts[index] + np.arange(len(draft.tokens))
            token_ids[at], positions[at] = draft.tokens, step.starts[index] + counts[index] + draft.depths
            trees[at] = counts[index] + np.transpose([draft.forks, draft.branches])
        draws = np.concatenate([first_rows + counts - 1, guessed])
        settings = step.settings[step.slots[np.concatenate([everyone, everyone.repeat(drafted)])]]
        settings["position"] = positions[draws] + 1
        literals = literals_at + np.arange(len(token_ids))
        arrays = {
            "literals": token_ids,
            "sources": np.where(token_ids < 0, -2 - 2 * token_ids, literals),
            "positions": positions,
            "trees": trees.ravel(),
            "sample_rows": draws,
            "settings": settings.view(np.int32),
        }
        if step.scored:
            arrays["sample_rows"] = np.append(draws, ranges(first_rows[step.scored], counts[step.scored]))
        if step.adapters:
            arrays["owners"] = step.adapters.owners.repeat(rows)
            arrays["sampled_owners"] = arrays["owners"][arrays["sample_rows"]]
            arrays["adapter_columns"] = step.adapters.columns.ravel()

        sizes = cdiv(np.minimum(step.starts + counts + step.ahead, self._limits.max_seq_len), size)
        entries = ranges(step.slots * step.tables.shape[2], sizes)
        spans, span_owners = self._spans(step.starts, rows, first_rows, decodes)
        starts = {}
        cached = known if step.has_trees else slice(None)
        owners, offsets = step.slots.repeat(rows)[cached], np.divmod(positions[cached], size)
        for group, (spec, tables) in enumerate(zip(self._specs, step.tables, strict=True)):
            if not isinstance(spec, PagedKV):
                states = tables[step.slots, 0]
                chunks = np.column_stack([first_rows, rows, counts, states])[decodes:]
                arrays[f"state_decodes.{group}"] = states[:decodes]
                arrays[f"state_chunks.{group}"] = chunks.ravel()
                continue
            # The padding rows' table comes first.
            table_starts = starts[group] = 1 + group * len(entries) + sizes.cumsum() - sizes
            slots = arrays[f"slots.{group}"] = np.zeros_like(positions)
            slots[cached] = tables[owners, offsets[0]] * size + offsets[1]
            arrays[f"decodes.{group}"] = table_starts[:decodes].repeat(rows[:decodes])
            if len(spans):
                arrays[f"spans.{group}"] = np.column_stack([spans, table_starts[span_owners]]).ravel()
        arrays["blocks"] = np.concatenate([[PADDING_BLOCK], *(each.ravel()[entries] for each in step.tables)])
        return arrays, starts

    def _spans(
        self, starts: np.ndarray, rows: np.ndarray, first_rows: np.ndarray, decodes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The chunks in pieces that the attention kernel takes, longest context first, and whose they are."""
        if decodes == len(rows):
            return np.empty((0, 3), np.int32), np.empty(0, np.int32)
        pieces = cdiv(rows[decodes:], self._span)
        owners = np.arange(decodes, len(rows)).repeat(pieces)
        before = ranges(np.zeros_like(pieces), pieces) * self._span
        spans = np.column_stack(
            [first_rows[owners] + before, np.minimum(rows[owners] - before, self._span), first_rows[owners]]
        )
        order = np.argsort(-starts[owners] - before, kind="stable")
        return spans[order], owners[order]


def num_decoding(step: Step) -> int:
    """How many of the first sequences have decodes for rows.

    A chain's rows are decodes that share a table, since a layer writes all keys before it attends. They so
    replay the plain graphs, and attend just as they would one at a time.
    """
    if step.has_trees or (step.chains and step.chains.replays):
        return 0
    single = step.counts == 1
    if step.chains:
        single[step.chains.rows] = True
    return int(single.cumprod().sum())


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, joined."""
    if len(starts) == 1:  # At batch 1 the host's time for a step is mostly NumPy's for each call.
        return np.arange(starts[0], starts[0] + counts[0])
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())

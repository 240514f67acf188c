"""A step and its sampling as bytes. Of the block tables, which are large, only the changes travel."""

from dataclasses import replace

import msgspec
import numpy as np

from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor import wire
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.scheduler.sample_plan import SamplePlan
from llmctl.runtime.scheduler.sampling import SETTINGS
from llmctl.runtime.scheduler.step import Step


class _Forward(msgspec.Struct, array_like=True):
    step: Step
    """With the changed entries in place of its tables, and only its own sequences' settings."""
    tables_shape: tuple[int, int, int]
    changed: np.ndarray
    loads: list[tuple[Adapter, np.ndarray]]


class StepCodec:
    """One packs an engine's steps, and one on each other rank unpacks them all, in the same order."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tables = np.zeros((0, 0, 0), np.int32)
        """What the other ranks hold."""

    def pack(self, step: Step) -> bytes:
        known, width = (
            self._known(step.tables.shape),
            self._limits.blocks_for((step.starts + step.counts).max() + step.ahead),
        )
        groups, rows, columns = np.nonzero(step.tables[:, step.slots, :width] != known[:, step.slots, :width])
        changed = np.ravel_multi_index((groups, step.slots[rows], columns), known.shape)
        blocks = step.tables.take(changed)
        known.put(changed, blocks)
        adapters = step.adapters and replace(step.adapters, loads=[])
        slim = replace(
            step, tables=blocks, settings=step.settings[step.slots].view(np.int32), adapters=adapters
        )
        return wire.encode(_Forward(slim, known.shape, changed, step.adapters.loads if step.adapters else []))

    def unpack(self, payload: bytes) -> Step:
        message: _Forward = wire.decode(payload, _Forward)
        step, tables = message.step, self._known(message.tables_shape)
        tables.put(message.changed, step.tables)
        settings = np.zeros(self._limits.max_batch_size, SETTINGS)
        settings[step.slots] = step.settings.view(SETTINGS)
        adapters = step.adapters and replace(step.adapters, loads=message.loads)
        return replace(step, tables=tables, settings=settings, adapters=adapters)

    def _known(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._tables.shape != shape:
            self._tables = np.zeros(shape, np.int32)
        return self._tables


def pack_plan(plan: SamplePlan) -> bytes:
    """The other ranks need the same draws, but no log-probabilities."""
    return wire.encode(replace(plan, edited=[replace(rows, top=0) for rows in plan.edited], scored=[]))


def unpack_plan(payload: bytes) -> SamplePlan:
    return wire.decode(payload, SamplePlan)

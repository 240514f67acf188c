"""A step as bytes. Of the block tables, which are large and change little, only the changes travel."""

from dataclasses import fields

import numpy as np

from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.sampler import SETTINGS
from llmctl.runtime.parallel.link import decode, encode
from llmctl.runtime.scheduler.step import Step


class StepCodec:
    """One packs an engine's steps, and one on each other rank unpacks them all, in the same order."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tables = np.zeros((0, 0, 0), np.int32)
        """What the other ranks hold."""

    def pack(self, step: Step) -> bytes:
        known, width = (
            self._known(step.tables.shape),
            self._limits.blocks_for((step.starts + step.counts).max()),
        )
        groups, rows, columns = np.nonzero(step.tables[:, step.seats, :width] != known[:, step.seats, :width])
        places = np.ravel_multi_index((groups, step.seats[rows], columns), known.shape)
        blocks = step.tables.take(places)
        known.put(places, blocks)
        values = {field.name: getattr(step, field.name) for field in fields(step)}
        values["tables"] = known.shape, places, blocks
        values["settings"] = len(step.settings), step.settings[step.seats].tobytes()
        values["reads_logits"] = False  # Only rank 0 does, and a runner waits for logits that are read.
        return encode(values)

    def unpack(self, payload: bytes) -> Step:
        values = decode(payload)
        (shape, places, blocks), (num_seats, used) = values["tables"], values["settings"]
        tables, settings = self._known(shape), np.zeros(num_seats, SETTINGS)
        tables.put(places, blocks)
        settings[values["seats"]] = np.frombuffer(used, SETTINGS)
        return Step(**values | {"tables": tables, "settings": settings})

    def _known(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._tables.shape != shape:
            self._tables = np.zeros(shape, np.int32)
        return self._tables

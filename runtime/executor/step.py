"""The plain description of a step, which the scheduler hands to the runner."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(slots=True)
class Step:
    """Sequences that add one token come first. Each sequence gets one draw, from its last row."""

    tables: np.ndarray
    """A row of block ids for each seat."""
    settings: np.ndarray
    """The sampler's settings for each seat."""
    seats: np.ndarray
    starts: np.ndarray
    """Each sequence's first position in this step."""
    counts: np.ndarray
    token_ids: list[int]
    """Packed. A negative id, `-1 - row`, stands for that row's draw in the step before."""
    scored: list[int] = field(default_factory=list)
    """The sequences that need logits for all their rows."""

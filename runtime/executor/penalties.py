"""Repetition, presence and frequency penalties and `min_tokens`, as sparse edits to a step's logits."""

from typing import NamedTuple

import numpy as np
import torch

from llmctl.runtime.scheduler.sequence import Sequence


class LogitEdits(NamedTuple):
    places: np.ndarray
    """Distinct indices into the flattened logits."""
    amounts: np.ndarray
    """For each, a factor that moves the logit down, and then an offset to subtract."""

    def apply(self, logits: torch.Tensor) -> None:
        places = torch.from_numpy(self.places).to(logits.device, non_blocking=True)
        factor, offset = torch.from_numpy(self.amounts).to(logits.device, non_blocking=True).unbind(1)
        values = logits.view(-1)[places].float()
        values = torch.where(values > 0, values / factor, values * factor) - offset
        logits.view(-1)[places] = values.to(logits.dtype)


def logit_edits(sequences: list[Sequence], vocab_size: int) -> LogitEdits | None:
    """For a scheduled step's sequences. Those with penalties must know all their tokens."""
    places, amounts = [], []
    for row, sequence in enumerate(sequences):
        params = sequence.params
        if not (params.min_tokens or params.penalizes) or sequence.pending < 0:
            continue
        num_prompt = len(sequence.request.prompt_token_ids)
        too_short = sequence.num_computed - num_prompt < params.min_tokens
        banned = np.array(
            [token for token in sequence.stop_ids if too_short and 0 <= token < vocab_size], np.int64
        )
        seen = np.array(sequence.tokens if params.penalizes else [], np.int64)
        tokens, where = np.unique(np.concatenate([seen, banned]), return_inverse=True)
        uses = np.bincount(where[num_prompt : len(seen)], minlength=len(tokens))
        offsets = params.presence_penalty * (uses > 0) + params.frequency_penalty * uses.astype(float)
        offsets[where[len(seen) :]] = np.inf
        places.append(row * vocab_size + tokens)
        amounts.append(np.stack([np.full(len(tokens), params.repetition_penalty), offsets], axis=1))
    return LogitEdits(np.concatenate(places), np.concatenate(amounts, dtype=np.float32)) if places else None

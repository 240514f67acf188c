"""Calibration text that the model samples itself."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from llmctl.quant.memory import shrinking
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.host.progress import progress
from llmctl.runtime.text.tokenizer import Tokenizer

TOP_K = 50
OWN_LENGTH = {"cpu": 128, "cuda": 256}
"""The most tokens in one of the model's own samples: sampling is far slower than reading."""

OPENINGS = (
    "Officials said on Tuesday that",
    "In 1887, the",
    "def parse(path):\n",
    '"Where were you last night?" she',
    "A new study of 4,200 patients",
    "Theorem 2. Let",
    "LONDON -- Shares in",
    "How to repair a",
    "La ville est connue pour",
    "After the final whistle,",
    "# Installation\n\n",
)
QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a short news report about an election.",
    "What is 17 times 23? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Plan three days in a city that you like.",
)


def own_samples(
    model: Any, config: ModelConfig, tokenizer: Tokenizer | None, count: int, length: int
) -> list[list[int]]:
    """Seeded continuations of a few openings and, for a chat model, a few questions.

    Each sample has random numbers of its own, so it does not matter which samples share a batch.
    """
    length = min(length, OWN_LENGTH[model.device.type])
    starts = [ids[: length // 2] for ids in _starts(config, tokenizer)]
    prompts = list(itertools.islice(itertools.cycle(starts), count))
    steps = length - max(map(len, prompts))
    draws = torch.rand((count, steps), generator=torch.Generator().manual_seed(0)).to(model.device)
    # Replaced, not overridden: the model's own settings would end samples early.
    model.generation_config = GenerationConfig(do_sample=False, max_new_tokens=steps, pad_token_id=0)

    def sample_all(size: int) -> list[list[int]]:
        with progress("Sampling calibration text", count * steps) as advance:
            batches = (slice(start, start + size) for start in range(0, count, size))
            return [ids for rows in batches for ids in _continued(model, prompts[rows], draws[rows], advance)]

    return shrinking(min(count, _batch_size(config, length, model.device)), sample_all)


def _continued(
    model: Any, prompts: list[list[int]], draws: torch.Tensor, advance: Callable[[int], None]
) -> list[list[int]]:
    """`draws` has a number from [0, 1) for each prompt and step."""
    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)

    def choose(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Leave only the drawn token for greedy decoding to take."""
        best, tokens = scores.topk(min(TOP_K, scores.shape[1]))
        places = (best.softmax(1).cumsum(1)[:, :-1] <= draws[:, ids.shape[1] - width, None]).sum(1, True)
        advance(len(prompts))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.gather(1, places), 0.0)

    output = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        logits_processor=LogitsProcessorList([choose]),
    )
    return [prompt + new for prompt, new in zip(prompts, output[:, width:].tolist(), strict=True)]


def _starts(config: ModelConfig, tokenizer: Tokenizer | None) -> list[list[int]]:
    if tokenizer is None:
        return [[token] for token in range(0, config.vocab_size, config.vocab_size // 64 + 1)]
    starts = [tokenizer.encode(text) for text in OPENINGS]
    for index, text in enumerate(QUESTIONS if tokenizer.has_chat_template else ()):
        starts.insert(3 * index + 1, tokenizer.chat([{"role": "user", "content": text}]))
    return starts


def _batch_size(config: ModelConfig, length: int, device: torch.device) -> int:
    if device.type == "cpu":
        return 32
    cache_bytes = config.sequence_bytes(length, item_bytes=2)
    return max(1, min(1024, torch.cuda.mem_get_info(device)[0] // (4 * cache_bytes)))

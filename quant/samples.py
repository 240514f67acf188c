"""The token ids to calibrate on: a data set's texts, or text that the model samples itself."""

import itertools
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.data.corpus import read_texts
from llmctl.runtime.host.progress import progress
from llmctl.runtime.text.tokenizer import Tokenizer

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


def dataset_samples(dataset: str, tokenizer: Tokenizer | None, count: int, length: int) -> list[list[int]]:
    """The first `count` texts, or all if there are fewer."""
    if tokenizer is None:
        raise InputError(
            f"the model has no tokenizer to read {dataset} with; add its tokenizer files, "
            "or set quantization.calibration.dataset: self"
        )
    characters = 32 * length  # Spares tokenizing a whole book for its first page.
    encoded = (tokenizer.encode(text[:characters])[:length] for text in read_texts(dataset))
    samples = list(itertools.islice((ids for ids in encoded if len(ids) > 1), count))
    if not samples:
        raise InputError(f"{dataset} holds no text of two tokens or more")
    return samples


def own_samples(
    model: Any, config: ModelConfig, tokenizer: Tokenizer | None, count: int, length: int
) -> list[list[int]]:
    """Seeded continuations of a few openings and, for a chat model, a few questions."""
    device = model.device
    length = min(length, OWN_LENGTH[device.type])
    starts = [ids[: length // 2] for ids in _starts(config, tokenizer)]
    prompts = list(itertools.islice(itertools.cycle(starts), count))
    size = _batch_size(config, length, device)
    batches = [prompts[start : start + size] for start in range(0, count, size)]
    steps = length - max(map(len, prompts))
    # Replaced, not overridden: the model's own settings would end samples early, or make them greedy.
    model.generation_config = GenerationConfig(do_sample=True, top_k=50, max_new_tokens=steps, pad_token_id=0)
    samples = []
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        progress("Sampling calibration text", steps * len(batches)) as advance,
    ):

        def count_step(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            advance(1)
            return scores

        torch.manual_seed(0)
        for batch in batches:
            width = max(map(len, batch))
            ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in batch], device=device)
            output = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                logits_processor=LogitsProcessorList([count_step]),
            )
            samples += [prompt + new for prompt, new in zip(batch, output[:, width:].tolist(), strict=True)]
    return samples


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

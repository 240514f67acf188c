"""The requests of a benchmark: their tokens, their lengths and when they arrive."""

import hashlib
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from llmctl.bench.draws import arrival_times, draw_lengths, generators
from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.data.corpus import local_path, read_source
from llmctl.runtime.data.layouts import instruction_of, text_of, turns_of
from llmctl.runtime.data.record import Record, located
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llmctl.runtime.lora.adapter import Adapter

logger = logging.getLogger(__name__)

DEFAULT_LENGTH = 128
REQUESTS_ON_CPU = 8
COUNTED_EXCESS = 4096
"""A text is tokenized only this far past `max_seq_len`."""
ID_FIELDS = ("input_ids", "logits", "prompt_token_ids")
"""`logits` is the older name that trtllm-bench's files give to a prompt's ids."""
LENGTH_FIELDS = ("output_tokens", "output_len", "max_tokens")


@dataclass(frozen=True)
class Target:
    """What a workload has to know of the engine that it is made for."""

    vocab_size: int
    limits: Limits
    tokenizer: Tokenizer | None
    on_gpu: bool


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    output_lengths: list[int]
    config: BenchConfig
    arrivals: list[float] | None = None
    """Seconds from the start. None: each is sent as soon as `config.concurrency` allows."""
    adapters: "Sequence[Adapter]" = ()

    def adapter_of(self, index: int) -> "Adapter | None":
        return self.adapters[index % len(self.adapters)] if self.adapters else None

    def __len__(self) -> int:
        return len(self.prompts)

    def sampling_params(self) -> list[SamplingParams]:
        config = self.config
        base = SamplingParams(
            temperature=config.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            ignore_eos=True,
            detokenize=False,
        )
        by_length = {length: replace(base, max_tokens=length) for length in set(self.output_lengths)}
        params = [by_length[length] for length in self.output_lengths]
        if base.effective_temperature == 0:
            return params
        return [replace(each, seed=(config.seed << 32) + index) for index, each in enumerate(params)]

    def first(self, count: int) -> "Workload":
        """The first requests, all sent at once."""
        return Workload(self.prompts[:count], self.output_lengths[:count], self.config, None, self.adapters)

    def describe(self) -> dict[str, Any]:
        """The settings, the actual lengths, and a digest of every request."""
        digest = hashlib.sha256()
        for prompt, length in zip(self.prompts, self.output_lengths, strict=True):
            digest.update(np.array([len(prompt), length, *prompt], "<i4").tobytes())
        return {
            **self.config.model_dump(mode="json", exclude={"repeat"}),
            "num_requests": len(self),
            "input_lengths": _extent([len(prompt) for prompt in self.prompts]),
            "output_lengths": _extent(self.output_lengths),
            "digest": digest.hexdigest()[:16],
        }


def make_workload(config: BenchConfig, target: Target, most: int | None = None) -> Workload:
    """With `most`, no more of a data set is read."""
    ids, inputs, outputs, _ = generators(config)
    if config.num_prefixes > 1 and not config.prefix_len:
        raise InputError("num_prefixes has no effect without prefix_len; give that too")
    if config.dataset:
        if config.prefix_len:
            raise InputError("prefix_len shapes synthetic prompts, so it can't be used with a data set")
        prompts, lengths = _from_dataset(config, target, inputs, outputs, most)
    else:
        count = config.num_requests or default_count(config, target)
        sizes = list(itertools.islice(draw_lengths(config.isl or DEFAULT_LENGTH, inputs), count))
        lengths = list(itertools.islice(draw_lengths(config.osl or DEFAULT_LENGTH, outputs), count))
        size, length = max(zip(sizes, lengths, strict=True), key=sum)
        _require_fit("a request", size, length, target)
        prompts = _random_prompts(sizes, config, target.vocab_size, ids)
    return Workload(prompts, lengths, config, arrival_times(config, len(prompts)))


def default_count(config: BenchConfig, target: Target) -> int:
    if not target.on_gpu:
        return max(REQUESTS_ON_CPU, config.concurrency or 0)
    count = max(8, 2 * (config.concurrency or target.limits.max_batch_size))
    return math.ceil(min(count, max(8, 30 * (config.request_rate or math.inf))))  # Half a minute of arrivals.


def _random_prompts(
    sizes: list[int], config: BenchConfig, vocab: int, rng: np.random.Generator
) -> list[list[int]]:
    if config.prefix_len >= min(sizes):
        raise InputError(
            f"prefix_len is {config.prefix_len}, but it is part of the input, and a prompt has only "
            f"{min(sizes)} tokens; raise isl"
        )
    prefixes = rng.integers(vocab, size=(min(config.num_prefixes, len(sizes)), config.prefix_len)).tolist()
    # Prompts part ways at their first own token, as far as the vocabulary allows: none is cached by chance.
    firsts = itertools.cycle(rng.permutation(vocab).tolist())
    return [
        [*prefix, first, *rng.integers(vocab, size=size - len(prefix) - 1).tolist()]
        for size, prefix, first in zip(sizes, itertools.cycle(prefixes), firsts, strict=False)
    ]


def _from_dataset(
    config: BenchConfig,
    target: Target,
    inputs: np.random.Generator,
    outputs: np.random.Generator,
    most: int | None,
) -> tuple[list[list[int]], list[int]]:
    assert config.dataset
    wanted = (
        config.num_requests or most or (None if local_path(config.dataset) else default_count(config, target))
    )
    cuts = draw_lengths(config.isl, inputs) if config.isl else itertools.repeat(None)
    drawn = draw_lengths(config.osl or DEFAULT_LENGTH, outputs)
    prompts: list[list[int]] = []
    lengths: list[int] = []
    skipped, first_skipped = 0, None
    for record in read_source(config.dataset, "test"):
        prompt, length = _request(record, target, next(cuts))
        length = length if length and not config.osl else next(drawn)
        if record.find(*ID_FIELDS, *LENGTH_FIELDS):  # A file of exact requests is run exactly, or not at all.
            _require_fit(f"{record.where}: this request", len(prompt), length, target)
        if not prompt or len(prompt) + length > target.limits.max_seq_len:
            skipped, first_skipped = skipped + 1, first_skipped or record.where
            continue
        prompts.append(prompt)
        lengths.append(length)
        if len(prompts) == wanted:
            break
    if skipped:
        logger.warning(
            "Left out %d records that hold no request or exceed max_seq_len %d, the first at %s; "
            "--isl cuts prompts",
            *(skipped, target.limits.max_seq_len, first_skipped),
        )
    if not prompts:
        raise InputError(f"{config.dataset} holds no request that this engine can run")
    if len(prompts) < (config.num_requests or 0):
        raise InputError(
            f"{config.dataset} holds only {len(prompts)} requests, not {wanted}; lower num_requests"
        )
    return prompts, lengths


def _request(record: Record, target: Target, cut: int | None) -> tuple[list[int], int | None]:
    """A record's prompt, cut to so many tokens, and its output length if it has one."""
    prompt, length, answer = parse_request(record)
    if isinstance(prompt, str):
        with located(record.where):
            if (tokenizer := target.tokenizer) is None:
                raise InputError("this model has no tokenizer, so a request needs input_ids")
            limit = target.limits.max_seq_len + COUNTED_EXCESS
            if length is None and answer is not None:
                length = len(tokenizer.encode(answer, add_special_tokens=False, limit=limit))
            ids = tokenizer.encode(prompt, limit=min(cut or limit, limit))
            tokenizer.check_vocabulary(ids, target.vocab_size)
        return ids, length
    if prompt and max(prompt) >= target.vocab_size:
        raise InputError(
            f"{record.where}: the id {max(prompt)} is outside the vocabulary of {target.vocab_size}; "
            "make the file with this model's tokenizer"
        )
    return prompt[:cut], length


def parse_request(record: Record) -> tuple[str | list[int], int | None, str | None]:
    """A record's prompt, its output length, and the answer that stands for a length. Needs no model."""
    if name := record.find("lora", "lora_request", "lora_path"):
        raise InputError(f"{record.where}: a workload can't name adapters; remove {name!r}, and use --lora")
    length = None
    if record.find(*LENGTH_FIELDS) or record.blank.keys() & LENGTH_FIELDS:
        length = record.count(*LENGTH_FIELDS)
    if record.find(*ID_FIELDS):
        return record.token_ids(*ID_FIELDS), length, None
    if example := instruction_of(record):
        return example[0], length, example[1]
    turns = turns_of(record)
    if turns is None:
        return record.text("prompt") if record.find("prompt") else text_of(record), length, None
    for index, (speaker, text) in enumerate(turns):
        if speaker == "user":  # The first question, and as many tokens as its answer has.
            return text, length, next((answer for _, answer in turns[index + 1 :]), None)
    return [], None, None


def _require_fit(what: str, size: int, length: int, target: Target) -> None:
    if size == target.limits.max_seq_len + COUNTED_EXCESS:
        raise InputError(
            f"{what} has {size} input tokens or more, but the engine's max_seq_len is "
            f"{target.limits.max_seq_len}; shorten it, or raise build.max_seq_len"
        )
    if size + length > target.limits.max_seq_len:
        raise InputError(
            f"{what} has {size} input and {length} output tokens, but the engine's max_seq_len is "
            f"{target.limits.max_seq_len}; shorten it, or build with --set build.max_seq_len={size + length}"
        )


def _extent(lengths: list[int]) -> dict[str, float]:
    return {"min": min(lengths), "mean": sum(lengths) / len(lengths), "max": max(lengths)}

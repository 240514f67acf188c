"""Checks a request, and makes its sequences."""

import random
from array import array
from collections import abc
from itertools import count

import numpy as np

from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.beams import BeamSearch
from llmctl.runtime.lora.adapter import Adapter
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.drafting import make_drafter
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput, SamplingParams
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.tokenizer import Tokenizer


class Intake:
    def __init__(self, setup: Setup, tokenizer: Tokenizer | None) -> None:
        self._config, self._limits, self._options = setup.checkpoint.config, setup.limits, setup.options
        self._tokenizer, self._ids, self._entropy = tokenizer, count(), random.Random()

    def sequences(
        self, prompt_ids: abc.Sequence[int], params: SamplingParams, adapter: Adapter | None
    ) -> list[Sequence]:
        """One for each of the request's outputs."""
        tokens = self._checked_prompt(prompt_ids)
        self._check_params(params)
        outputs = [
            CompletionOutput(index, logprobs=[] if params.logprobs else None) for index in range(params.n)
        ]
        request = RequestOutput(
            next(self._ids), prompt_ids if isinstance(prompt_ids, list) else tokens.tolist(), outputs
        )
        request.prompt_logprobs = [] if params.prompt_logprobs else None
        max_len = min(len(tokens) + params.max_tokens, self._limits.max_seq_len)
        stop_ids = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self._config.eos_token_ids
        )
        seeds = self._entropy if params.seed is None else random.Random(f"{params.seed}")
        # Even without reuse, the samples of one request share their prompt.
        private = f"{request.request_id}".encode() if params.n > 1 and params.beam_width == 1 else None
        root = b"" if self._options.kv_cache_config.enable_block_reuse else private
        root = root + adapter.digest if adapter and root is not None else root
        sequences = [
            Sequence(request, output, params, tokens[:], max_len, stop_ids, seeds.getrandbits(64), root=root)
            for output in outputs
        ]
        for sequence in sequences:
            sequence.adapter = adapter
            sequence.leader = sequences[0] if sequence.output.index else None
            if params.detokenize and self._tokenizer:
                sequence.detokenizer = Detokenizer(
                    self._tokenizer, request.prompt_token_ids, params.stop_strings
                )
            if params.beam_width == 1 and not params.penalizes:  # A guess would need its own penalties.
                sequence.drafter = make_drafter(self._options.speculative_config)
        if params.beam_width > 1:
            sequences[0].search = BeamSearch(sequences[0])
        return sequences

    def _checked_prompt(self, prompt_ids: abc.Sequence[int]) -> "array[int]":
        limits, vocabulary = self._limits, f"the vocabulary (0 to {self._config.vocab_size - 1})"
        try:
            tokens = array("i", prompt_ids)
        except (TypeError, OverflowError):
            raise InputError(f"a prompt's token ids must be integers in {vocabulary}") from None
        if not tokens:
            raise InputError("the prompt is empty")
        ids = np.frombuffer(tokens, np.uint32)
        if ids.max() >= self._config.vocab_size:
            raise InputError(f"the prompt's token id {tokens[ids.argmax()]} is outside {vocabulary}")
        if len(tokens) >= limits.max_seq_len:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for output within max_seq_len "
                f"{limits.max_seq_len}; shorten it, or raise build.max_seq_len"
            )
        if len(tokens) > limits.max_num_tokens and not self._options.enable_chunked_prefill:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, more than max_num_tokens {limits.max_num_tokens}; "
                "set runtime.enable_chunked_prefill, or raise the limit"
            )
        return tokens

    def _check_params(self, params: SamplingParams) -> None:
        if params.stop_strings and not self._tokenizer:
            raise InputError("stop strings need a tokenizer, and this model has none; use stop_token_ids")
        for key in ("max_beam_width", "max_batch_size"):
            if params.beam_width > (limit := getattr(self._limits, key)):
                raise InputError(
                    f"beam_width is {params.beam_width}, but {key} is {limit}; raise build.{key}"
                )
        if params.beam_width >= self._config.vocab_size:
            raise InputError(f"beam_width must be below the vocabulary's size, {self._config.vocab_size}")

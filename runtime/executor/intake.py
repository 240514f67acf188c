"""The client's check of a request against the model and the limits, and its translation into token ids."""

import logging
import random
from array import array
from collections.abc import Iterable, Sequence
from numbers import Integral

from llmctl.recipes.errors import InputError
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.sampling import Sampling
from llmctl.runtime.text.guided import serialize
from llmctl.runtime.text.replies.reply import Reply
from llmctl.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def end_tokens(setup: Setup, tokenizer: Tokenizer | None) -> frozenset[int]:
    """A fine-tuned model often names its end of turn only in its tokenizer."""
    config, own = setup.checkpoint.config, tokenizer.eos_token_id if tokenizer else None
    named = [*config.eos_token_ids, *(() if own is None else (own,))]
    return frozenset(token for token in named if 0 <= token < config.vocab_size)


class Intake:
    def __init__(self, setup: Setup, tokenizer: Tokenizer | None) -> None:
        config, self._limits, self._tokenizer = setup.checkpoint.config, setup.limits, tokenizer
        self._vocab_size, self._chunked = config.vocab_size, setup.options.enable_chunked_prefill
        self._vocabulary = f"the vocabulary (0 to {config.vocab_size - 1})"
        self._eos_ids = end_tokens(setup, tokenizer)
        self._entropy, self._warned = random.Random(setup.options.seed), set[str]()

    def prompt(self, prompt_ids: Sequence[int]) -> list[int]:
        """A copy of the prompt, in Python's own integers."""
        limits, length = self._limits, len(prompt_ids)
        if not length:
            raise InputError("the prompt is empty")
        if length >= limits.max_seq_len:
            raise InputError(
                f"the prompt has {length} tokens, which leaves no room for output within max_seq_len "
                f"{limits.max_seq_len}; shorten it, or raise build.max_seq_len"
            )
        if length > limits.max_num_tokens and not self._chunked:
            raise InputError(
                f"the prompt has {length} tokens, more than max_num_tokens {limits.max_num_tokens}; "
                "set runtime.enable_chunked_prefill, or raise the limit"
            )
        try:
            tokens = array("I", prompt_ids).tolist()
        except (TypeError, OverflowError):
            tokens = []
        if not tokens or max(tokens) >= self._vocab_size:
            raise self._bad_token(prompt_ids)
        return tokens

    def sampling(self, params: SamplingParams, prompt_len: int, reply: Reply | None = None) -> Sampling:
        self._check(params)
        guided = params.guided_decoding
        grammar = reply.grammar(guided) if reply else serialize([guided.part()]) if guided else None
        if grammar:
            self._check_guided(params)
        seeds = self._entropy if params.seed is None else random.Random(f"{params.seed}")
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        stop_ids = self._known(params.stop_token_ids) if params.stop_token_ids else frozenset()
        end_ids = self._eos_ids if params.end_id is None else self._known([params.end_id])
        if grammar:  # Its masks end an output with one of the model's own.
            end_ids |= self._eos_ids
        if reply:
            end_ids |= reply.stop_ids
        longest = self._limits.max_seq_len
        return Sampling(
            max_len=min(prompt_len + (params.max_tokens or longest), longest),
            open_ended=params.max_tokens is None,
            seeds=[seeds.getrandbits(64) for _ in range(params.num_sampled)],
            temperature=params.effective_temperature,
            top_k=params.top_k if params.top_k and 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p,
            beam_width=params.beam_width,
            length_penalty=params.length_penalty,
            penalties=penalties if params.penalizes else None,
            logit_bias=dict(params.logit_bias or {}),
            banned=self._banned(params) if params.bad_token_ids or params.bad_words else [],
            grammar=grammar,
            min_tokens=min(params.min_tokens, longest),
            stop_ids=stop_ids if params.ignore_eos else stop_ids | end_ids,
            cache_priority=params.cache_priority,
            logprobs=params.keeps_logprobs or params.num_sampled > params.n,
            prompt_logprobs=params.prompt_logprobs is not False,
            top_logprobs=min(params.top_logprobs, self._vocab_size),
        )

    def _bad_token(self, prompt_ids: Sequence[int]) -> InputError:
        for token in prompt_ids:
            if isinstance(token, Integral) and abs(token) < 2**31 and not 0 <= token < self._vocab_size:
                return InputError(f"the prompt's token id {token} is outside {self._vocabulary}")
        return InputError(f"a prompt's token ids must be integers in {self._vocabulary}")

    def _check(self, params: SamplingParams) -> None:
        if params.stop_strings and not self._tokenizer:
            raise InputError("stop strings need a tokenizer, and this model has none; use stop_token_ids")
        for key in ("max_beam_width", "max_batch_size"):
            if params.beam_width > (limit := getattr(self._limits, key)):
                raise InputError(
                    f"beam_width is {params.beam_width}, but {key} is {limit}; raise build.{key}"
                )
        if params.beam_width >= self._vocab_size:
            raise InputError(f"beam_width must be below the vocabulary's size, {self._vocab_size}")
        self._require_known("logit_bias", params.logit_bias or ())
        if not params.effective_temperature and params.beam_width == 1:
            if params.min_p:
                self._warn_once("min_p has no effect, since decoding is greedy; give a temperature to sample")
            if params.num_sampled > 1:
                self._warn_once(
                    "all n outputs will be the same, since decoding is greedy; give a temperature"
                )

    def _check_guided(self, params: SamplingParams) -> None:
        if params.beam_width > 1:
            raise InputError("a beam_width above 1 can't be combined with guided decoding")
        if params.ignore_eos:
            raise InputError("ignore_eos can't be combined with guided decoding, which ends with its grammar")
        if not (self._tokenizer and self._eos_ids):
            raise InputError("guided decoding needs a tokenizer and an EOS token, and this model lacks one")
        if self._tokenizer.is_python:
            raise InputError(
                "guided decoding needs a tokenizer of the `tokenizers` library, and this model's is Python "
                "code; if it is mistral-common's, uninstall that"
            )

    def _banned(self, params: SamplingParams) -> list[list[int]]:
        runs = [[run] if isinstance(run, int) else list(run) for run in params.bad_token_ids or ()]
        self._require_known("bad_token_ids", (token for run in runs for token in run))
        for word in params.banned_words:
            if not self._tokenizer:
                raise InputError("bad_words need a tokenizer, and this model has none; use bad_token_ids")
            alone, spaced = (
                self._tokenizer.encode(text, add_special_tokens=False) for text in (word, f" {word}")
            )
            if not alone:
                raise InputError(f"bad_words holds {word!r:.60}, for which the tokenizer has no tokens")
            runs += [run for run in (alone, spaced) if run and max(run) < self._vocab_size]
        return runs

    def _require_known(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise InputError(f"{name} names the token id {token}, which is outside {self._vocabulary}")

    def _known(self, ids: Iterable[int]) -> frozenset[int]:
        """A token that the model can't draw can't stop it either."""
        return frozenset(token for token in ids if 0 <= token < self._vocab_size)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)

"""An executor as a model of lm-evaluation-harness."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from llmctl.bench.accuracy import tokenizer_of
from llmctl.recipes.errors import InputError
from llmctl.runtime.executor.inproc_client import InprocClient
from llmctl.runtime.host.progress import progress
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.prefix_index import PARTIAL_CANDIDATES
from llmctl.runtime.scheduler.request import RequestOutput

SCORING = SamplingParams(max_tokens=1, prompt_logprobs=True, top_logprobs=1, detokenize=False)
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

Pair = tuple[list[int], list[int]]
"""A context, and the continuation to score."""


class EngineLM(TemplateLM):
    """It tokenizes and cuts texts as the harness's `hf` model does."""

    def __init__(self, executor: InprocClient) -> None:
        super().__init__()
        self._executor, self._tokenizer = executor, tokenizer_of(executor)
        self._max_seq_len = executor.setup.limits.max_seq_len
        self.digest, self.num_tokens, self.num_cached, self.num_cut = hashlib.sha256(), 0, 0, 0

    @property
    def eot_token_id(self) -> int:
        own = self._tokenizer.eos_token_id
        return min(self._executor.setup.checkpoint.config.eos_token_ids, default=0) if own is None else own

    @property
    def prefix_token_id(self) -> int:
        own = self._tokenizer.bos_token_id
        return self.eot_token_id if own is None else own

    @property
    def tokenizer_name(self) -> str:
        return self._executor.setup.checkpoint.folder.name

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # A chat template has written the BOS token already.
            prefix = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = not string.startswith(prefix)
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {} if add_generation_prompt else {"continue_final_message": True}
        text = self._tokenizer.format_chat(chat_history, options)
        return text if isinstance(text, str) else self._tokenizer.decode(text, skip_special_tokens=False)

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Pair]:
            ids, room = self.tok_encode(text), self._max_seq_len - 2
            return list(
                map(make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, room, 1))
            )

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._score([pair for pairs in texts for pair in pairs]))
        return [sum(logprob for logprob, _ in itertools.islice(scores, len(pairs))) for pairs in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        outputs = []
        for index, request in enumerate(requests):
            text, options = request.args
            params, ids = self._params(options, index), self.tok_encode(text) or [self.prefix_token_id]
            outputs.append(self._executor.submit(self._cut(ids, params.max_tokens or 0), params))
        with progress("Generating", len(outputs)) as advance:
            while self._executor.has_work:
                advance(sum(request.finished for request in self._executor.step()))
        self._count(outputs)
        return [request.outputs[0].text for request in outputs]

    def _params(self, options: dict[str, Any], seed: int) -> SamplingParams:
        rest: dict[str, Any] = dict(normalize_gen_kwargs(options))
        stop, length = [text for text in rest.pop("until") if text], rest.pop("max_gen_toks")
        rest.setdefault("temperature", float(rest.pop("do_sample")))
        sampling = {key: rest.pop(key) for key in SAMPLING_KEYS if key in rest}
        if rest:
            raise InputError(f"a task's generation_kwargs has {', '.join(rest)}, which llmctl can't apply")
        return SamplingParams(max_tokens=length, stop=stop, seed=seed, **sampling)

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        """Only a continuation needs logits, so its context may come from the prefix cache."""
        requests: dict[int, RequestOutput] = {}
        with progress("Scoring", len(pairs)) as advance:
            for wave in _waves(pairs):
                for index in wave:
                    context, continuation = pairs[index]
                    prompt = self._cut(context, len(continuation) + 1) + continuation
                    start = len(prompt) - len(continuation) - 1
                    requests[index] = self._executor.submit(prompt, SCORING, score_from=start)
                while self._executor.has_work:
                    advance(sum(request.finished for request in self._executor.step()))
        self._count(ordered := [requests[index] for index in range(len(pairs))])
        return [
            (
                sum(request.prompt_logprobs or ()),
                [next(iter(top)) for top in request.prompt_top_logprobs or ()] == continuation,
            )
            for request, (_, continuation) in zip(ordered, pairs, strict=True)
        ]

    def _cut(self, context: list[int], more: int) -> list[int]:
        """As much of a context's end as leaves room for so many more tokens."""
        if (room := self._max_seq_len - more) < 1:
            raise InputError(
                f"a task needs {more} tokens after its prompt, but the engine's max_seq_len is "
                f"{self._max_seq_len}; raise --max-seq-len"
            )
        self.num_cut += len(context) > room
        return context[-room:]

    def _count(self, requests: list[RequestOutput]) -> None:
        self.num_tokens += sum(len(request.prompt_token_ids) for request in requests)
        self.num_cached += sum(request.cached_tokens for request in requests)
        for request in requests:
            self.digest.update(repr(request.prompt_token_ids).encode())


def _waves(pairs: list[Pair]) -> Iterator[list[int]]:
    """One choice of each of some questions, and then their other choices, which find the question cached.

    A question's last block is offered for reuse only once its request has ended, and among the newest few.
    """
    choices = defaultdict(list)
    for index, (context, _) in enumerate(pairs):
        choices[tuple(context)].append(index)
    yield [indices[0] for indices in choices.values() if len(indices) == 1]
    questions = [indices for indices in choices.values() if len(indices) > 1]
    for start in range(0, len(questions), PARTIAL_CANDIDATES):
        some = questions[start : start + PARTIAL_CANDIDATES]
        yield [indices[0] for indices in some]
        yield [index for indices in some for index in indices[1:]]

"""Log-probabilities in the other tools' shape, which a count for `logprobs` or `prompt_logprobs` asks for."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import CompletionOutput, RequestOutput
from llmctl.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None
    """1 for the likeliest. None for a token that is not among the likeliest that were asked for."""
    decoded_token: str | None


class TokenLogprobs(float, Mapping[int, Logprob]):
    """A token's log-probability, which is also a mapping of that token and the likeliest at its place."""

    _entries: dict[int, Logprob]

    @classmethod
    def of(cls, logprob: float, entries: dict[int, Logprob]) -> Self:
        both = cls(logprob)
        both._entries = entries
        return both

    def __getitem__(self, token_id: int) -> Logprob:
        return self._entries[token_id]

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


@dataclass(frozen=True)
class LogprobShaper:
    params: SamplingParams
    tokenizer: Tokenizer | None

    def of_output(self, output: CompletionOutput, part: slice = slice(None)) -> list[Any] | None:
        return self._shape(self.params.logprobs, output.token_ids, output.logprobs, output.top_logprobs, part)

    def fill_prompt(self, source: RequestOutput, target: RequestOutput) -> None:
        """With a count, the request gets vLLM's list, and each output TensorRT-LLM's."""
        count, ids = self.params.prompt_logprobs, source.prompt_token_ids[1:]
        shaped = self._shape(count, ids, source.prompt_logprobs, source.prompt_top_logprobs, slice(None))
        target.prompt_logprobs = shaped
        if shaped is not None and not isinstance(count, bool):
            target.prompt_logprobs = [None, *shaped]  # type: ignore[list-item]
            likeliest = [dict(itertools.islice(place.items(), count)) for place in shaped]
            for output in target.outputs:
                output.prompt_logprobs = likeliest

    def _shape(
        self,
        count: int,
        ids: Sequence[int],
        logprobs: list[float] | None,
        tops: list[dict[int, float]] | None,
        part: slice,
    ) -> list[Any] | None:
        if logprobs is None or isinstance(count, bool):
            return None if logprobs is None else logprobs[part]
        shaped = []
        for token, logprob, top in zip(
            ids[part], logprobs[part], tops[part] if tops else itertools.repeat({}), strict=False
        ):
            ranks = {other: rank for rank, other in enumerate(top, 1)}
            kept = dict(itertools.islice(top.items(), count)) | {token: logprob}
            entries = {
                other: Logprob(own, ranks.get(other), self._text(other)) for other, own in kept.items()
            }
            shaped.append(TokenLogprobs.of(logprob, entries))
        return shaped

    def _text(self, token: int) -> str | None:
        if self.tokenizer and self.params.detokenize:
            return self.tokenizer.decode([token], skip_special_tokens=False)
        return None


def reshaped(request: RequestOutput, params: Any, tokenizer: Tokenizer | None) -> RequestOutput:
    """A finished request, changed in place."""
    if isinstance(params, SamplingParams):
        shaper = LogprobShaper(params, tokenizer)
        shaper.fill_prompt(request, request)
        for output in request.outputs:
            output.logprobs = shaper.of_output(output)
    return request

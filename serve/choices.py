"""One output as a choice of a response. Unstreamed, it is taken once, and holds all that a stream would."""

import itertools
from abc import ABC, abstractmethod
from typing import Any

from llmctl.runtime.scheduler.request import RequestOutput
from llmctl.runtime.text.message import MessageCursor
from llmctl.serve.logprobs import CompletionLogprobs, Scored, chat_logprobs
from llmctl.serve.model import Model
from llmctl.serve.protocol.requests import ChatCompletion, Completion, Generate


class Choice(ABC):
    def __init__(self, model: Model, body: Generate, request: RequestOutput, index: int) -> None:
        self._model, self._request, self._index = model, request, index
        self._output, self._with_ids = request.outputs[index % body.n], body.return_token_ids
        self._is_first, self._num_tokens, self._num_characters = True, 0, 0

    def take(self) -> dict[str, Any]:
        """What is new since the last call."""
        output = self._output
        choice: dict[str, Any] = {"index": self._index, "logprobs": None}
        choice["finish_reason"] = output.finish_reason
        if self._with_ids:
            choice["token_ids"] = output.token_ids[self._num_tokens :]
            if self._is_first:
                choice["prompt_token_ids"] = self._request.prompt_token_ids
        self._fill(choice)
        self._is_first, self._num_tokens, self._num_characters = (
            False,
            len(output.token_ids),
            len(output.text),
        )
        return choice

    @abstractmethod
    def _fill(self, choice: dict[str, Any]) -> None: ...

    def _new_scores(self) -> list[Scored]:
        output, start = self._output, self._num_tokens
        logprobs, tops = output.logprobs or [], output.top_logprobs or []
        return list(itertools.zip_longest(output.token_ids[start:], logprobs[start:], tops[start:]))


class CompletionChoice(Choice):
    def __init__(self, model: Model, body: Completion, request: RequestOutput, index: int) -> None:
        super().__init__(model, body, request, index)
        self._body, self._logprobs = body, None
        if body.logprobs is not None:
            self._logprobs = CompletionLogprobs(model.spellings, skip_special_tokens=body.skip_special_tokens)

    def _fill(self, choice: dict[str, Any]) -> None:
        text = self._output.text[self._num_characters :]
        scored = self._new_scores() if self._logprobs else []
        if self._body.most_tokens == 0:
            text, scored = "", []
            choice |= {"finish_reason": "length"} | ({"token_ids": []} if self._with_ids else {})
        if self._body.echo and self._is_first:
            text, scored = self._prompt_text() + text, self._prompt_scores() + scored
        choice["text"] = text
        if self._logprobs:
            choice["logprobs"] = self._logprobs.describe(scored)

    def _prompt_text(self) -> str:
        if (prompt := self._request.prompt) is not None or not (tokenizer := self._model.tokenizer):
            return prompt or ""
        skip = self._body.skip_special_tokens
        return tokenizer.decode(self._request.prompt_token_ids, skip_special_tokens=skip)

    def _prompt_scores(self) -> list[Scored]:
        request = self._request
        logprobs, tops = (
            [None, *(request.prompt_logprobs or ())],
            [None, *(request.prompt_top_logprobs or ())],
        )
        return list(itertools.zip_longest(request.prompt_token_ids, logprobs, tops))


class ChatChoice(Choice):
    def __init__(self, model: Model, body: ChatCompletion, request: RequestOutput, index: int) -> None:
        super().__init__(model, body, request, index)
        self._body, self._cursor = body, MessageCursor()

    def _fill(self, choice: dict[str, Any]) -> None:
        message = self._output.message
        assert message
        if not self._body.stream:
            choice["message"] = message.as_dict()
        elif self._is_first:
            choice["delta"] = {"role": message.role, "content": "", **self._cursor.news(message)}
        else:
            choice["delta"] = self._cursor.news(message)
        if message.tool_calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if self._body.logprobs:
            choice["logprobs"] = chat_logprobs(self._model.spellings, self._new_scores())

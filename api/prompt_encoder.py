"""From a prompt in any form that `LLM` takes to its token ids."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.conversation import MAX_CHARACTERS, refuse_media, too_long
from llmctl.runtime.text.replies.formats import fit_messages
from llmctl.runtime.text.replies.reply import Reply
from llmctl.runtime.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt`, `prompt_token_ids` (also `input_ids`) or `messages`."""

CHAT_OPTIONS = ("tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message")
"""What may stand beside `messages` for the template, as well as `chat_template_kwargs`."""
TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_CONTENT_KEYS = ("prompt_token_ids", "input_ids", "messages", "prompt")
_COUNTED_EXCESS = 4096
"""A prompt is read only this many tokens past `max_seq_len`. Up to there, its refusal states its length."""


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        model: str,
        max_seq_len: int,
        vocab_size: int,
        *,
        openai: bool = False,
    ) -> None:
        """With `openai`, all conversations come in the form of OpenAI's API."""
        self._tokenizer, self._model, self._openai = tokenizer, model, openai
        self._max_seq_len, self._vocab_size = max_seq_len, vocab_size
        self._limit = max_seq_len + _COUNTED_EXCESS
        self._passed_over: set[str] = set()

    def encode(self, prompt: Any, *, add_special_tokens: bool = True, whole: bool = False) -> list[int]:
        """Raises InputError for anything that is no prompt. `whole` is for one whose start will be cut."""
        limit = MAX_CHARACTERS if whole else self._limit
        if isinstance(prompt, Mapping):
            if has_more := not prompt.keys() <= set(_CONTENT_KEYS):
                refuse_media({key: value for key, value in prompt.items() if key != "type"})
            key = _content_key(prompt)
            if key is None:
                raise InputError(
                    "a prompt that is a mapping needs `prompt`, `prompt_token_ids` or `messages`"
                )
            if has_more:
                self._warn_of_unused(prompt, key)
            if key == "messages":  # The template writes the special tokens that it wants.
                fit = fit_messages if self._openai or _is_openai_s(prompt) else None
                prompt = self._need_tokenizer().format_chat(prompt[key], chat_options(prompt), fit)
                add_special_tokens = False
            else:
                prompt = prompt[key]
        if not isinstance(prompt, str):
            return self._within_limit(self._given_ids(prompt, limit), limit)
        if len(prompt) > MAX_CHARACTERS:
            raise too_long()
        tokenizer = self._need_tokenizer()
        ids = tokenizer.encode(prompt, add_special_tokens=add_special_tokens, limit=limit + 1)
        tokenizer.check_vocabulary(ids, self._vocab_size)
        return self._within_limit(ids, limit)

    def reply(self, prompt: Any, ids: Sequence[int]) -> Reply | None:
        """What to expect in answer to a prompt that `encode` has turned into these ids, if it is a chat."""
        if not isinstance(prompt, Mapping) or _content_key(prompt) != "messages":
            return None
        choices = map(prompt.get, TOOL_OPTIONS)
        return Reply.of(self._need_tokenizer(), ids, prompt["messages"], chat_options(prompt), *choices)

    def _given_ids(self, given: Any, limit: int) -> list[int]:
        is_array = hasattr(given, "tolist") and getattr(given, "ndim", 1) == 1
        if is_array:
            ids = given[: limit + 1].tolist()
        elif isinstance(given, Iterable) and not (
            isinstance(given, bytes | bytearray | Set | Mapping) or hasattr(given, "ndim")
        ):
            ids = list(itertools.islice(given, limit + 1))
        else:
            raise InputError(f"a prompt is text or a list of token ids, not {type(given).__name__}")
        if set(map(type, ids)) <= {int}:
            return ids
        ids = [token.item() if getattr(token, "ndim", None) == 0 else token for token in ids]
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise InputError(f"a prompt's token ids must be integers, not {type(token).__name__}")
        return list(map(int, ids))

    def _within_limit(self, ids: list[int], limit: int) -> list[int]:
        if len(ids) > limit:
            raise InputError(
                f"the prompt has more than {limit} tokens, which leaves no room for output within "
                f"max_seq_len {self._max_seq_len}; shorten it, or raise build.max_seq_len"
            )
        return ids

    def _warn_of_unused(self, prompt: Mapping[Any, Any], content_key: str) -> None:
        used = (*CHAT_OPTIONS, *TOOL_OPTIONS, "chat_template_kwargs") if content_key == "messages" else ()
        unused = {
            f"{key!r:.40}"
            for key, value in prompt.items()
            if isinstance(key, str) and value is not None and key not in _CONTENT_KEYS and key not in used
        }
        if unused - self._passed_over and len(self._passed_over) < 100:
            logger.warning(
                "These keys of a prompt have no effect: %s. Sampling is set by SamplingParams, and a chat's "
                "options need `messages`",
                ", ".join(sorted(unused - self._passed_over)[:20]),
            )
            self._passed_over |= unused

    def _need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self._model} has no tokenizer; give token ids (`input_ids`), not text")
        return self._tokenizer


def chat_options(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments for the chat template: those beside `messages`, and those in `chat_template_kwargs`."""
    given = prompt.get("chat_template_kwargs")
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise InputError("chat_template_kwargs must map the names of a template's variables to their values")
    options = dict(given or {})
    for name in CHAT_OPTIONS:
        if prompt.get(name) is not None:
            if options.get(name) is not None:
                raise InputError(f"{name} is also given in chat_template_kwargs; keep one")
            options[name] = prompt[name]
    if prompt.get("tool_choice") == "none":  # A model that sees tools may call them.
        options.pop("tools", None)
    return options


def _is_openai_s(chat: Mapping[str, Any]) -> bool:
    """Whether it has what `apply_chat_template` does not take. Any other reaches the template as written."""
    messages = chat["messages"] if isinstance(chat["messages"], list | tuple) else ()
    return chat.get("tool_choice") is not None or not all(isinstance(each, Mapping) for each in messages)


def _content_key(prompt: Mapping[Any, Any]) -> str | None:
    return next((key for key in _CONTENT_KEYS if prompt.get(key) is not None), None)


def text_of_prompt(prompt: Prompt) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def split_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """What `generate` was given as a list of prompts, and whether it was just one."""
    if isinstance(prompts, str | bytes | bytearray | Mapping) or not isinstance(prompts, Iterable):
        return [prompts], True
    if getattr(prompts, "ndim", None) == 0:
        return [prompts], True
    items = iter(prompts)
    first = list(itertools.islice(items, 1))
    if first and isinstance(first[0].item() if getattr(first[0], "ndim", None) == 0 else first[0], Integral):
        return [itertools.chain(first, items) if items is prompts else prompts], True
    return [*first, *items], False

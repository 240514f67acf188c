"""What is expected of the reply to one conversation, and the grammar that holds the model to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from llmctl.recipes.errors import InputError
from llmctl.runtime.text.conversation import REASONING_KEYS, checked_messages, checked_options
from llmctl.runtime.text.guided import GuidedDecodingParams, bounded_json, serialize
from llmctl.runtime.text.replies.formats import (
    PLAIN_CALLS,
    CallFormat,
    Thinking,
    call_format,
    thinking_format,
)
from llmctl.runtime.text.replies.lark import ANY_TEXT, Lark, either
from llmctl.runtime.text.replies.markers import Markers
from llmctl.runtime.text.replies.tools import ToolUse
from llmctl.runtime.text.tokenizer import Tokenizer

Stage = Literal["start", "reasoning", "answer", "continued"]
"""Where the prompt leaves the model: free to reason, reasoning, past that, or within an answer."""

_TAIL_TOKENS = 32


@dataclass(frozen=True)
class Reply:
    thinking: Thinking | None
    calls: CallFormat
    markers: Markers
    use: ToolUse
    stage: Stage

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        messages: Sequence[Any],
        options: Mapping[str, Any],
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
    ) -> Self:
        """`options` are the chat template's, with the `tools`."""
        options = checked_options(options)
        use = ToolUse.of(options["tools"] or (), tool_choice, parallel_tool_calls)
        template = tokenizer.template_for(options)
        thinking, calls = (
            thinking_format(template, tokenizer.control_tokens),
            call_format(template),
        )
        if not (calls or use.required):
            if use.tools and tool_choice == "auto":
                raise InputError(
                    "this model's chat template has no format for tool calls that llmctl knows; set "
                    'tool_choice to "required" or to one function, or use a model that is trained for tools'
                )
            use = ToolUse({})
        stage: Stage = "start"
        if key := options["continue_final_message"]:
            stage = _continued_stage(thinking, key, checked_messages(messages[-1:])[0])
        elif thinking:
            stage = _stage(thinking, tokenizer.decode(prompt_ids[-_TAIL_TOKENS:], skip_special_tokens=False))
        if stage == "continued" and use.required:
            raise InputError("continue_final_message goes on with an answer, so no tool call can be required")
        calls = calls or PLAIN_CALLS
        return cls(thinking, calls, _markers(tokenizer, thinking, calls), use, stage)

    @property
    def stop_ids(self) -> frozenset[int]:
        token = self.markers.ids.get(self.calls.stop)
        return frozenset([token] if self.use.tools and token is not None else [])

    def grammar(self, guided: GuidedDecodingParams | None) -> str | None:
        """Free reasoning, and then calls or an answer in the given form. None if nothing is enforced."""
        if not (guided or self.use.needs_grammar):
            return None
        if guided and (self.stage == "continued" or not (self.thinking or self.use.tools)):
            return serialize([guided.part()])
        lark = Lark(self.markers)
        body = self._body(lark, guided)
        if (thinking := self.thinking) and self.stage in ("start", "reasoning"):
            thought = f"{lark.through(thinking.closer)} {lark.text(thinking.gap)}"
            opened = f"({lark.text(thinking.opener)} {thought})?"
            body = f"{opened if self.stage == 'start' else thought} {body}"
        return lark.serialize(body)

    def _body(self, lark: Lark, guided: GuidedDecodingParams | None) -> str:
        calls, options = self.calls, []
        if self.use.tools:
            first, rest = self._calls(lark)
            starts = [lark.text(opener) for opener in calls.openers] + ['""'] * bool(calls.bare)
            options.append(f"{either(starts)} {first} {rest}")
        if guided and not self.use.required:
            options.append(f"{lark.text(calls.answer_start)} {lark.part(guided.part())}")
        elif not self.use.required:  # Free text, in which an opener still starts a strict call.
            text = rf"/(\s*[^\s{re.escape(calls.bare)}](?s:.*))?/" if calls.bare else ANY_TEXT
            start = "" if self.stage == "continued" else lark.text(calls.answer_start)
            options.append(f"{start} {text}")
            if not calls.answer_start:
                options += [f"{lark.through(opener, text)} {first} {rest}" for opener in calls.openers]
        return either(options)

    def _calls(self, lark: Lark) -> tuple[str, str]:
        """What follows the first opener, and the calls that may come after that one."""
        calls, tools = self.calls, list(self.use.tools.values())
        bounded_json([tool.parameters for tool in tools], "the list of the tools' schemas")
        try:
            inside = calls.notation.rule(lark, tools, several=self.use.parallel)
        except InputError:
            raise
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(f"a tool's parameters are no valid JSON schema: {error!s:.200}") from None
        padding = lark.text(calls.padding)
        first = lark.rule(f"{padding} {inside} {padding} {lark.text(calls.closer)}")
        if calls.between is None or not self.use.parallel:
            return first, ""
        return first, f"({lark.text(calls.between + calls.openers[0])} {first})*"


def _markers(tokenizer: Tokenizer, thinking: Thinking | None, calls: CallFormat) -> Markers:
    texts = [*calls.openers, calls.closer, calls.stop, *calls.notation.markers]
    return Markers(tokenizer, texts + (list(vars(thinking).values()) if thinking else []))


def _stage(thinking: Thinking, prompt_end: str) -> Stage:
    """A template may open the reasoning itself, or close it to turn it off."""
    end = prompt_end.rstrip()
    if end.endswith((thinking.opener, (thinking.opener + thinking.label).rstrip())):
        return "reasoning"
    return "answer" if end.endswith(thinking.closer) else "start"


def _continued_stage(thinking: Thinking | None, key: Any, last: Mapping[str, Any]) -> Stage:
    if not thinking:
        return "continued"
    said = str(last.get("content", ""))
    is_open = said.rfind(thinking.opener) > said.rfind(thinking.closer)
    return "reasoning" if is_open or key in REASONING_KEYS else "continued"

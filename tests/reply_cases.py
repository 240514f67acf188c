"""Stand-ins for each family's tokenizer and template, with its markers and nothing else of it."""

import functools
from dataclasses import dataclass

from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.message import AssistantMessage
from llmctl.runtime.text.replies.parser import ReplyParser
from llmctl.runtime.text.replies.reply import Reply
from llmctl.runtime.text.tokenizer import Tokenizer
from tests.guided_cases import merging_tokenizer

USER = [{"role": "user", "content": "Hi"}]
TURNS = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<|user|>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{{ m.tool_call_id }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ begun }}{% endif %}"
)


@dataclass(frozen=True)
class Family:
    call: str
    """How it calls `weather` for Lima and 2 days."""
    thought: str = ""
    """How it reasons `Hm.` first."""
    special: str = ""
    plain: str = ""
    """Tokens that are not skipped."""
    mentions: str = ""
    """What else its template holds."""
    answer: str = "{}"

    @functools.cached_property
    def original(self):
        template = f"{{# {self.special} {self.plain} {self.mentions} #}}{TURNS}"
        return merging_tokenizer(self.special.split(), self.plain.split(), template)

    @functools.cached_property
    def tokenizer(self):
        original = self.original
        return Tokenizer(original.backend_tokenizer, original.chat_template, original.special_tokens_map)

    def reply(self, tools=None, choice=None, parallel=None, messages=USER, **options):
        options["tools"] = tools
        ids = self.tokenizer.chat(messages, **options)
        return Reply.of(self.tokenizer, ids, messages, options, choice, parallel)

    def parse(self, output, reply, *, guided=False, **options):
        """`output` is text or token ids."""
        message, detokenizer = AssistantMessage(), Detokenizer(self.tokenizer, [], **options)
        skip = options.get("skip_special_tokens", True)
        parser = ReplyParser(reply, message, guided=guided, skip_special_tokens=skip)
        for token in self.tokenizer.encode(output) if isinstance(output, str) else output:
            stopped = detokenizer.push(token)
            parser.follow(detokenizer, token)
            if stopped:
                break
        detokenizer.finish()
        parser.follow(detokenizer, None)
        return message


ARGUMENTS = '{"city": "Lima", "days": 2}'
QWEN = {"thought": "<think>\nHm.\n</think>\n\n", "plain": "<think> </think> <tool_call> </tool_call>"}
FAMILIES = {
    "llama-3": Family(
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
        special="<|python_tag|> <|eom_id|>",
        mentions='<|start_header_id|> "parameters"',
    ),
    "qwen": Family(f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>', **QWEN),
    "qwen-3.5": Family(
        "<tool_call>\n<function=weather>\n<parameter=city>\nLima\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        mentions="<function=",
        **QWEN,
    ),
    "mistral": Family(
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
        "[THINK]Hm.[/THINK]",
        "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    ),
    "mistral-nemo": Family(
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}]', special="[TOOL_CALLS]"
    ),
    "granite-3": Family(
        f'<tool_call>[{{"name": "weather", "arguments": {ARGUMENTS}}}]',
        "<think>Hm.</think><response>",
        "<|tool_call|>",
        mentions="<|start_of_role|> <think></think> <response></response>",
    ),
    "gemma-4": Family(
        '<|tool_call>call:weather{city:<|"|>Lima<|"|>,days:2}<tool_call|>',
        "<|channel>thought\nHm.<channel|>",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
    ),
    "gpt-oss": Family(
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|start|> <|channel|> <|message|> <|call|> <|constrain|> <|return|>",
        answer="<|channel|>final<|message|>{}",
    ),
}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [tool("weather", WEATHER), tool("now")]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]

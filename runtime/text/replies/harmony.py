"""gpt-oss's replies: a series of messages, each with a header that names its channel and its recipient."""

import re
from collections.abc import Sequence

from llmctl.runtime.text.guided import literal
from llmctl.runtime.text.replies.json_calls import copy_json
from llmctl.runtime.text.replies.lark import Lark, either
from llmctl.runtime.text.replies.notation import Calls, Notation
from llmctl.runtime.text.replies.stream import Reading
from llmctl.runtime.text.replies.tools import Tool

START, CHANNEL, MESSAGE, END, CALL = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"
_RECIPIENT = re.compile(r"to=functions\.([\w.:/-]+)")


class Harmony(Notation):
    """The recipient may stand before the channel or after it, so this reads from a header's start."""

    markers = (START, CHANNEL, MESSAGE, END, CALL, "<|constrain|>")

    def read(self, calls: Calls, *, marked: bool) -> Reading[None]:
        header, stop = yield from calls.stream.before(calls.signed(MESSAGE))
        if stop and (recipient := _RECIPIENT.search(header)):
            yield from copy_json(calls, calls.start(recipient[1]))

    def rule(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        between = lark.text(f"<|constrain|>json{MESSAGE}")
        return either(
            f"{literal(f'{tool.name} ')} {between} {lark.json(tool.arguments(), tool)}" for tool in tools
        )

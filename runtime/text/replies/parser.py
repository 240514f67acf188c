"""From one output's text, as it comes, to its reasoning, its content and its tool calls."""

from collections import deque

from llmctl.runtime.text.detokenizer import Detokenizer
from llmctl.runtime.text.message import AssistantMessage
from llmctl.runtime.text.replies import harmony
from llmctl.runtime.text.replies.notation import Calls
from llmctl.runtime.text.replies.reply import Reply
from llmctl.runtime.text.replies.stream import Reading


class ReplyParser:
    """Fills in `message`. With no reasoning and no call, its content is exactly the output's text."""

    def __init__(
        self,
        reply: Reply,
        message: AssistantMessage,
        *,
        guided: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        """A `guided` answer is taken as it is, whatever it spells."""
        self._reply, self._guided, self._signed = reply, guided, reply.markers.signed
        self._shown = reply.markers.shown[skip_special_tokens]
        self._calls = Calls(message, reply.use, reply.markers, self._shown, self._signed(reply.calls.closer))
        self._stream = self._calls.stream
        self._content = _Prose(message, "content", self._calls)
        self._reasoning = _Prose(message, "reasoning_content", self._calls)
        self._openers = tuple(map(self._signed, reply.calls.openers)) if reply.use.tools else ()
        is_harmony = isinstance(reply.calls.notation, harmony.Harmony)
        self._reading = self._read_messages() if is_harmony else self._read()
        self._marks: deque[tuple[int, int, str]] = deque()
        """Where markers start and end in the output's text, with their signs, until they are fed."""
        self._num_fed = self._length = 0
        may_reason = reply.thinking and reply.stage in ("start", "reasoning")
        self._message, self._is_plain = message, not (may_reason or reply.use.tools or is_harmony)

    def follow(self, detokenizer: Detokenizer, token_id: int | None) -> None:
        """Read what the detokenizer has released after taking this token; or after finishing, with None."""
        if self._is_plain:
            self._message.content = detokenizer.text
            return
        length, text = detokenizer.length, detokenizer.text
        if sign := self._reply.markers.signs.get(-1 if token_id is None else token_id):
            start = length - len(self._shown[ord(sign)])
            if start >= self._length:  # Else a stop string has cut it off.
                self._marks.append((start, length, sign))
        self._length, new = length, ""
        while self._marks and self._marks[0][1] <= len(text):
            start, end, sign = self._marks.popleft()
            new, self._num_fed = new + text[self._num_fed : start] + sign, end
        end = min(len(text), self._marks[0][0]) if self._marks and token_id is not None else len(text)
        new, self._num_fed = new + text[self._num_fed : end], end
        self.feed(new, last=token_id is None)

    def feed(self, text: str, *, last: bool = False) -> None:
        """The next piece, with signs in place of markers."""
        self._stream.text += text
        self._stream.ended = last
        next(self._reading, None)
        if last and not self._calls.count:
            self._content.flush()

    def _read(self) -> Reading[None]:
        stream, reply, content = self._stream, self._reply, self._content
        reasoned = yield from self._read_reasoning()
        if reply.use.tools and reply.stage != "continued" and (reply.calls.bare or self._guided):
            yield from self._read_leading_calls()
        is_verbatim = self._guided and not self._calls.count
        content.strips = reasoned and not is_verbatim
        end = self._signed(reply.thinking.answer_end) if reasoned and reply.thinking else ""
        stops = () if is_verbatim else (*self._openers, end)
        while stop := (yield from stream.until(stops, content.add)):
            if stop != end and not (yield from self._read_calls(marked=True)):
                content.add(stop)

    def _read_reasoning(self) -> Reading[bool]:
        stream, thinking, stage = self._stream, self._reply.thinking, self._reply.stage
        if not thinking or stage not in ("start", "reasoning"):
            return False
        yield from stream.skip_space()
        if (yield from stream.take(self._signed(thinking.opener))):
            yield from stream.take(thinking.label)
        elif stage == "start":
            stream.at = 0
            return False
        self._reasoning.strips = True
        yield from stream.until((self._signed(thinking.closer),), self._reasoning.add)
        if not self._guided:
            yield from stream.skip_space()
        yield from stream.take(self._signed(thinking.gap))
        return True

    def _read_leading_calls(self) -> Reading[None]:
        stream, start = self._stream, self._stream.at
        yield from stream.skip_space()
        marked = bool((yield from stream.take(*self._openers)))
        may_be_call = marked or (yield from stream.peek()) == self._reply.calls.bare
        if not (may_be_call and (yield from self._read_calls(marked=marked))):
            stream.at = start

    def _read_calls(self, *, marked: bool) -> Reading[bool]:
        """If there are none, nothing is read."""
        stream, calls = self._stream, self._calls
        start, count = stream.at, calls.count
        yield from self._reply.calls.notation.read(calls, marked=marked)
        if calls.count == count:
            stream.at = start
            return False
        yield from stream.skip_space()
        yield from stream.take(calls.closer)
        self._content.strips = True
        return True

    def _read_messages(self) -> Reading[None]:
        """Harmony's. The channel `analysis` is reasoning, and the others are content."""
        stream, signed, stage = self._stream, self._signed, self._reply.stage
        ends = signed(harmony.END), signed(harmony.CALL)
        starts = signed(harmony.START), signed(harmony.CHANNEL), " to="
        if stage in ("reasoning", "continued"):
            yield from stream.until(ends, (self._reasoning if stage == "reasoning" else self._content).add)
        while (yield from stream.peek()):
            prose, start = self._content, stream.at
            if (yield from stream.take(*starts)):
                stream.at = start
                if self._reply.use.tools and (yield from self._read_calls(marked=True)):
                    yield from stream.take(*ends)
                    continue
                header, _ = yield from stream.before(signed(harmony.MESSAGE))
                prose = self._reasoning if f"{starts[1]}analysis" in header else prose
            prose.new_paragraph()
            yield from stream.until(ends, prose.add)


class _Prose:
    """One of a message's texts. Whitespace at its end waits, since none is kept before a marker."""

    def __init__(self, message: AssistantMessage, key: str, calls: Calls) -> None:
        self._message, self._key, self._plain = message, key, calls.plain
        self._waiting = ""
        self.strips = False
        """Whether it drops whitespace at its start."""

    def add(self, text: str) -> None:
        text, so_far = self._waiting + self._plain(text), getattr(self._message, self._key) or ""
        text = text.lstrip() if self.strips and not so_far else text
        solid = text.rstrip()
        self._waiting = text[len(solid) :]
        if solid:
            setattr(self._message, self._key, so_far + solid)

    def new_paragraph(self) -> None:
        self._waiting = "\n\n" if getattr(self._message, self._key) else ""

    def flush(self) -> None:
        setattr(self._message, self._key, getattr(self._message, self._key) + self._waiting)
        self._waiting = ""

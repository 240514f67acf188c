"""Trying a grammar in a process of its own, before the engine's process compiles it.

llguidance can't be interrupted, and a long enough chain of rules overflows its stack, which ends the process.
Here that costs one request. This file is also that process's program, so it imports nothing of llmctl's.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

MAX_SECONDS = 3
"""Of CPU time, to compile a grammar and make its first mask."""
STACK_BYTES = 2**20
"""Half of the least that a thread of the engine has."""


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_ids: list[int]

    def load(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer_json, n_vocab=self.size, eos_token=self.eos_ids)


class Verdict(NamedTuple):
    grammar: str
    """With any GBNF turned into Lark's notation."""
    error: str


class Trial:
    """For one thread at a time. The process starts with the first grammar, and ends with its parent."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        """Without a vocabulary, grammars are only compiled."""
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None

    def judge(self, grammar: str) -> Verdict:
        lines: list[object] = [[grammar, MAX_SECONDS]]
        if not (process := self._process) or process.poll() is not None:
            self.close()
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for its parent.
            )
            lines.insert(0, self._vocabulary)
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.writelines(f"{json.dumps(line)}\n".encode() for line in lines)
            process.stdin.flush()
        if answer := process.stdout.readline():
            return Verdict(*json.loads(answer))
        if (status := process.wait()) == -signal.SIGPROF:
            return Verdict("", f"it takes more than {MAX_SECONDS} s to compile, the limit; simplify it")
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
            return Verdict("", "its rules or references are nested too deeply; simplify it")
        raise ChildProcessError(f"the process that tries grammars ended with status {status}")

    def interrupt(self) -> None:
        """Any thread may end a trial that is under way."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def start_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """With its first mask made, whose work its copies then share."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    return matcher


def explain(error: str) -> str:
    """llguidance's message on one line, without its excerpt of the grammar."""
    if "retriever does not fetch" in error:
        return "a $ref points outside the schema, and nothing is fetched; put what it names under $defs"
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    lines = [line.strip() for line in error.splitlines() if line[:1] != " " and line != "<non-verbose/>"]
    text = " ".join(lines)
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def _judge(tokenizer: LLTokenizer | None, grammar: str) -> Verdict:
    whole = json.loads(grammar)
    for part in whole["grammars"]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
            except Exception as error:  # It raises nothing more specific.
                return Verdict("", f"it has no `start:` rule as in Lark, and as GBNF: {explain(str(error))}")
    grammar = json.dumps(whole, ensure_ascii=False)
    if tokenizer is None:
        return Verdict(grammar, explain(LLMatcher.validate_grammar(grammar)))
    # llguidance would force the text `<s>` as the token of that name, and then reject it for being no text.
    if any(map(tokenizer.is_special_token, tokenizer.tokenize_str(grammar.replace("\\", "")))):
        whole["grammars"][0]["name"] = "whole"
        whole["grammars"].insert(0, {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: @whole'})
        grammar = json.dumps(whole, ensure_ascii=False)
    matcher = start_matcher(tokenizer, grammar)
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    if not matcher.is_stopped() and matcher.consume_token(mask.bit_length() - 1):
        matcher.rollback(1)  # Speculation needs this, which some of Lark's options rule out.
    return Verdict(grammar, explain(matcher.get_error()))


def _serve() -> None:
    vocabulary = json.loads(sys.stdin.buffer.readline())
    tokenizer = Vocabulary(*vocabulary).load() if vocabulary else None
    for grammar, seconds in map(json.loads, sys.stdin.buffer):
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        print(json.dumps(_judge(tokenizer, grammar)), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(5)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()

"""What `llmctl run` does with its prompts: checks them, starts an engine that suits them, and runs them."""

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmctl.api import pipeline
from llmctl.api.arguments import expecting_adapters
from llmctl.api.handle import Delta
from llmctl.api.llm import LLM
from llmctl.api.prompts import Entries, Entry, checked_prompts, given_prompts
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.peft_config import PeftConfig
from llmctl.runtime.data.record import located
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.files import expand_path, read_json
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import LoRARequest, RequestOutput
from llmctl.runtime.text.guided import GuidedDecodingParams, serialize

LOGPROB_FIELDS = ("logprobs", "prompt_logprobs", "top_logprobs")


class RunSettings:
    """What holds for all prompts, checked before any work."""

    def __init__(
        self,
        sampling: Mapping[str, Any],
        lora: Path | None,
        *,
        chat: bool,
        as_json: bool,
        system: str | None = None,
    ) -> None:
        """`sampling` has fields of `SamplingParams`. Each that is not None replaces a record's own."""
        self.flags = {name: value for name, value in sampling.items() if value is not None}
        self.params = SamplingParams(**self.flags)
        self.lora = lora and os.path.expanduser(lora)
        self.chat, self.system = chat or system is not None, system
        self.unprinted = () if as_json else LOGPROB_FIELDS
        if self.lora:
            PeftConfig.read(Path(self.lora))
        if self.params.guided_decoding:
            _try_grammar(self.params.guided_decoding)
        if any(self.flags.get(name) for name in self.unprinted):
            raise InputError("log-probabilities are printed only as JSON; add --json")

    def request(self, entry: Entry) -> tuple[dict[str, Any], SamplingParams, LoRARequest | None]:
        params = SamplingParams(**entry.sampling | self.flags) if entry.sampling else self.params
        folder = entry.lora or self.lora
        prompt, messages = entry.prompt, entry.prompt.get("messages")
        if self.system is not None and messages and messages[0]["role"] != "system":
            prompt = {**prompt, "messages": [{"role": "system", "content": self.system}, *messages]}
        return prompt, params, LoRARequest(folder, 0, folder) if folder else None


@dataclass(frozen=True)
class PromptRun:
    llm: LLM
    settings: RunSettings
    total: int
    entries: Iterator[Entry]

    def stream(self, entry: Entry) -> Iterator[Delta]:
        prompt, params, lora = self.settings.request(entry)
        with located(entry.where):
            yield from self.llm.stream(prompt, params, lora_request=lora)

    def outputs(self, entries: Iterator[Entry]) -> Iterator[tuple[Entry, RequestOutput]]:
        """Each entry with its output, in order."""
        running: collections.deque[Entry] = collections.deque()

        def requests() -> Iterator[tuple[dict[str, Any], SamplingParams, LoRARequest | None]]:
            for entry in entries:
                running.append(entry)
                yield self.settings.request(entry)

        for output in self.llm.generate_each(requests()):
            yield running.popleft(), output


@contextlib.contextmanager
def start_run(
    texts: Sequence[str], file: Path | None, settings: RunSettings, recipe: Recipe, opened: Engine | None
) -> Iterator[PromptRun]:
    """The prompts are `texts`, or those of `file`, where `-` is stdin."""
    with (
        checked_run(texts, file, settings, recipe, opened) as (recipe, total, entries),
        LLM.from_engine(pipeline.engine_for(recipe, opened), recipe) as llm,
    ):
        yield PromptRun(llm, settings, total, entries)


@contextlib.contextmanager
def checked_run(
    texts: Sequence[str], file: Path | None, settings: RunSettings, recipe: Recipe, opened: Engine | None
) -> Iterator[tuple[Recipe, int, Iterator[Entry]]]:
    """The recipe that suits the prompts, their number, and the prompts."""
    if (width := settings.params.beam_width) > recipe.build.max_beam_width:
        raise InputError(
            f"--beam-width is {width}, but build.max_beam_width is {recipe.build.max_beam_width}; "
            f"build with --set build.max_beam_width={width}"
        )
    with _gather(texts, file, settings) as (total, has_adapters, entries):
        recipe = expecting_adapters(recipe, opened) if settings.lora or has_adapters else recipe
        yield recipe, total, entries


def guided_by(schema_file: Path | None, regex: str | None) -> GuidedDecodingParams | None:
    if schema_file and regex is not None:
        raise InputError("give --json-schema or --regex, not both")
    if not schema_file:
        return None if regex is None else GuidedDecodingParams(regex=regex)
    schema = read_json(expand_path(schema_file))
    with located(str(schema_file)):
        return GuidedDecodingParams(json=schema)


def _try_grammar(guided: GuidedDecodingParams) -> None:
    from llmctl.runtime.text.grammar_trial import Trial

    with contextlib.closing(Trial(None)) as trial:
        if error := trial.judge(serialize([guided.part()])).error:
            raise InputError(
                f"the {'regex' if guided.json is None else 'JSON schema'} can't be used: {error}"
            )


def _gather(
    texts: Sequence[str], file: Path | None, settings: RunSettings
) -> contextlib.AbstractContextManager[Entries]:
    if bool(texts) == bool(file):
        raise InputError("give prompts as arguments or with --input FILE" + (", not both" if texts else ""))
    if file is None:
        return contextlib.nullcontext(given_prompts(texts, chat=settings.chat))
    path = Path("/dev/stdin" if str(file) == "-" else os.path.expanduser(file))
    return checked_prompts(path, chat=settings.chat, flags=settings.flags, unused=settings.unprinted)

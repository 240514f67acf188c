"""The members of `LLM` that are there for the other tools' scripts."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from llmctl.api.compat import sampling
from llmctl.api.compat.llm_args import RunningArgs
from llmctl.api.compat.logprobs import LogprobShaper
from llmctl.api.compat.results import GenerationResult
from llmctl.api.handle import RequestHandle
from llmctl.api.prompt_encoder import Prompt
from llmctl.recipes.errors import InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.engine.engine import TokenizerChoice
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.runtime.scheduler.request import LoRARequest
from llmctl.runtime.text.tokenizer import Tokenizer, load_tokenizer, wrap_tokenizer


class BorrowedMethods(ABC):
    tokenizer: Tokenizer | None

    @property
    @abstractmethod
    def args(self) -> RunningArgs: ...

    @abstractmethod
    def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> RequestHandle: ...

    @property
    def max_beam_width(self) -> int:
        return self.args.max_beam_width

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        lora_request: LoRARequest | None = None,
        *,
        streaming: bool = False,
    ) -> GenerationResult:
        """`submit` as TensorRT-LLM has it: the result is the output so far, and not a stream of deltas."""
        handle = self.submit(inputs, sampling_params, lora_request=lora_request)
        if handle.refused:
            handle.result()
        shaper = LogprobShaper(copy.copy(sampling_params) or SamplingParams(), self.tokenizer)
        return GenerationResult(handle, shaper, streaming=streaming)

    def get_default_sampling_params(self) -> SamplingParams:
        return sampling.SamplingParams()

    def get_tokenizer(self) -> Any:
        """The tokenizer as `transformers` loads it."""
        if self.tokenizer is None:
            raise InputError("this LLM has no tokenizer")
        return self.tokenizer.original()


def prompts_or_inputs(prompts: Any, inputs: Any) -> Any:
    """`inputs` is TensorRT-LLM's name for `generate`'s first argument."""
    if prompts is not None and inputs is not None:
        raise InputError("prompts and inputs are the same argument; give only one")
    return prompts if inputs is None else inputs


def choose_tokenizer(given: Any, recipe: Recipe, *, skip: bool) -> TokenizerChoice:
    """From a folder, a model's hub name, or a tokenizer that is loaded already."""
    if skip:
        if given is not None:
            raise InputError("tokenizer and skip_tokenizer_init disagree; give only one")
        return None
    if given is None or given == recipe.model:
        return "own"
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "special_tokens_map"):
        return wrap_tokenizer(given)
    if not isinstance(given, str | Path):
        raise InputError(
            f"tokenizer takes a folder, a hub name or a tokenizer of transformers, not {given!r:.60}"
        )
    folder, trusted = Path(given).expanduser(), recipe.trust_remote_code
    if not folder.is_dir():
        folder = hub.fetch_model(str(given), weights=False, trust_remote_code=trusted)
    if not (tokenizer := load_tokenizer(folder, trusted)):
        raise InputError(f"{given} has no tokenizer; name a folder that holds tokenizer.json")
    return tokenizer

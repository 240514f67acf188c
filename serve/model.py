"""The served model, as the HTTP process knows it: its names, its tokenizer and its limits."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

import torch

from llmctl.api.prompt_encoder import PromptEncoder, chat_options
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.client import Client
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.text.conversation import checked_options
from llmctl.runtime.text.tokenizer import Tokenizer, load_tokenizer
from llmctl.serve.async_client import AsyncClient, Generation, Opened
from llmctl.serve.errors import ApiError
from llmctl.serve.logprobs import Spellings
from llmctl.serve.messages import Ready
from llmctl.serve.options import Served
from llmctl.serve.protocol.conversation import effort_variables
from llmctl.serve.protocol.forms import Form
from llmctl.serve.protocol.requests import ChatCompletion, Completion, Detokenize, Generate, Tokenize
from llmctl.serve.sampling import model_defaults, sampling_params


class Model:
    def __init__(self, served: Served, ready: Ready) -> None:
        recipe, limits = served.recipe, ready.limits
        checkpoint = Checkpoint.open(Path(os.fsdecode(ready.checkpoint)))
        self.served, self.tokenizer = served, load_tokenizer(checkpoint.folder, recipe.trust_remote_code)
        self.spellings = Spellings(self.tokenizer)
        self._max_seq_len = limits.max_seq_len
        self._vocab_size, self._created = checkpoint.config.vocab_size, int(time.time())
        self._defaults = model_defaults(checkpoint.folder)
        self._encoder = PromptEncoder(
            self.tokenizer, served.name, limits.max_seq_len, self._vocab_size, openai=True
        )
        setup = Setup(checkpoint, torch.device("cpu"), getattr(torch, ready.dtype), limits, recipe.runtime)
        self._client = Client(setup, self.tokenizer)
        self.executor = AsyncClient(self._client, limits.max_batch_size + served.max_queue)

    def find(self, name: str | None) -> str:
        """A request's `model` is only ever compared with the names that are served."""
        if name and name not in self.served.names:
            message = f"the model {name!r:.200} does not exist; /v1/models lists those that do"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or self.served.name

    def describe(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "llmctl",
            "root": self.served.recipe.model,
            "parent": self.served.name if name in self.served.adapters else None,
            "max_model_len": self._max_seq_len,
        }

    async def submit(self, generation: Generation, body: Generate) -> None:
        """Tokenize and check on another thread, and then start all of the prompts, or none."""
        opened: list[Opened] = []
        if _is_quick(body):
            self._open(body, opened)
        else:
            opening = asyncio.get_running_loop().run_in_executor(None, self._open, body, opened)
            try:
                await asyncio.shield(opening)
            except BaseException:
                opening.add_done_callback(lambda _: self.executor.discard(opened))
                raise
        self.executor.submit(generation, opened, body.model if body.model in self.served.adapters else None)

    def tokenize(self, body: Tokenize) -> dict[str, Any]:
        """With no limit on the length, since a client counts tokens to find out whether they fit."""
        self.find(body.model)
        prompt = body.chat if body.messages else body.prompt
        ids = self._encoder.encode(prompt, add_special_tokens=body.add_special_tokens, whole=True)
        return {"count": len(ids), "max_model_len": self._max_seq_len, "tokens": ids}

    def detokenize(self, body: Detokenize) -> dict[str, Any]:
        self.find(body.model)
        if (token := max(body.tokens, default=0)) >= self._vocab_size:
            raise InputError(f"the token id {token} is outside the vocabulary (0 to {self._vocab_size - 1})")
        return {"prompt": self._need_tokenizer().decode(body.tokens, skip_special_tokens=False)}

    def _open(self, body: Generate, opened: list[Opened]) -> None:
        params, source, special = sampling_params(body, self._defaults), "messages", False
        if isinstance(body, Completion):
            source, special = "prompt", body.add_special_tokens
        for prompt in body.prompts:
            if isinstance(body, ChatCompletion) and body.reasoning_effort:
                template = self._need_tokenizer().template_for(checked_options(chat_options(prompt)))
                variables = effort_variables(body.reasoning_effort, template)
                prompt = {**prompt, "chat_template_kwargs": variables | body.chat_template_kwargs}
            ids = self._encoder.encode(prompt, add_special_tokens=special)
            self._require_fit(len(ids), body.most_tokens or body.min_tokens or 1, source)
            request, order = self._client.open(ids, params, None, self._encoder.reply(prompt, ids))
            request.prompt = prompt if isinstance(prompt, str) else None
            opened.append((request, order))

    def _require_fit(self, length: int, wanted: int, param: str) -> None:
        if length + wanted > self._max_seq_len:
            raise ApiError(
                400,
                f"this model's maximum context length is {self._max_seq_len} tokens, but the prompt has "
                f"{length} and the output may have {wanted}; shorten the prompt, or lower max_tokens",
                param=param,
                code="context_length_exceeded",
            )

    def _need_tokenizer(self) -> Tokenizer:
        if not self.tokenizer:
            raise InputError(f"{self.served.name} has no tokenizer")
        return self.tokenizer


def _is_quick(body: Generate) -> bool:
    """One prompt with nothing to tokenize and no grammar, which takes less time than waking a thread."""
    is_ids = isinstance(body, Completion) and isinstance(body.prompt, list) and body.prompts[0] is body.prompt
    return is_ids and not body.bad_words and body.model_fields_set.isdisjoint(Form.model_fields)

"""A model's tokenizer, with the ids of `transformers` but without the seconds that importing it takes.

`transformers` does not always use tokenizer.json as written: its classes rebuild parts of it. So it is
asked once for each tokenizer, and what it built is kept under `LLMCTL_HOME`.
"""

import functools
import inspect
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers

from llmctl.recipes.errors import InputError
from llmctl.runtime.host import store
from llmctl.runtime.host.files import read_json
from llmctl.runtime.text.conversation import MAX_CHARACTERS, checked_messages, checked_options, too_long
from llmctl.runtime.text.tokenizer_files import VOCABULARIES, from_transformers, tokenizer_files

_ENCODING_OPTIONS = ("sanitize_control_tokens", "truncation", "max_length", "padding", "tokenizer_kwargs")
"""The arguments of `apply_chat_template` that act on the rendered text. They are left to `transformers`."""
_RESULT_OPTIONS = ("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask")
"""Those that shape only its result, and not the prompt."""
_TOKENS_NEAR_A_CUT = 256
"""Cutting a text changes no more than this many of the tokens before the cut."""

Message = Mapping[str, Any]


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        backend: Any,
        chat_template: str | Mapping[str, str] | None,
        special_tokens: Mapping[str, Any],
        load_original: Callable[[], Any] | None = None,
    ) -> None:
        """`backend` is a `tokenizers.Tokenizer` or, for one that is Python code, that of `transformers`."""
        self._backend, self._is_python = backend, not isinstance(backend, tokenizers.Tokenizer)
        self._templates, self._special_tokens = chat_template, special_tokens
        self._original = functools.cache(load_original or (lambda: backend))
        self._original_lock = threading.Lock()
        self._python_size = len(backend) if self._is_python else 0
        self.is_byte_level = isinstance(getattr(backend, "decoder", None), tokenizers.decoders.ByteLevel)
        self._is_mistral_common = type(backend).__name__ == "MistralCommonBackend"

    def __getattr__(self, name: str) -> Any:
        """What this class lacks, such as `apply_chat_template`, is looked up in `original`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original(), name)

    def original(self) -> Any:
        """The tokenizer of `transformers`, which is loaded on first use."""
        with self._original_lock:
            return self._original()

    @property
    def has_chat_template(self) -> bool:
        """Whether `chat` works without being given a template."""
        has_default = not isinstance(self._templates, Mapping) or "default" in self._templates
        return self._is_mistral_common or bool(self._templates and has_default)

    @functools.cached_property
    def eos_token_id(self) -> int | None:
        """The tokenizer's own end token, which a fine-tune's config may not list."""
        return self._special_id("eos_token")

    @functools.cached_property
    def bos_token_id(self) -> int | None:
        return self._special_id("bos_token")

    def _special_id(self, name: str) -> int | None:
        if self._is_python:
            return getattr(self._backend, f"{name}_id")
        spelling = self._special_tokens.get(name)
        return self._backend.token_to_id(spelling) if spelling else None

    @property
    def is_python(self) -> bool:
        """Whether it is code, which has no tokenizer.json that another library could read."""
        return self._is_python

    @property
    def size(self) -> int:
        return self._python_size or self._backend.get_vocab_size()

    @functools.cached_property
    def control_tokens(self) -> dict[str, int]:
        """The added tokens that are special or in angle brackets. To llguidance, they are no text."""
        if self._is_python:
            return dict(zip(self._backend.all_special_tokens, self._backend.all_special_ids, strict=False))
        added = self._backend.get_added_tokens_decoder().items()
        return {each.content: n for n, each in added if each.special or re.fullmatch("<.*>", each.content)}

    def template_for(self, options: Mapping[str, Any]) -> str:
        """The chat template that checked options choose. mistral-common has none, so its tokens stand in."""
        from llmctl.runtime.text.chat import choose_template

        if self._is_mistral_common:
            return " ".join(["tool_calls", *self.control_tokens])
        return choose_template(
            self._templates, options["chat_template"], has_tools=options["tools"] is not None
        )

    def to_json(self) -> str:
        return self._backend.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """The text's ids, or only the first `limit`, which costs the same however long the text is."""
        if limit is None:
            return self._encode(text, add_special_tokens)
        size = 5 * (limit + _TOKENS_NEAR_A_CUT)
        while True:
            ids = self._encode(text[:size], add_special_tokens)
            if size >= len(text) or len(ids) >= limit + _TOKENS_NEAR_A_CUT:
                return ids[:limit]
            size *= 2

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """An id that only the model has, whose vocabulary may be padded, has no text."""
        if self._is_python:
            ids = [token for token in ids if token < self._python_size]
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary writes it."""
        find = self._backend.convert_ids_to_tokens if self._is_python else self._backend.id_to_token
        return find(token_id)

    def chat(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """A conversation in the model's chat format, up to where the assistant speaks.

        `options` are those of `apply_chat_template`: `tools`, `documents`, `chat_template`,
        `continue_final_message` and so on, and any variables of the template.
        """
        prompt = self.format_chat(messages, options)
        return self.encode(prompt, add_special_tokens=False) if isinstance(prompt, str) else prompt

    def format_chat(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        fit: Callable[[str, Any], Any] | None = None,
    ) -> str | list[int]:
        """`chat`'s text, to encode with no added special tokens; or its ids, if no text stands for them.

        `fit` gets the template and the checked messages, and returns those to render.
        """
        from llmctl.runtime.text import chat

        turns = checked_messages(messages)
        options = checked_options(
            {key: value for key, value in options.items() if key not in _RESULT_OPTIONS}
        )
        template, asked = self.template_for(options), options.pop("chat_template")
        turns = fit(template, turns) if fit else turns
        if self._is_mistral_common:
            if asked or options.pop("documents"):
                raise InputError(
                    "mistral-common formats this model's chats, and takes no chat_template or documents; "
                    "leave them out, or uninstall mistral-common"
                )
            return self._chat_by_transformers(turns, options)
        variables = {**self._special_tokens, **options}
        turns = chat.fit_content_parts(template, turns, variables)
        if self._is_python or any(options.get(name) for name in _ENCODING_OPTIONS):
            return self._chat_by_transformers(turns, {**options, "chat_template": template})
        return chat.render_chat(template, turns, variables)

    def check_vocabulary(self, ids: Sequence[int], vocab_size: int) -> None:
        """Refuse a token that was added to the tokenizer, but not to the model."""
        if ids and (token := max(ids)) >= vocab_size:
            raise InputError(
                f"the text holds {self.decode([token], skip_special_tokens=False)!r}, whose id {token} is "
                f"outside the model's vocabulary of {vocab_size}; remove it from the text"
            )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:  # The batch call frees the GIL.
        if len(text) > MAX_CHARACTERS:
            raise too_long()
        try:
            text.encode()
            if self._is_python:
                return self._backend.encode(text, add_special_tokens=add_special_tokens)
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}; use UTF-8") from None
        except Exception as error:  # The `tokenizers` library raises nothing more specific.
            raise InputError(f"the tokenizer can't take the text {text[:40]!r}: {error}") from error

    def _chat_by_transformers(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> list[int]:
        with self._original_lock:  # Truncation is a setting that it changes in place.
            apply = self._original().apply_chat_template
            known = inspect.signature(apply).parameters
            if unknown := [name for name in _ENCODING_OPTIONS if options.get(name) and name not in known]:
                raise InputError(f"this release of transformers has no {unknown[0]} for this tokenizer")
            try:
                return list(apply(messages, **options, tokenize=True, return_dict=False))
            except Exception as error:
                raise InputError(f"the model's chat format refuses this conversation: {error}") from error


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """The tokenizer in a model's folder, or None if it has none."""
    remote_code = "auto_map" in read_json(folder / "tokenizer_config.json", required=False)
    if not remote_code and not any((folder / name).is_file() for name in VOCABULARIES):
        return None
    load = functools.partial(from_transformers, folder, trust_remote_code=remote_code and trust_remote_code)
    # `transformers` prefers Mistral's own library, which has no template and is not built on `tokenizers`.
    mistral_common = (folder / "tekken.json").is_file() and find_spec("mistral_common") is not None
    if mistral_common or (remote_code and trust_remote_code):
        return wrap_tokenizer(load())

    digests = {str(file.relative_to(folder)): store.file_digest(file) for file in tokenizer_files(folder)}
    model_type = read_json(folder / "config.json", required=False).get("model_type")
    key = store.value_digest([digests, model_type, version("transformers"), tokenizers.__version__])
    kept = store.home() / "tokenizers" / f"{key}-2.json"  # The first layout lacked named templates.
    try:
        built = json.loads(kept.read_bytes())
    except (OSError, ValueError):
        loaded = load()
        if not hasattr(loaded, "backend_tokenizer"):
            return wrap_tokenizer(loaded)
        built = {
            "backend": loaded.backend_tokenizer.to_str(),
            "chat_template": loaded.chat_template,
            "special_tokens": loaded.special_tokens_map,
            "split_special_tokens": bool(loaded.split_special_tokens),
        }
        store.remember(kept, json.dumps(built))
    backend = tokenizers.Tokenizer.from_str(built["backend"])
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = built["split_special_tokens"]
    return Tokenizer(backend, built["chat_template"], built["special_tokens"], load)


def wrap_tokenizer(loaded: Any) -> Tokenizer:
    return Tokenizer(loaded, getattr(loaded, "chat_template", None), loaded.special_tokens_map)

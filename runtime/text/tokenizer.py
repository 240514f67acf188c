"""A model's tokenizer, with the ids of `transformers` but without the seconds that importing it takes.

`transformers` does not always use tokenizer.json as written: its classes rebuild parts of it. So it is
asked once for each tokenizer, and what it built is kept under `LLMCTL_HOME`.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from llmctl.recipes.errors import InputError
from llmctl.runtime.host import store
from llmctl.runtime.host.files import read_json

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)

Message = Mapping[str, Any]


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, backend: Any, chat_template: str | None, special_tokens: Mapping[str, Any]) -> None:
        self._backend = backend  # A `tokenizers.Tokenizer`, or remote code's `transformers` tokenizer.
        self._chat_template, self._special_tokens = chat_template, special_tokens

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    @functools.cached_property
    def eos_token_id(self) -> int | None:
        """The tokenizer's own end token, which a fine-tune's config may not list."""
        if not isinstance(self._backend, tokenizers.Tokenizer):
            return self._backend.eos_token_id
        spelling = self._special_tokens.get("eos_token")
        return self._backend.token_to_id(spelling) if spelling else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}; use UTF-8") from None
        encoded = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return encoded.ids if isinstance(encoded, tokenizers.Encoding) else encoded

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """A conversation in the model's chat format, up to where the assistant speaks."""
        from llmctl.runtime.text.chat import render_chat

        if not self._chat_template:
            raise InputError("this model has no chat template; give it plain prompts, or use a chat model")
        text = render_chat(self._chat_template, messages, {**self._special_tokens, **variables})
        return self.encode(text, add_special_tokens=False)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer | None:
    """The tokenizer in a model's folder, or None if it has none."""
    remote_code = "auto_map" in read_json(folder / "tokenizer_config.json", required=False)
    if not remote_code and not any((folder / name).is_file() for name in VOCABULARIES):
        return None
    if remote_code and trust_remote_code:
        loaded = _from_transformers(folder, trust_remote_code=True)
        return Tokenizer(loaded, **_chat_format(loaded))

    digests = {name: store.file_digest(folder / name) for name in TOKENIZER_FILES if (folder / name).exists()}
    model_type = read_json(folder / "config.json", required=False).get("model_type")
    key = store.value_digest([digests, model_type, version("transformers"), tokenizers.__version__])
    kept = store.home() / "tokenizers" / f"{key}.json"
    try:
        built = json.loads(kept.read_bytes())
    except (OSError, ValueError):
        loaded = _from_transformers(folder, trust_remote_code=False)
        if not hasattr(loaded, "backend_tokenizer"):
            return Tokenizer(loaded, **_chat_format(loaded))
        built = {"backend": loaded.backend_tokenizer.to_str(), **_chat_format(loaded)}
        store.remember(kept, json.dumps(built))
    backend = tokenizers.Tokenizer.from_str(built.pop("backend"))
    backend.no_padding()
    backend.no_truncation()
    return Tokenizer(backend, **built)


def _from_transformers(folder: Path, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The `tokenizers` library raises nothing more specific.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{folder}: the tokenizer is Python code that came with the model; "
                "if you trust it, set trust_remote_code: true"
            ) from error
        raise InputError(f"{folder}: the tokenizer can't be read ({error}); fetch it again") from error


def _chat_format(loaded: Any) -> dict[str, Any]:
    template = loaded.chat_template
    return {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": loaded.special_tokens_map,
    }

"""From a request's fields, the model's generation_config.json and OpenAI's defaults to `SamplingParams`."""

import logging
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import read_json
from llmctl.runtime.scheduler.params import SamplingParams
from llmctl.serve.protocol.requests import ChatCompletion, Completion, Generate

logger = logging.getLogger(__name__)

COMPLETION_TOKENS = 16
"""OpenAI's default for a completion. A chat goes on until the context is full."""
_FROM_MODEL = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_AS_GIVEN = (
    *("n", "seed", "min_tokens", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("stop_token_ids", "bad_words", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
)


def model_defaults(folder: Path) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model's makers have set."""
    config, defaults = read_json(folder / "generation_config.json", required=False), {}
    config["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        config["temperature"] = 0.0
    for name in (*_FROM_MODEL, "max_tokens"):
        if config.get(name) is not None:
            try:
                defaults[name] = getattr(SamplingParams(**{name: config[name]}), name)
            except InputError as error:
                logger.warning("Passing over a value in the model's generation_config.json: %s", error)
    if defaults:
        logger.info(
            "The model's defaults: %s", ", ".join(f"{key}={value}" for key, value in defaults.items())
        )
    return defaults


def sampling_params(body: Generate, defaults: dict[str, Any]) -> SamplingParams:
    usual = {"temperature": 1.0, "max_tokens": COMPLETION_TOKENS if isinstance(body, Completion) else None}
    given = {name: value for name in (*_FROM_MODEL, *_AS_GIVEN) if (value := getattr(body, name)) is not None}
    fields: dict[str, Any] = usual | defaults | given
    if body.most_tokens is not None:
        fields["max_tokens"] = body.most_tokens or 1  # The token that nobody has asked for is dropped.
    elif fields["max_tokens"]:
        fields["max_tokens"] = max(fields["max_tokens"], body.min_tokens)
    if fields.get("top_p") == 0:
        fields |= {"top_p": 1.0, "top_k": 1}
    fields["stop"] = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
    if isinstance(body, ChatCompletion):
        fields |= {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
    elif isinstance(body, Completion) and body.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": body.logprobs, "prompt_logprobs": body.echo}
    return SamplingParams(**fields, guided_decoding=body.guided_decoding())

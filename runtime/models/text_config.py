"""A checkpoint's config as `transformers` reads it, for the commands that run that library's own model."""

from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from llmctl.runtime.checkpoint.folder import Checkpoint


def text_config(checkpoint: Checkpoint) -> Any:
    """Of the text model alone. Where a wrapper holds it, it takes over what the wrapper said about it."""
    outer = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    config = outer.get_text_config()
    if config is not outer:
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        config.architectures = [model_class.__name__]
        config.tie_word_embeddings = checkpoint.config.tied_embeddings
        config.eos_token_id = outer.to_dict().get("eos_token_id") or config.eos_token_id
    return config

"""What a model needs for each kind of speculation, checked before any weights are loaded."""

from pathlib import Path

from llmctl.recipes.errors import InputError
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.runtime.checkpoint.cache_specs import PagedKV, RecurrentState, sees_everything
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.hub import fetch_model
from llmctl.runtime.scheduler.cache_groups import group_layers
from llmctl.runtime.text.tokenizer import load_tokenizer

KEY = "runtime.speculative_config"


def check_speculation(config: ModelConfig, options: RuntimeConfig, max_seq_len: int) -> None:
    if not (drafts := options.speculative_config):
        return
    if (kind := drafts.decoding_type) == "DraftTarget" and not drafts.speculative_model_dir:
        raise InputError(f"{KEY}: DraftTarget needs speculative_model_dir, the model that drafts")
    if kind == "Lookahead" and any(isinstance(spec, RecurrentState) for spec in config.cache_specs):
        raise InputError(
            f"{KEY}: Lookahead's guesses branch, which this model's recurrent layers "
            "can't follow; use decoding_type: NGram"
        )
    if kind == "MTP" and not config.ships_mtp:
        raise InputError(
            f"{KEY}: {config.architecture} has no MTP head that llmctl can run, as Qwen3.5 and 3.6 do; "
            "use decoding_type: NGram or DraftTarget"
        )
    groups = group_layers(config.cache_specs, options.kv_cache_config, max_seq_len)
    if kind in ("MTP", "DraftTarget") and not any(map(sees_everything, groups)):
        raise InputError(
            f"{KEY}: {kind} needs a layer that attends to the whole text, and here all have a window; "
            "use decoding_type: NGram"
        )


def open_mtp_head(model: Checkpoint) -> Checkpoint:
    head = model.mtp_head()
    if model.random_seed is None and "mtp.fc.weight" not in head.tensors():
        raise InputError(
            f"{model.folder} has no mtp.* tensors, which transformers drops when it saves a model; "
            "use the published checkpoint, or another decoding_type than MTP"
        )
    return head


def open_draft_model(name: str, target: Checkpoint | None) -> Checkpoint:
    """By its hub name, its folder, or that of its engine. Without a `target`, only its config is fetched."""
    key, in_engine = f"{KEY}.speculative_model_dir", Path(name).expanduser() / "checkpoint"
    try:
        draft = Checkpoint.open(
            fetch_model(str(in_engine) if in_engine.is_dir() else name, weights=bool(target))
        )
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if not all(isinstance(spec, PagedKV) for spec in draft.config.cache_specs):
        raise InputError(f"{key}: {name} has recurrent layers, which can't take back a draft; name another")
    own, wanted = (load_tokenizer(each.folder) for each in (draft, target)) if target else (None, None)
    if own and wanted:
        tokens = range(min(own.size, wanted.size))
        if (token := next((each for each in tokens if own.piece(each) != wanted.piece(each)), -1)) >= 0:
            raise InputError(
                f"{key}: {name} has another tokenizer: its token {token} is {own.piece(token)!r}, and the "
                f"model's is {wanted.piece(token)!r}; name a model of the same family"
            )
    return draft

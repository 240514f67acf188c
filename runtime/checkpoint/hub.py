"""From a model's name or folder to the local files that make it up."""

import errno
import glob
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.keys import warn_once
from llmctl.runtime.checkpoint.quant_config import OLD_CONFIGS, QUANT_CONFIG
from llmctl.runtime.checkpoint.weight_files import (
    ADAPTER_CONFIG,
    INDEX,
    MTP_FILE,
    NAMING_KEY,
    RESCALING_FILE,
    SINGLE_FILE,
    named_weights,
    refuse_adapter,
    refuse_dangling_link,
    shard_names,
    weights_entry,
)
from llmctl.runtime.host.deadline import within
from llmctl.runtime.host.files import read_json, refuse_lfs_pointer
from llmctl.runtime.text.tokenizer_files import TOKENIZER_FILES

logger = logging.getLogger(__name__)

SMALL_FILES = ("config.json", "generation_config.json", QUANT_CONFIG, *OLD_CONFIGS, *TOKENIZER_FILES)
OWN_FILES = (RANDOM_WEIGHTS, "calibration.json", RESCALING_FILE, MTP_FILE)
SECONDS_TO_ANSWER = 8.0
SECONDS_TO_ANSWER_IF_CACHED = 1.5


def fetch_model(
    model: str, *, weights: bool = True, trust_remote_code: bool = False, revision: str | None = None
) -> Path:
    """The folder of a supported model, downloaded if it is a hub name. `weights=False` leaves those out."""
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        _check(folder, weights)
        if revision and revision != commit_of(folder.resolve()):
            warn_once(f"revision has no effect: {model} is a folder, not a hub name")
        return folder.resolve()
    refuse_dangling_link(folder)
    if folder.exists():
        raise InputError(f"{model} is a file; name the folder that holds config.json and the weights")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise InputError(f"{model}: no such folder, and not a hub name such as 'owner/model'")
    return _from_hub(model, revision, weights, trust_remote_code)


def fetch_for(recipe: Recipe, *, weights: bool) -> Path:
    """The folder of a recipe's model."""
    return fetch_model(
        recipe.model, weights=weights, trust_remote_code=recipe.trust_remote_code, revision=recipe.revision
    )


def commit_of(folder: Path) -> str | None:
    """The commit that all of a downloaded model's files are from. None for any other folder."""
    downloaded = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    return folder.name if downloaded else None


def model_files(folder: Path, *, weights: bool = True) -> list[Path]:
    """The files of a model folder that can shape an engine. What earlier saves left behind is not listed."""
    files = _small_files(folder, (*SMALL_FILES, "*.py", *(OWN_FILES if weights else ())))
    if weights and (stored := Checkpoint.open(folder).weight_files()):
        files.update(stored, [weights_entry(folder)])
    return sorted(files)


def copy_model_files(files: Iterable[Path], folder: Path, target: Path) -> None:
    """Copy some of a folder's `model_files` to the same places under `target`."""
    for file in files:
        copy = target / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    config = read_json(target / "config.json", required=False)
    if (named := config.get(NAMING_KEY)) and not (target / str(named)).is_file():
        del config[NAMING_KEY]  # It would send a reader to weights that the copy does not have.
        (target / "config.json").write_text(json.dumps(config, indent=2))


def _small_files(folder: Path, patterns: Iterable[str]) -> set[Path]:
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    # `glob` passes over a dangling link that is named in full.
    for file in sorted(found.union(folder / pattern for pattern in patterns)):
        refuse_dangling_link(file)
    return {file for file in found if file.is_file()}


def _check(folder: Path, weights: bool) -> None:
    _small_files(folder, (*SMALL_FILES, *OWN_FILES))
    if weights:
        refuse_adapter(folder)
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json; name the folder of a Hugging Face model")
    checkpoint = Checkpoint.open(folder)
    for file in checkpoint.weight_files() if weights else ():
        if not os.access(file, os.R_OK):
            raise InputError(f"{file} can't be read: permission denied")
        refuse_lfs_pointer(file)
    if weights:
        checkpoint.tensors()


def _from_hub(name: str, revision: str | None, weights: bool, trust_remote_code: bool) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    downloaded = _downloaded(name, revision, weights)
    seconds = SECONDS_TO_ANSWER_IF_CACHED if downloaded else SECONDS_TO_ANSWER
    try:  # `snapshot_download` has no deadline, and would wait for a silent hub without end.
        url = hf_hub_url(name, "config.json", revision=revision)
        within(seconds, lambda: get_hf_file_metadata(url, timeout=seconds + 1))
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        reason = " ".join(str(error).split()) or f"no answer in {seconds:g} s"
        if downloaded:
            logger.info("Using the downloaded copy of %s (%s)", name, reason)
            return downloaded
        raise _input_error(name, error) or LlmctlError(
            f"{name} is not downloaded, and the hub can't be reached ({reason}); "
            "check the name and the network, or give a local folder"
        ) from error
    if not downloaded:
        logger.info("Downloading %s", name)
    try:
        return _download(name, revision, weights, trust_remote_code)
    except InputError:
        raise
    except Exception as error:
        raise _input_error(name, error) or LlmctlError(
            f"downloading {name} failed ({error}); run the command again"
        ) from error


def _download(name: str, revision: str | None, weights: bool, trust_remote_code: bool) -> Path:
    """First the configs, which may refuse the model, and then just the weights that would be loaded."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    small = [*SMALL_FILES, ADAPTER_CONFIG, RESCALING_FILE, *(["*.py"] if trust_remote_code else [])]
    with disable_progress_bars():
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=small, ignore_patterns="*/*.py")
        )

    def add(*files: str) -> None:
        if missing := [glob.escape(file) for file in files if not (folder / file).is_file()]:
            # With config.json, so that a file which the model lacks is no cause for the client to warn.
            snapshot_download(name, revision=folder.name, allow_patterns=[*missing, "config.json"])

    try:
        _check(folder, weights=False)
        if weights:
            refuse_adapter(folder)
            # A sharded model is asked for the single file at each start, which should not draw a bar.
            with disable_progress_bars() if (folder / INDEX).is_file() else nullcontext():
                add(named_weights(folder) or SINGLE_FILE)
            if not named_weights(folder) and not (folder / SINGLE_FILE).is_file():
                add(INDEX)
            if (entry := weights_entry(folder)).suffix == ".json" and entry.is_file():
                add(*shard_names(entry))
            _check(folder, weights)
    except InputError as error:
        raise InputError(str(error).replace(str(folder), name)) from None
    return folder


def _downloaded(name: str, revision: str | None, weights: bool) -> Path | None:
    """The copy in Hugging Face's cache, if it is whole."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # A name that the hub would refuse, or an InputError.
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            _check(Path(config).parent, weights)
            return Path(config).parent
    return None


def _input_error(name: str, error: Exception) -> InputError | None:
    """The cause and the remedy of a failure that trying again would not mend."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{name} is a gated model; accept its licence on the hub, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{name} is neither a folder nor a model on the hub; check the spelling, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no such revision; name one of its branches, tags or commits")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(f"{name} has no config.json; name a model that `transformers` saved")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
        return InputError(f"{name} can't be saved ({error}); make room, or set HF_HOME to another folder")
    return None

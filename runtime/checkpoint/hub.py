"""From a model's name or folder to local files, and a fingerprint of those files."""

import fnmatch
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS, Checkpoint
from llmctl.runtime.checkpoint.quant_config import OLD_CONFIGS, QUANT_CONFIG
from llmctl.runtime.checkpoint.weight_files import RESCALING_FILE
from llmctl.runtime.host import store
from llmctl.runtime.host.deadline import within
from llmctl.runtime.host.files import refuse_lfs_pointer
from llmctl.runtime.text.tokenizer import TOKENIZER_FILES

logger = logging.getLogger(__name__)

SMALL_FILES = ("config.json", "generation_config.json", QUANT_CONFIG, *OLD_CONFIGS, *TOKENIZER_FILES)
WEIGHT_FILES = ("model.safetensors.index.json", "model*.safetensors")
OWN_FILES = (RANDOM_WEIGHTS, "calibration.json", RESCALING_FILE)
SECONDS_TO_ANSWER = 8.0
SECONDS_TO_ANSWER_IF_CACHED = 1.5
LARGE_FILE_BYTES = 2**24


def fetch_model(model: str, *, weights: bool = True, trust_remote_code: bool = False) -> Path:
    """The folder of a supported model, downloaded if it is a hub name. `weights=False` leaves those out."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"{folder} has no config.json; name the folder of a Hugging Face model")
        _check(folder, weights)
        return folder.resolve()
    if folder.exists():
        raise InputError(f"{model} is a file; name the folder that holds config.json and the weights")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise InputError(f"{model}: no such folder, and not a hub name such as 'owner/model'")
    return _download(model, weights, trust_remote_code)


def model_files(folder: Path, *, weights: bool = True) -> list[Path]:
    """The files of a model folder that can shape an engine."""
    patterns = (*SMALL_FILES, "*.py", *((WEIGHT_FILES[0], *OWN_FILES) if weights else ()))
    files = [file for file in folder.iterdir() if any(fnmatch.fnmatch(file.name, p) for p in patterns)]
    return sorted(files + (Checkpoint.open(folder).weight_files() if weights else []))


def fingerprint(files: list[Path]) -> str:
    """A digest of the files' names and contents. An unchanged large file is read only the first time."""
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_content_digest, files))
    return store.value_digest(list(zip([file.name for file in files], digests, strict=True)))


def _content_digest(file: Path) -> str:
    real, status = file.resolve(), file.stat()
    if status.st_size < LARGE_FILE_BYTES:
        return store.file_digest(real)
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # The hub's cache names a large file by its SHA-256.
    identity = [str(real), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    kept = store.home() / "digests" / store.value_digest(identity)
    if kept.is_file():
        return kept.read_text()
    digest = store.file_digest(real)
    store.remember(kept, digest)
    return digest


def _check(folder: Path, weights: bool) -> None:
    checkpoint = Checkpoint.open(folder)
    for file in checkpoint.weight_files() if weights else ():
        refuse_lfs_pointer(file)


def _download(name: str, weights: bool, trust_remote_code: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    cached = _cached_snapshot(name, weights)
    try:
        commit = _ask_hub(name, SECONDS_TO_ANSWER_IF_CACHED if cached else SECONDS_TO_ANSWER)
    except LlmctlError as error:
        if not cached:
            raise
        logger.info("Using the downloaded copy of %s (%s)", name, error.__cause__ or error)
        return cached

    def download(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns="*/*"))
        except errors.GatedRepoError as error:
            raise _gated(name) from error
        except Exception as error:  # The hub's client lets the errors of its HTTP library through.
            raise LlmctlError(f"downloading {name} failed ({error}); run the command again") from error

    patterns = (*SMALL_FILES, *(WEIGHT_FILES if weights else ()), *(["*.py"] if trust_remote_code else ()))
    if cached and cached.name == commit:
        with disable_progress_bars():  # Another program may have fetched only some of the small files.
            return download(*patterns)
    logger.info("Downloading %s", name)
    _check_named(name, download("config.json", QUANT_CONFIG), weights=False)
    folder = download(*patterns)
    _check_named(name, folder, weights)
    return folder


def _check_named(name: str, folder: Path, weights: bool) -> None:
    try:
        _check(folder, weights)
    except InputError as error:
        raise InputError(str(error).replace(str(folder), name)) from None


def _cached_snapshot(name: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
        if not isinstance(config, str):
            return None
        _check(Path(config).parent, weights)
    except ValueError:
        return None
    return Path(config).parent


def _ask_hub(name: str, seconds: float) -> str | None:
    """The model's latest commit, if the hub answers in time."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        url = hf_hub_url(name, "config.json")
        return within(seconds, lambda: get_hf_file_metadata(url, timeout=seconds + 1)).commit_hash
    except errors.GatedRepoError:
        raise _gated(name) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a folder nor a model on the hub; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from None
    except errors.EntryNotFoundError:
        raise InputError(f"{name} has no config.json; name a model in the `transformers` format") from None
    except Exception as error:
        reason = " ".join(str(error).split()) or f"no answer in {seconds:g} s"
        raise LlmctlError(
            f"{name} is not downloaded, and the hub can't be reached ({reason}); "
            "check the name and the network, or give a local folder"
        ) from ConnectionError(f"the hub can't be reached: {reason}")


def _gated(name: str) -> InputError:
    return InputError(
        f"{name} is a gated model; accept its licence on the hub, then run `hf auth login` or set HF_TOKEN"
    )

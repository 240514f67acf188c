"""Which files of a model's folder hold its weights, and which tensor of the model each stored name means."""

import logging
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import read_json, tensor_names
from llmctl.runtime.host.store import MARKER

logger = logging.getLogger(__name__)

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NAMING_KEY = "transformers_weights"
"""The key of config.json that names another file or index than those two."""
ADAPTER_CONFIG = "adapter_config.json"
RESCALING_FILE = "adapter_frames.tensors"
"""The factors that AWQ moved between projections, which adapters need. It is safetensors under another
suffix, since some programs take every `.safetensors` file for weights."""
MTP_FILE = "mtp_head.tensors"
"""The `mtp.*` tensors of a calibrated model, as they were. It is safetensors too."""

_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod)\.)+|(?<![^.])(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\."
)
"""What DistributedDataParallel, torch.compile, FSDP and activation checkpointing add to a name."""


class StoredTensor(NamedTuple):
    file: Path
    name: str
    """As the file spells it."""


def find_weight_files(folder: Path) -> list[Path]:
    """The safetensors files that `transformers` would load, each of which exists."""
    refuse_adapter(folder)
    entry = weights_entry(folder)
    refuse_dangling_link(entry)
    if not entry.is_file():
        if entry.name != SINGLE_FILE:
            raise InputError(f"{entry}: no such file, though config.json's {NAMING_KEY} names it")
        raise InputError(f"{entry}: no such file; llmctl reads weights as safetensors only")
    if entry.suffix != ".json":
        if entry == folder / SINGLE_FILE and (folder / INDEX).is_file():
            _warn_of_two_sets(folder)
        return [entry]
    files = [folder / name for name in shard_names(entry)]
    for file in files:
        refuse_dangling_link(file)
        if not file.is_file():
            raise InputError(f"{entry} lists the shard {file.name}, which is not in that folder")
    return files


def weights_entry(folder: Path) -> Path:
    """The file, or the index of shards, that `transformers` would load. It may be missing.

    That is the one that config.json names, else model.safetensors, else the index. A folder that llmctl
    wrote holds just one set of weights, and early releases chose it by the index alone.
    """
    single, index, ours = folder / SINGLE_FILE, folder / INDEX, written_by_llmctl(folder)
    if (named := named_weights(folder)) and (not ours or os.path.lexists(folder / named)):
        return folder / named
    if ours and index.is_file() and SINGLE_FILE in shard_names(index):
        return index
    return index if os.path.lexists(index) and not os.path.lexists(single) else single


def named_weights(folder: Path) -> str | None:
    config = folder / "config.json"
    if (name := read_json(config).get(NAMING_KEY)) is None:
        return None
    if not _stays_inside(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        if written_by_llmctl(folder):
            return None
        raise InputError(
            f"{config}: {NAMING_KEY} is {name!r}; it must name a safetensors file or index inside that folder"
        )
    return name


def shard_names(index: Path) -> list[str]:
    """In the order in which `transformers` loads them."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map that lists the shards; fetch or save the model again")
    for name in shards.values():
        if not _stays_inside(name):
            raise InputError(f"{index} lists the shard {name!r}, which is not in that folder")
    return sorted(set(shards.values()))


def stored_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Every tensor of the weight files, by its name in the model.

    As in `transformers`, the files count and not the index, and the last shard that holds a name wins.
    """
    found: dict[str, StoredTensor] = {}
    for file in files:
        for stored in tensor_names(file):
            name = name_in_model(stored)
            if name in found and found[name].name != stored:
                raise InputError(
                    f"{file}: both {found[name].name} and {stored} stand for {name}; "
                    "save the model again with only one of them"
                )
            found[name] = StoredTensor(file, stored)
    return found


def name_in_model(stored: str) -> str:
    """The name without what training wrappers add, and with `model.` exactly where the model has it.

    `transformers` also adds or removes that one prefix, but it takes wrapped names for missing weights.
    """
    name = _WRAPPERS.sub("", stored)
    if name.startswith(("model.model.", "model.lm_head.")):
        return name.removeprefix("model.")
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def read_rescaling(folder: Path) -> bytes | None:
    path = folder / RESCALING_FILE
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from None


def refuse_adapter(folder: Path) -> None:
    """`transformers` applies an adapter beside the model only if PEFT is installed, so it is ambiguous."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    if not (folder / "config.json").exists():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "its base"
        raise InputError(f"{folder} is an adapter; name {base} as the model, and pass this with --lora")
    raise InputError(
        f"{folder} holds an adapter ({ADAPTER_CONFIG}) beside the model's weights; move the adapter_* files "
        "to a folder of their own, and pass that with --lora unless the weights have it merged in already"
    )


def refuse_dangling_link(path: Path) -> None:
    if path.is_symlink() and not os.path.exists(path):
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist; fetch the model again, "
            "or copy its folder with the links followed (cp -rL)"
        )


def _stays_inside(name: object) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts


def written_by_llmctl(folder: Path) -> bool:
    in_engine = folder.name == "checkpoint" and (folder.parent / "manifest.json").is_file()
    return in_engine or (folder / MARKER).is_file()


@cache
def _warn_of_two_sets(folder: Path) -> None:
    logger.warning(
        "%s holds both %s and an index of shards. Like transformers, llmctl uses %s; "
        "remove whichever an earlier save left behind",
        folder,
        SINGLE_FILE,
        SINGLE_FILE,
    )

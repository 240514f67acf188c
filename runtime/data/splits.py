"""Which files of a folder hold a data set's split, by the conventions of Hugging Face's `datasets`."""

import fnmatch
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmctl.recipes.errors import InputError
from llmctl.runtime.host.files import read_json

logger = logging.getLogger(__name__)

DOCUMENTS = (".txt", ".md", ".text")
TABLES = (".csv", ".tsv")
JSON = (".json", ".jsonl", ".ndjson")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_NOT_DATA = ("readme.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def choose_split(source: object, names: Sequence[str], wanted: str) -> str:
    """`wanted` or a split named after it, such as `train_sft`; else the one that is nearest in purpose."""
    for kind in (wanted, "validation", "train"):
        if chosen := kind if kind in names else next((name for name in names if _split_in(name) == kind), ""):
            break
    else:
        chosen = names[0]
    if _split_in(chosen) != wanted and len(names) > 1:
        logger.warning("%s has no %s split, so its %s split is read", source, wanted, chosen)
    return chosen


def data_files(folder: Path, split: str | None) -> list[Path]:
    """The files to read, in order: those of `split` if it is given and the folder has splits, else all."""
    files = _all_files(folder)
    if not files:
        raise InputError(f"{folder}: this folder holds no text, JSONL, JSON, CSV, Parquet or Arrow file")
    splits = split and (
        _saved_splits(folder, files) or _card_splits(folder, files) or _named_splits(folder, files)
    )
    if not split or not splits:
        return files
    chosen = choose_split(folder, list(splits), split)
    if len(splits[chosen]) < len(files):
        logger.info(
            "Reading the %s split of %s: %d of %d files", chosen, folder, len(splits[chosen]), len(files)
        )
    return splits[chosen]


def _all_files(folder: Path) -> list[Path]:
    found = [
        file
        for file in sorted(folder.rglob("*"))
        if suffix_of(file) in (*DOCUMENTS, *TABLES, *JSON, ".parquet", ".arrow")
        and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts[:-1])
        and not file.name.startswith(".")
        and file.name.lower() not in _NOT_DATA
        and not file.is_dir()
    ]
    # `save_to_disk` lists its files. Others beside them are what `map` and earlier saves left behind.
    for state in [file for file in found if file.name == "state.json"]:
        if (state.parent / "dataset_info.json").is_file():
            try:
                listed = [state.parent / entry["filename"] for entry in read_json(state)["_data_files"]]
            except (KeyError, TypeError):
                raise InputError(f"{state} lists no data files; save the data set again") from None
            found = sorted([file for file in found if file.parent != state.parent] + listed)
    return found


def _saved_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    names = read_json(folder / "dataset_dict.json", required=False).get("splits")
    return {
        name: [file for file in files if file.parent == folder / name] or [folder / name]
        for name in (map(str, names) if isinstance(names, list) else ())
    }


def _card_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """The splits that a downloaded README.md declares for the default subset, if their files are here."""
    if not (folder / "README.md").is_file():
        return {}
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        subsets = [
            (subset, splits)
            for subset in (metadata_load(folder / "README.md") or {}).get("configs", ())
            if (splits := _subset_splits(folder, files, subset))
        ]
    except (ValueError, YAMLError, TypeError, KeyError, AttributeError):  # Someone's notes, and no card.
        return {}
    for subset, splits in subsets:
        if len(subsets) == 1 or subset.get("default") or subset.get("config_name") == "default":
            return splits
    if subsets:
        names = [str(subset.get("config_name")) for subset, _ in subsets]
        raise InputError(
            f"{folder} holds several subsets ({', '.join(names[:10])}) and no default; "
            "name the folder or the file of one"
        )
    return {}


def _subset_splits(folder: Path, files: list[Path], subset: dict[str, Any]) -> dict[str, list[Path]]:
    root = folder / str(subset.get("data_dir") or "")
    files = [file for file in files if file.is_relative_to(root)]
    if not (declared := subset.get("data_files")):
        return (_named_splits(root, files) or {"train": files}) if files else {}
    splits: dict[str, list[Path]] = defaultdict(list)
    for entry in _listed(declared):
        name, patterns = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        for pattern in _listed(patterns):
            pattern = pattern.removeprefix("./").replace("**/", "*")
            splits[name] += [
                file for file in files if fnmatch.fnmatchcase(str(file.relative_to(root)), pattern)
            ]
    return {name: list(dict.fromkeys(found)) for name, found in splits.items() if found}


def _named_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """By a word in a folder's or a file's name, as in train/0.parquet or test-00000-of-00001.parquet."""
    named = {file: next(filter(None, map(_split_in, file.relative_to(folder).parts)), None) for file in files}
    # One document among many that happens to be named "training.md" makes no split.
    if not all(named.values()) and not any(
        name and suffix_of(file) not in DOCUMENTS for file, name in named.items()
    ):
        return {}
    splits, has_train = defaultdict(list), "train" in named.values()
    for file, name in named.items():
        # Beside a test file, data with no such name is what to train on.
        if name or (not has_train and suffix_of(file) not in DOCUMENTS):
            splits[name or "train"].append(file)
    return splits


def _split_in(name: str) -> str | None:
    return next(
        (_SPLIT_WORDS[word] for word in re.split(r"[-._ 0-9]+", name.lower()) if word in _SPLIT_WORDS), None
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

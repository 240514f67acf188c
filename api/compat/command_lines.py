"""What `llmctl recipes import` does: from the other tools' command lines to a recipe. Nothing is run."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.api.compat.flags import LISTS, PROGRAMS, SHORT, SUBCOMMANDS, SWITCHES, Program
from llmctl.api.compat.loading import Stack
from llmctl.api.compat.translation import OUR_KEYWORDS
from llmctl.recipes.document import MAX_BYTES, Document, parse_value
from llmctl.recipes.errors import InputError
from llmctl.recipes.loader import plain, read_keys

OPTION_FILES = ("extra_llm_api_options", "config")
TEXTS = ("model", "model_dir", "model_path", "checkpoint_dir", "dataset", "calib_dataset", "revision")
"""Flags whose values are never numbers, and may keep a shell variable for the user to fill in."""


class Imported(NamedTuple):
    recipe: dict[str, Any]
    """Only the keys that the commands set."""
    command: str
    """Ours, in place of the last one."""
    not_carried: list[str]


def import_commands(script: str, model: str | None = None) -> Imported:
    """Later commands are laid over earlier ones, and `model` over all."""
    stack, lost, ours, limits_in = Stack(None), list[str](), None, "build"
    converted = None
    for words in _commands(script):
        start = next((at for at, word in enumerate(words) if os.path.basename(word) in PROGRAMS), None)
        if start is None:
            lost.append(f"{words[0]}: not a command that llmctl knows")
            continue
        program = PROGRAMS[name := os.path.basename(words[start])]
        flags = _flags(words[start + 1 :], lost, lists=program.ours == "build")
        kept = [
            f"--{own} {shlex.quote(str(flags.pop(flag)))}"
            for flag, own in program.kept.items()
            if flag in flags
        ]
        ours = " ".join([f"llmctl {program.ours} --recipe RECIPE.yaml", *kept])
        converted = flags.pop("checkpoint_dir", converted)
        _lay(stack, program, flags, limits_in, lost)
        limits_in = "runtime" if name == "trtllm-build" else limits_in
    if ours is None:
        raise InputError(f"no command to import; give a line of {', '.join(PROGRAMS)} in quotes")
    if converted and not (model or "model" in stack.layers.tree):
        model = converted
        lost.insert(
            0,
            "--checkpoint_dir: llmctl can't read TensorRT-LLM's converted checkpoints; "
            "set `model` to the Hugging Face model that it was made from",
        )
    if model:
        stack.add(Document("--model", {"model": model}), limits_in)
    if "model" not in stack.layers.tree:
        raise InputError("the command names no model that llmctl can use; add --model NAME_OR_DIR")
    loaded = stack.load(check_paths=False)
    return Imported(
        plain(loaded.recipe), ours, lost + [f"{key}: {why}" for key, why in loaded.all_notes.items()]
    )


def _lay(stack: Stack, program: Program, flags: dict[str, Any], limits_in: str, lost: list[str]) -> None:
    """An option file wins over the flags, as it does in TensorRT-LLM."""
    files = [Path(os.path.expanduser(str(flags.pop(name)))) for name in OPTION_FILES if name in flags]
    for name, value in list(flags.items()):
        if not (program.flags.rule_for(name) or name in OUR_KEYWORDS):
            lost.append(f"--{name}: llmctl has nothing like it")
        elif name not in TEXTS and "$" in str(value):
            lost.append(f"--{name}: its value is a shell variable")
        else:
            continue
        del flags[name]
    stack.add(Document("", flags), limits_in, program.flags, prefix="--")
    for file in files:
        if (document := read_keys(file)).readable:
            stack.add(document, limits_in)
        else:
            stack.layers.problems += document.problems
    lost += [f"{place}: {text}" if place.source else text for place, text in stack.layers.problems]
    stack.layers.problems.clear()


def _commands(script: str) -> Iterator[list[str]]:
    """The words of each command, without redirections."""
    if len(script) > MAX_BYTES:
        raise InputError(f"the command is longer than {MAX_BYTES // 1024} KiB, the limit")
    script = re.sub(r"\\[ \t]*\r?\n", " ", re.sub(r"(?m)(^|[ \t])#.*", "", script))
    lexer = shlex.shlex(re.sub(r"\d?>&\d|&?\d?>+ *\S+", "", script), posix=True, punctuation_chars=";|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r\xa0", True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"the command can't be read ({error}); check its quotes") from None
    for is_separator, group in itertools.groupby(words, lambda word: bool(word) and not word.strip(";|&\n")):
        if not is_separator:
            yield list(group)


def _flags(words: list[str], lost: list[str], *, lists: bool) -> dict[str, Any]:
    """With `lists`, a flag takes all words up to the next. Else a stray word is a subcommand or a model."""
    given: dict[str, list[str]] = {}
    implied: dict[str, Any] = {}
    name = None
    for word in words:
        if flag := re.fullmatch(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", word, re.DOTALL):
            name = SHORT.get(flag[1], flag[1].replace("-", "_"))
            given[name] = [] if flag[2] is None else [flag[2]]
        elif name and (lists or name in LISTS or not (given[name] or name.startswith(SWITCHES))):
            given[name].append(word)
        elif word in SUBCOMMANDS:
            implied |= SUBCOMMANDS[word]
        elif "model" in given:
            lost.append(f"{word}: not a flag")
        else:
            given["model"] = [word]
    texts = {name: " ".join(values) if values else "true" for name, values in given.items()}
    return implied | {
        name: text if name in TEXTS else parse_value(name, text).value for name, text in texts.items()
    }

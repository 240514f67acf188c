"""The flags that several commands share, and what they select."""

import glob
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from llmctl.api.selection import Selection
    from llmctl.recipes.schema import Recipe
    from llmctl.runtime.engine import Engine

PANEL = "Recipe"
OTHER_NAMES = {
    "tp-size": "tp",
    "tensor-parallel-size": "tp",
    "extra-llm-api-options": "extra-options",
    "max-model-len": "max-seq-len",
    "max-num-seqs": "max-batch-size",
    "max-num-batched-tokens": "max-num-tokens",
}
"""What TensorRT-LLM and vLLM call these flags."""


def our_flag(name: str) -> str:
    name = name.replace("_", "-")
    return OTHER_NAMES.get(name, name)


def complete_recipe(incomplete: str) -> list[str]:
    from llmctl.recipes.loader import shipped_recipes

    names = [*(file.name for file in shipped_recipes()), *glob.glob(f"{glob.escape(incomplete)}*.y*ml")]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]


RecipeOption = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        "-r",
        metavar="R",
        help="A YAML file, or a shipped recipe.",
        autocompletion=complete_recipe,
        rich_help_panel=PANEL,
    ),
]
EngineOption = Annotated[
    Path | None, typer.Option("--engine", metavar="DIR", help="An engine folder.", rich_help_panel=PANEL)
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="NAME_OR_DIR", help="A hub name or a folder.", rich_help_panel=PANEL),
]
RevisionOption = Annotated[
    str | None,
    typer.Option(metavar="REF", help="A hub model's branch, tag or commit.", rich_help_panel=PANEL),
]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", metavar="NAME", help="auto, tensorrt or torch.", rich_help_panel=PANEL),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a dotted key. Repeatable.", rich_help_panel=PANEL),
]
ExtraOptionsOption = Annotated[
    Path | None,
    typer.Option(
        "--extra-options",
        metavar="FILE",
        help="YAML of `runtime` keys, or TensorRT-LLM's options.",
        rich_help_panel=PANEL,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _limit(description: str, *names: str) -> Any:
    return typer.Option(*names, metavar="N", min=1, help=description, rich_help_panel=PANEL)


@dataclass(frozen=True)
class RecipeChanges:
    """The flags that are laid over a recipe, however that is named."""

    model: ModelOption = None
    revision: RevisionOption = None
    backend: BackendOption = None
    overrides: SetOption = None
    extra_options: ExtraOptionsOption = None
    max_batch_size: Annotated[int | None, _limit("The most sequences in flight.")] = None
    max_num_tokens: Annotated[int | None, _limit("The most tokens in one step.")] = None
    max_seq_len: Annotated[int | None, _limit("The longest prompt and output together.")] = None
    tensor_parallel_size: Annotated[int | None, _limit("Split the model among N ranks.", "--tp")] = None

    def selection(self, **named: Any) -> "Selection":
        from llmctl.api.selection import Selection

        return Selection(**vars(self), **named)


@dataclass(frozen=True)
class _RecipeOrEngine:
    recipe: RecipeOption = None
    engine: EngineOption = None


@dataclass(frozen=True)
class RecipeFlags(RecipeChanges, _RecipeOrEngine):
    """What a command runs on."""


def meet_ranks(recipe: "Recipe", opened: "Engine | None") -> None:
    from llmctl.api import selection

    selection.meet_ranks(recipe, opened)

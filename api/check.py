"""What `llmctl recipes check` does: all of `build`'s checks that need no download and no torch."""

from collections.abc import Iterator

from safetensors import safe_open

from llmctl import builder
from llmctl.api import loss_limit, pipeline
from llmctl.api.selection import Selection
from llmctl.builder.weight_check import require_finite
from llmctl.quant.settings import check_calibratable, check_quantizable, sample_count
from llmctl.recipes.errors import GateError, InputError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.data.corpus import check_calibration_texts
from llmctl.runtime.host.files import expand_path
from llmctl.runtime.scheduler.speculation_checks import check_speculation


def problems_of(selection: Selection) -> list[str]:
    """A line for each thing that is wrong with the recipe, or else for the first with its local files."""
    try:
        recipe, _ = selection.load()
    except InputError as error:
        return str(error).splitlines()
    try:
        builder.check_targets(recipe)
        builder.build_key(recipe)  # It finds the plugins' files.
        if expand_path(recipe.model).exists():  # Otherwise it is a hub name.
            _check_model(recipe)
    except (InputError, GateError, OSError) as error:
        return [f"{selection.recipe}: {line}" for line in str(error).splitlines()]
    return []


def _check_model(recipe: Recipe) -> None:
    folder, is_final = pipeline.find_source(recipe)
    checkpoint, wanted = Checkpoint.open(folder), recipe.quantization
    limits = Limits.resolve(checkpoint.config, recipe.build, recipe.runtime)
    check_speculation(checkpoint.config, recipe.runtime, limits.max_seq_len)
    if is_final:
        builder.check_targets(recipe, algo=checkpoint.algo)
        loss_limit.review(recipe, folder, cached=False)
    elif wanted and recipe.weights == "pretrained":
        check_calibratable(wanted, checkpoint.config)
    elif wanted:
        check_quantizable(wanted, checkpoint.config)
    if recipe.weights == "random":
        return
    if wanted and not is_final and wanted.calibration.dataset != "self":
        check_calibration_texts(wanted.calibration.dataset, sample_count(wanted, "cuda"))
    if files := checkpoint.weight_files():
        _check_tensors(checkpoint)
        for file in files:
            require_finite(file)


def _check_tensors(checkpoint: Checkpoint) -> None:
    """From the files' headers. `build` finds the same faults as it reads the tensors, which takes torch."""
    stored = checkpoint.tensors()
    modules = {name.rpartition(".")[0] for name in stored}
    for module, shape in _modules(checkpoint.config):
        name = f"{module}.weight"
        if checkpoint.storage and module in modules:  # Each format has its own names and shapes.
            continue
        if name not in stored:
            raise InputError(f"{checkpoint.folder}: the tensor {name} is missing from the checkpoint")
        path, stored_name = stored[name]
        with safe_open(path, "np") as file:
            if (found := tuple(file.get_slice(stored_name).get_shape())) != shape:
                raise InputError(f"{path}: {name} has shape {found}, but config.json implies {shape}")


def _modules(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The embedding, the head, the norms and the projections, each with the shape of its weight."""
    for name in ("model.embed_tokens", *(() if config.tied_embeddings else ("lm_head",))):
        yield name, (config.vocab_size, config.hidden_size)
    yield "model.norm", (config.hidden_size,)
    for index, layer in enumerate(config.layers):
        for name in layer.all_norms:
            yield f"model.layers.{index}.{name}", (config.hidden_size,)
        for gemm in layer.gemms.values():
            for name, width in gemm.widths.items():
                yield f"model.layers.{index}.{name}", (width, gemm.depth)

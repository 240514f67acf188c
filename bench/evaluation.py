"""One of `eval`'s tasks, from its data and an engine to a report."""

import itertools
import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmctl.bench.harness import HarnessTasks
from llmctl.bench.report import Report, new_report
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.hub import fetch_model
from llmctl.runtime.data.corpus import local_path, records_with_text
from llmctl.runtime.data.layouts import text_of
from llmctl.runtime.data.record import Record, parse_all
from llmctl.runtime.engine import Engine

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient

logger = logging.getLogger(__name__)

SAMPLES_OF_A_HUB_SET = 64
SUMMARY_FIELDS = ("highlights", "summary", "abstract", "reference")


@dataclass(frozen=True)
class Task:
    name: str
    dataset: str
    texts: list[str]
    summaries: list[str]
    max_length: int

    @classmethod
    def read(cls, name: str, dataset: str, samples: int | None, max_length: int) -> "Task":
        """Read the data, which needs no engine."""
        wanted = samples or (None if local_path(dataset) else SAMPLES_OF_A_HUB_SET)

        def parse(record: Record) -> tuple[str, str]:
            return text_of(record), record.text(*SUMMARY_FIELDS) if name == "rouge" else ""

        pairs = list(parse_all(itertools.islice(records_with_text(dataset, "test"), wanted), parse))
        if len(pairs) < (samples or 0):
            logger.warning("%s holds only %d texts, not %d", dataset, len(pairs), samples)
        summaries = [summary for _, summary in pairs if summary]
        return cls(name, dataset, [text for text, _ in pairs], summaries, max_length)

    def run(self, executor: "InprocClient", unquantized: "InprocClient | None") -> Report:
        from llmctl.bench import accuracy

        if unquantized:
            return accuracy.agreement(executor, unquantized, self.texts, self.max_length)
        if self.name == "rouge":
            return accuracy.rouge(executor, self.texts, self.summaries)
        return accuracy.perplexity(executor, self.texts, self.max_length)


def run_task(
    task: Task | HarnessTasks, engine: Engine, recipe: Recipe, reference: str | None = None
) -> Report:
    """`reference` is the unquantized model of the `agreement` task. Default: the recipe's model."""
    with ExitStack() as stack:
        unquantized = None
        if isinstance(task, Task) and task.name == "agreement":
            # First, because the engine's KV cache takes the memory that is left.
            unquantized = start_reference(reference, engine, recipe, task.max_length)
            stack.callback(unquantized.close)
        executor = stack.enter_context(closing(engine.start(recipe)))
        report = {**new_report("eval", executor, recipe), "task": task.name}
        if unquantized:
            report["reference"] = reference or recipe.model
        report.update(task.run(executor, unquantized) if isinstance(task, Task) else task.run(executor))
    report["workload"].update(task=task.name, dataset=task.dataset)
    return report


def start_reference(named: str | None, engine: Engine, recipe: Recipe, max_length: int) -> "InprocClient":
    from llmctl.runtime.executor.start import start_executor

    if engine.checkpoint.random_seed is not None:
        raise InputError("this engine's weights are random, so there is no model that it should agree with")
    model = named or recipe.model
    try:
        commit = engine.recipe.revision if model == recipe.model else None
        checkpoint = Checkpoint.open(
            fetch_model(model, trust_remote_code=recipe.trust_remote_code, revision=commit)
        )
    except LlmctlError as error:
        if named:
            raise
        raise type(error)(
            f"--task agreement needs the model that this engine was built from ({error}); "
            "say where it is now with --reference NAME_OR_DIR"
        ) from error
    if checkpoint.algo != "none":
        raise InputError(f"{model} is quantized itself; name the unquantized model with --reference")
    if (theirs := checkpoint.config.vocab_size) != (ours := engine.checkpoint.config.vocab_size):
        raise InputError(
            f"{model} has a vocabulary of {theirs}, and the engine one of {ours}; change --reference"
        )
    length = min(max_length + 1, checkpoint.config.max_positions)
    plain = {
        "model": model,
        "dtype": recipe.dtype,
        "trust_remote_code": recipe.trust_remote_code,
        "build": {"max_batch_size": 1, "max_num_tokens": min(length, 2048), "max_seq_len": length},
        "runtime": {"use_cuda_graph": False, "kv_cache_config": {"enable_block_reuse": False}},
    }
    logger.info("Loading the unquantized model, %s", model)
    return start_executor(checkpoint, Recipe.from_dict(plain))

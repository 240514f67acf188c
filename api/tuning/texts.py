"""The texts on which a search measures accuracy."""

import itertools
import logging
from dataclasses import dataclass

from llmctl.api.evaluation import DEFAULT_DATASET, DEFAULT_LENGTH
from llmctl.api.tuning.goal import Goal
from llmctl.bench.evaluation import Task
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.data.corpus import local_path, read_texts
from llmctl.runtime.data.hub_sets import HubUnreachableError

logger = logging.getLogger(__name__)

SAMPLES = {True: 128, False: 16}
"""On a GPU, and on a CPU."""


@dataclass(frozen=True)
class Texts(Task):
    reference: str | None = None


@dataclass(frozen=True)
class AccuracyOptions:
    eval_dataset: str | None = None
    eval_samples: int | None = None
    reference: str | None = None

    def read(self, recipe: Recipe, goal: Goal, *, quantized: bool, on_gpu: bool) -> tuple[Texts, Texts] | str:
        """Alternate texts to search on and to check finalists on, or why accuracy is not measured."""
        flags = [f"--{name.replace('_', '-')}" for name, value in vars(self).items() if value is not None]
        asked = [*goal.accuracy_metrics, *flags]
        if recipe.weights == "random":
            if asked:
                raise InputError(
                    f"random weights have no accuracy, so {asked[0]} can't apply; leave it out, "
                    "or use the pretrained weights"
                )
            return "the weights are random"
        task = "perplexity" if quantized and not self.reference else "agreement"
        if task == "perplexity" and (needs := [name for name in goal.accuracy_metrics if name != task]):
            raise InputError(
                f"{needs[0]} compares with the unquantized model, and {recipe.model} is quantized; "
                "name that model with --reference"
            )
        dataset = self.eval_dataset or DEFAULT_DATASET
        try:
            texts = list(itertools.islice(read_texts(dataset, "test"), self.eval_samples or SAMPLES[on_gpu]))
        except HubUnreachableError as error:
            if asked:
                raise LlmctlError(f"{error}, with --eval-dataset") from error
            return f"{dataset} can't be reached, and there is no --eval-dataset"
        if len(texts := list(dict.fromkeys(texts))) < 2:
            raise InputError(
                f"{dataset} holds one text, but `tune` keeps half of them to check the winner on"
            )
        calibrated = recipe.quantization and local_path(recipe.quantization.calibration.dataset)
        if (
            calibrated
            and (own := local_path(dataset))
            and own.is_file()
            and own.resolve() == calibrated.resolve()
        ):
            logger.warning("%s is the calibration text too, which flatters every precision", dataset)
        first, second = (
            Texts(task, dataset, texts[at::2], [], DEFAULT_LENGTH, self.reference) for at in (0, 1)
        )
        return first, second

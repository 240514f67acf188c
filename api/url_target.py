"""What `bench --url` measures: a server, one of its models, and the vocabulary to make prompts from."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.api.selection import Selection
from llmctl.bench.gates import Gate
from llmctl.bench.report import Report
from llmctl.bench.sweep import Case, Setting, label
from llmctl.bench.url_benchmark import NOT_MEASURED, run_url_benchmark
from llmctl.bench.url_client import Listed, UrlClient
from llmctl.bench.workload import Target, make_workload
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.recipes.schema import Recipe
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.engine import Engine
from llmctl.runtime.host.api_key import find_api_key
from llmctl.runtime.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

SMALLEST_VOCABULARY = 256
USUAL_BATCH = 32
"""Stands for the server's limit, from which the default number of requests follows."""


@dataclass(frozen=True)
class UrlTarget:
    client: UrlClient
    listed: Listed
    selection: Selection
    """Names the files that hold the vocabulary, and perhaps a workload."""
    is_guessed: bool
    """Whether only the server has named those files."""

    @classmethod
    def find(
        cls,
        url: str,
        api_key: str | None,
        name: str | None,
        selection: Selection,
        settings: Sequence[Setting],
    ) -> "UrlTarget":
        flags = [key for key, value in vars(selection).items() if value]
        keys = [*settings[0], *(each.partition("=")[0].strip() for each in selection.overrides or ())]
        for key in (*(key for key in flags if key not in ("recipe", "engine", "model", "overrides")), *keys):
            if not key.startswith("bench.") and key != "trust_remote_code":
                raise InputError(f"--url measures a server as it runs, so {key} can't be set; leave it out")
        client = UrlClient.at(url, find_api_key(api_key))
        models = {each.id: each for each in client.models()}
        if not models or (name is not None and name not in models):
            raise InputError(
                f"{client.url} serves {', '.join(models) or 'nothing':.500}; name one by --served-model-name"
            )
        listed = models.get(name or selection.model or "") or next(iter(models.values()))
        is_guessed = not (selection.recipe or selection.engine) and selection.model in (None, listed.id)
        if is_guessed:
            selection = replace(selection, model=listed.root or listed.id)
        return cls(
            client, listed, replace(selection, tensor_parallel_size=1), is_guessed
        )  # No ranks run here.

    def run(self, cases: Sequence[Case], opened: Engine | None, gates: Sequence[Gate]) -> list[Report]:
        for gate in gates:
            if gate.metric.partition(".")[0] in NOT_MEASURED:
                raise InputError(f"--require '{gate}': {gate.metric} can't be measured with --url")
        if any(case.recipe.bench.lora for case in cases):
            raise InputError("--url can't send adapters; name one that is served with --served-model-name")
        recipe, reports = cases[0].recipe, []
        folder = opened.checkpoint.folder if opened else self._folder(recipe)
        target = self._target(recipe, folder, any(each.recipe.bench.dataset for each in cases))

        def find_tokenizer() -> Tokenizer | None:
            return load_tokenizer(folder, recipe.trust_remote_code) if folder else None

        for case, workload in [(case, make_workload(case.recipe.bench, target)) for case in cases]:
            if case.setting:
                logger.info("Setting: %s", label(case.setting))
            report = run_url_benchmark(
                self.client, self.listed.id, workload, target.vocab_size, find_tokenizer
            )
            reports.append({**report, "setting": case.setting} if case.setting else report)
        return reports

    def _target(self, recipe: Recipe, folder: Path | None, has_dataset: bool) -> Target:
        vocab_size, longest, tokenizer = SMALLEST_VOCABULARY, self.listed.max_model_len, None
        if folder:
            config = ModelConfig.from_folder(folder)
            vocab_size, longest = config.vocab_size, longest or config.max_positions
            tokenizer = load_tokenizer(folder, recipe.trust_remote_code) if has_dataset else None
        elif has_dataset:
            raise InputError("--dataset needs the served model's tokenizer; give --model NAME_OR_DIR")
        else:
            logger.warning(
                "The served model's vocabulary is not known, so prompts are made of the first %d ids; "
                "--model NAME_OR_DIR gives it",
                vocab_size,
            )
        return Target(vocab_size, Limits(USUAL_BATCH, 1, longest or 2**24, 1), tokenizer, on_gpu=True)

    def _folder(self, recipe: Recipe) -> Path | None:
        """A name that the server has given may mean nothing here."""
        if self.is_guessed and not (
            os.path.isdir(recipe.model) or re.fullmatch(r"[\w.-]+/[\w.-]+", recipe.model)
        ):
            return None
        try:
            return hub.fetch_model(recipe.model, weights=False, trust_remote_code=recipe.trust_remote_code)
        except LlmctlError as error:
            if not self.is_guessed:
                raise
            logger.info("%s", error)
            return None

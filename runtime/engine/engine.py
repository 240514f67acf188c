"""Starting an executor on an engine folder."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Literal

from llmctl.recipes.schema import Recipe
from llmctl.runtime.artifact.folder import EngineFolder
from llmctl.runtime.artifact.manifest import CHECKPOINT
from llmctl.runtime.checkpoint.shard import check_divides
from llmctl.runtime.engine.ranks import job_for, meet_ranks
from llmctl.runtime.host import machine
from llmctl.runtime.host.collection import importing
from llmctl.runtime.host.team import ALONE
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.spawn import spawn
from llmctl.runtime.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from llmctl.runtime.executor.inproc_client import InprocClient

TokenizerChoice = Tokenizer | Literal["own"] | None
"""Another tokenizer, the checkpoint's own, or none."""


class Engine(EngineFolder):
    """An engine folder that can be started. Nothing imports torch until it is."""

    def start(
        self,
        recipe: Recipe | None = None,
        ranks: Leader | None = None,
        *,
        tokenizer: TokenizerChoice = "own",
    ) -> "InprocClient":
        """Load the engine. `recipe` may choose the back end and the `runtime` keys, and lower the limits.

        The ranks of a `tensor_parallel_size` above 1 are started or joined, unless they are given.
        """
        recipe = self.within_limits(recipe or self.recipe)
        self.verify(CHECKPOINT, reread=False)  # It may have been opened long ago.
        size, spawned = recipe.build.tensor_parallel_size, False
        with ExitStack() as on_failure:
            if size > 1:
                check_divides(self.checkpoint.config, size)
                if not (ranks := ranks or meet_ranks(size, lambda recipe: self)):
                    ranks, spawned = spawn(size), True
                    on_failure.callback(ranks.close)

            with _importing_torch(alone=not ranks):
                from llmctl.runtime.engine.loading import load_runner
                from llmctl.runtime.executor.inproc_client import InprocClient
                from llmctl.runtime.parallel.jobs import lead

            if isinstance(tokenizer, str):
                tokenizer = load_tokenizer(self.checkpoint.folder, recipe.trust_remote_code)
            if ranks:
                job = job_for(self, recipe)
                runner, plan = lead(ranks, job, lambda team: load_runner(self, recipe, team), owned=spawned)
            else:
                runner, plan = load_runner(self, recipe, ALONE)
            on_failure.callback(runner.close)
            executor = InprocClient(runner, plan, tokenizer)
            on_failure.pop_all()
        return executor


@contextmanager
def _importing_torch(*, alone: bool) -> Iterator[None]:
    """Meanwhile, the driver makes the context that a lone rank will use."""
    if "torch" in sys.modules:
        yield
        return
    with importing(), ThreadPoolExecutor() as pool:
        if alone and machine.find_gpu():
            pool.submit(machine.open_first_gpu)
        yield

"""Loading the drafter that a recipe names."""

from llmctl.runtime.backends.base import Backend
from llmctl.runtime.backends.device import require_fp8
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.executor.drafter import Drafter
from llmctl.runtime.executor.drafters.draft_target import DraftTarget
from llmctl.runtime.executor.drafters.mtp import MtpDrafter
from llmctl.runtime.executor.drafters.ngram import NGramDrafter
from llmctl.runtime.executor.runner import Runner
from llmctl.runtime.scheduler.speculation_checks import open_draft_model


def load_drafter(runner: Runner, backend: Backend) -> Drafter | None:
    """`backend` is this rank's own, which holds only its part of the vocabulary."""
    setup, options = runner.setup, runner.setup.options.speculative_config
    if not (options and options.on_device):
        return None
    if options.speculative_model_dir:
        checkpoint = open_draft_model(options.speculative_model_dir, setup.checkpoint)
        if "fp8" in (*checkpoint.algos, checkpoint.kv_cache):
            require_fp8(setup.device)
        return DraftTarget(runner, checkpoint)
    if options.decoding_type == "MTP":
        assert isinstance(backend, TorchBackend)
        return MtpDrafter(runner, backend)
    return NGramDrafter(setup, options.max_matching_ngram_size)

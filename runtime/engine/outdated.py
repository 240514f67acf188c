"""Plans that an earlier release built from a wrong reading of their checkpoint."""

from llmctl.runtime.artifact.program import Program
from llmctl.runtime.checkpoint.kv_scales import find_kv_scale
from llmctl.runtime.models.setup import Setup
from llmctl.runtime.models.weights import WeightReader


def outdated(program: Program, setup: Setup) -> str:
    """How these plans compute something else than the `torch` back end does. Empty if they don't.

    Their reference logits came from the same reading, so the check of the first run can't tell.
    """
    checkpoint, config = setup.checkpoint, setup.checkpoint.config
    if program.graph_version >= 3:
        return ""
    if checkpoint.plugins and config.stream_scale != config.residual_scale:
        return "gave your plugins values that are divided by the embedding's scale"
    if checkpoint.random_seed is not None:
        return ""
    scale = find_kv_scale(checkpoint.tensors(), 0, "k") if checkpoint.kv_cache == "fp8" else None
    if scale and not scale.endswith(("k_proj.k_scale", "self_attn.k_scale")):
        return "ignored the checkpoint's scales for the KV cache"
    if config.tied_embeddings and WeightReader(checkpoint, setup.dtype, setup.device).has_own_head():
        return "used the embedding in place of the checkpoint's own lm_head"
    return ""

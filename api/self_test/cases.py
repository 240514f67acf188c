"""The tiny models. Their heads and kinds of weights, which pick the kernels, are those of real ones."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llmctl.runtime.checkpoint.folder import RANDOM_WEIGHTS
from llmctl.runtime.checkpoint.quant_config import QUANT_CONFIG

BASE = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "eos_token_id": 1,
}
LLAMA = {"model_type": "llama"}
WIDE_LLAMA = {**LLAMA, "hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16}
"""Large enough for Hopper's own GEMMs."""
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
QWEN_MOE = {"model_type": "qwen3_moe", **EXPERTS}
HYBRID = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 128,
    **EXPERTS,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "quantization_config": {"quant_method": "mxfp4"},
}
GEMMA = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 128,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
FP8_CACHE = {"kv_cache_quant_algo": "FP8"}


class Result(NamedTuple):
    check: str
    outcome: str
    """`passed`, `FAILED` or `skipped`."""
    detail: str


@dataclass(frozen=True)
class Case:
    name: str
    config: dict[str, Any]
    quantization: dict[str, Any] = field(default_factory=dict)
    """As in ModelOpt's config."""
    adapters: bool = False
    oldest: int = 75
    """The lowest compute capability that has its number formats."""

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(BASE | self.config))
        (folder / RANDOM_WEIGHTS).write_text(json.dumps({"seed": 0, "unequal_scales": True}))
        if self.quantization:
            (folder / QUANT_CONFIG).write_text(json.dumps({"quantization": self.quantization}))
        return folder


CASES = (
    Case("16 bits, LoRA", LLAMA, adapters=True),
    Case("FP8, LoRA", WIDE_LLAMA, {"quant_algo": "FP8", **FP8_CACHE}, adapters=True, oldest=89),
    Case("FP8 by channel", LLAMA, {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", **FP8_CACHE}, oldest=89),
    Case("INT4", LLAMA, {"quant_algo": "W4A16_AWQ", "group_size": 128}, oldest=80),
    Case("Qwen3.5 in FP8", HYBRID, {"quant_algo": "FP8", **FP8_CACHE}, oldest=89),
    Case("experts in FP8 blocks", QWEN_MOE, {"quant_algo": "FP8_PB_WO", **FP8_CACHE}, oldest=89),
    Case("experts in NVFP4", QWEN_MOE, {"quant_algo": "NVFP4"}, oldest=80),
    Case("gpt-oss in MXFP4", GPT_OSS, oldest=80),
    Case("Qwen3.5", HYBRID),
    Case("Gemma 4", GEMMA),
)

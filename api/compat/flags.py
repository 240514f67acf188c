"""The tables of the other tools' command lines. A flag that is a keyword of `LLM` needs no entry."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llmctl.api.compat.keys import KEYWORDS
from llmctl.api.compat.rules import Rule, Table, Values, choice, each, note, only, to
from llmctl.api.compat.sections import BUILD_CONFIG, BUILDS, KERNELS, LOGS, LORA_CONFIG, PLUGIN_CONFIG


class Program(NamedTuple):
    flags: Table
    ours: str
    """The command that takes the recipe in its place."""
    kept: Mapping[str, str]
    """Its flags that are flags of that command too, and not recipe keys."""


SHORT = {"m": "model", "q": "quantization", "w": "workspace"}
SWITCHES = ("trust_remote_code", "enforce_eager", "streaming", "enable_", "disable_", "no_")
"""How the flags start that never take a value, and so may stand before a model's name."""
LISTS = ("lora_modules", "api_key")
"""A server's flags that take all words up to the next flag."""
SUBCOMMANDS = {"serve": {}, "build": {}, "throughput": {}, "latency": {"concurrency": 1}}


def _flags(*own: Mapping[str, Rule | Table]) -> Table:
    same = KEYWORDS.rules
    common = {
        **each("model_dir model_path", to("model")),
        "model": Rule(lambda name, beside: {} if "model_path" in beside else {"model": name}),
        **each("tp tp_size", to("tensor_parallel_size")),
        **dict.fromkeys(("pp", "pp_size"), same["pipeline_parallel_size"]),
        "cp_size": same["context_parallel_size"],
        **dict.fromkeys(("ep", "ep_size", "moe_ep_size", "cluster_size"), same["moe_expert_parallel_size"]),
        **each("log_level iteration_log", LOGS),
        "workers": BUILDS,
    }
    return Table({**same, **common, **{name: rule for part in own for name, rule in part.items()}}, home="")


def _made(algo: str, **keys: str) -> Values:
    return {f"quantization.{key}": value for key, value in {"algo": algo, **keys}.items()}


def _if_quantizing(key: str, algo: str | None = None) -> Rule:
    def apply(value: Any, beside: Values) -> Values | str:
        qformat = beside.get("qformat", "full_prec")
        used = qformat == algo if algo else qformat in _QFORMATS or beside.get("kv_cache_dtype") == "fp8"
        return {f"quantization.{key}": value} if used else f"it is for {algo or 'calibration'}"

    return Rule(apply)


def _kv_cache(dtype: Any, beside: Values) -> Values | str:
    weights = {} if beside.get("qformat") in _QFORMATS else _made("none")
    meanings = {"fp8": {**weights, "quantization.kv_cache": "fp8"}}
    return choice(meanings, lacking="llmctl calibrates only an FP8 KV cache").apply(dtype, beside)


_QFORMATS = {
    "fp8": _made("fp8"),
    "fp8_pc_pt": _made("fp8", granularity="channel"),
    "int4_awq": _made("int4_awq"),
}
_MAKES = f"llmctl makes {', '.join(_QFORMATS)}"
_QUANTIZE = {
    "qformat": choice(_QFORMATS, anyway=("full_prec",), lacking=_MAKES),
    "kv_cache_dtype": Rule(_kv_cache),
    "awq_block_size": _if_quantizing("group_size", "int4_awq"),
    "calib_dataset": _if_quantizing("calibration.dataset"),
    "calib_size": _if_quantizing("calibration.samples"),
    "calib_max_seq_length": _if_quantizing("calibration.max_seq_len"),
    **each(
        "batch_size device device_map seed calib_tp_size calib_pp_size tokenizer_max_seq_length",
        note("llmctl arranges its own calibration"),
    ),
}
_CONVERT = {
    "use_fp8": Rule(lambda on, beside: _made("fp8")),
    "use_fp8_rowwise": Rule(lambda on, beside: _QFORMATS["fp8_pc_pt"]),
    **each("use_weight_only weight_only_precision smoothquant int8_kv_cache use_nvfp4", only(lacking=_MAKES)),
    **each("load_model_on_cpu load_by_shard use_parallel_embedding embedding_sharding_dim", BUILDS),
}
_BUILD = {
    **{name: rule for name, rule in BUILD_CONFIG.rules.items() if isinstance(rule, Rule)},
    **LORA_CONFIG.rules,
    **PLUGIN_CONFIG.rules,
    **{name: to(f"build.plugin_config.{name}") for name in ("gemm_plugin", "gemm_swiglu_plugin")},
    "logits_dtype": KERNELS,
    "gather_all_token_logits": BUILD_CONFIG.rules["gather_context_logits"],
}
_BENCH = {
    **{name: to(f"bench.{name}") for name in ("dataset", "num_requests", "concurrency")},
    **{name: to(f"bench.{name}") for name in ("temperature", "top_k", "top_p")},
    "target_input_len": to("bench.isl"),
    "target_output_len": to("bench.osl"),
    "kv_cache_free_gpu_mem_fraction": to("kv_cache_config.free_gpu_memory_fraction"),
    "quantization": choice(
        {"fp8": _made("fp8", kv_cache="fp8"), "w4a16_awq": _made("int4_awq")}, lacking=_MAKES
    ),
    "scheduler_policy": to("scheduler_config.capacity_scheduler_policy"),
    "enable_chunked_context": to("enable_chunked_prefill"),
    "disable_chunked_context": to("enable_chunked_prefill", lambda off: False),
    "warmup": note("bench warms up by itself"),
    "streaming": note("bench always times every token"),
    "eos_id": only(-1, lacking="each request of bench runs to its full length"),
    "beam_width": only(1, lacking="bench runs no beam searches"),
    "engine_dir": only(lacking="llmctl can't read TensorRT-LLM's engines, and builds its own"),
}
_SERVE = {
    "no_enable_prefix_caching": to("kv_cache_config.enable_block_reuse", lambda off: False),
    "no_enable_chunked_prefill": to("enable_chunked_prefill", lambda off: False),
    **each(
        "tool_parser tool_call_parser enable_auto_tool_choice",
        note("the chat template says how tools are called"),
    ),
    "hf_revision": to("revision"),
    "api_key": note("give it to `llmctl serve --api-key`, since a recipe holds no secrets"),
    "lora_modules": note("give each to `llmctl serve --lora NAME=DIR`"),
}
_SERVER = Program(
    _flags(_SERVE), "serve", {name: name.replace("_", "-") for name in ("host", "port", "served_model_name")}
)
PROGRAMS = {
    "quantize.py": Program(_flags(_QUANTIZE), "quantize", {"output_dir": "output"}),
    "convert_checkpoint.py": Program(_flags(_CONVERT), "build", {"output_dir": "output"}),
    "trtllm-build": Program(_flags(_BUILD), "build", {"output_dir": "output"}),
    "trtllm-bench": Program(_flags(_BENCH), "bench", {"report_json": "report"}),
    "trtllm-serve": _SERVER,
    "vllm": _SERVER,
}

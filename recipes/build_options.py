"""A recipe's `build` section."""

import re
from typing import Any, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, field_validator

from llmctl.recipes.section import Section

GPU_NAMES = {
    "t4": "sm75",
    "a100": "sm80",
    "a10": "sm86",
    "rtx3090": "sm86",
    "l4": "sm89",
    "l40s": "sm89",
    "rtx4090": "sm89",
    "h100": "sm90",
    "h200": "sm90",
    "b200": "sm100",
    "rtx5090": "sm120",
    "gb10": "sm121",
}


class PluginUse(Section):
    """A plugin of the user's own, applied to the output of a layer's MLP."""

    name: str
    """The plugin's name. LLMCTL_PLUGINS lists the files that define plugins."""
    layers: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The layers that get it, counted from 0. Default: all."""
    fields: dict[str, int | FiniteFloat] = Field(default_factory=dict)
    """The values of its fields."""


class PluginConfig(Section):
    """Which GEMMs run in our kernels, between the plans, instead of in TensorRT-RTX."""

    gemm_swiglu_plugin: Literal["auto"] | bool = "auto"
    """The gate and up GEMM, fused with its activation. `auto` takes quantized weights if the target is
    Hopper, and elsewhere those that a plan can't keep packed."""
    gemm_plugin: Literal["auto"] | bool = "auto"
    """The other GEMMs: our kernel for few rows, and cuBLASLt for many. `auto` chooses in the same way, and
    on Hopper also takes an unquantized head."""

    @field_validator("gemm_swiglu_plugin", "gemm_plugin", mode="before")
    @classmethod
    def _as_trtllm_build_spells_it(cls, value: Any) -> Any:
        """There a type's name turns a plugin on. Here the checkpoint decides the type."""
        if value is None or value == "disable":
            return False
        return True if value in ("enable", "fp8", "nvfp4", "float16", "bfloat16", "float32") else value


class BuildConfig(Section):
    """The limits and the GPUs that an engine is built for."""

    max_batch_size: PositiveInt = 256
    """The most sequences in flight."""
    max_num_tokens: PositiveInt = 8192
    """The most tokens in one step, up to 16,777,216."""
    max_seq_len: PositiveInt | None = None
    """The longest sequence, prompt and output together. Default: the model's context length."""
    max_beam_width: PositiveInt = 1
    """The widest beam search that a request may ask for."""
    tokens_per_block: Literal[16, 32, 64, 128, 256] = 64
    """How many tokens a block of the KV cache holds."""
    tensor_parallel_size: PositiveInt = 1
    """How many ranks the model is split among: one for each GPU, or processes on a CPU."""
    enable_lora: bool = False
    """Compile plans that take LoRA adapters, and prepare for adapters at the start. The `torch` back end
    takes them without this."""
    targets: list[str] | None = Field(None, min_length=1)
    """The GPUs to build plans for, such as `sm89` or `rtx5090`. Default: this machine's, else `sm89`."""
    library: Literal["auto", "tensorrt", "tensorrt-rtx"] = "auto"
    """What compiles plans. `auto` is full TensorRT where it is installed and can, else TensorRT-RTX."""
    plugin_config: PluginConfig = Field(default_factory=PluginConfig)
    plugins: list[PluginUse] = Field(default_factory=list)
    """Plugins of your own to add to the model."""

    @field_validator("targets")
    @classmethod
    def _name_architectures(cls, targets: list[str] | None) -> list[str] | None:
        if targets is None:
            return None
        names = {re.sub(r"[\s_-]", "", target.lower()) for target in targets}
        names = {GPU_NAMES.get(name, name) for name in names}
        if unknown := sorted(name for name in names if not re.fullmatch(r"sm[1-9]\d{1,2}", name)):
            raise ValueError(
                f"unknown GPU {unknown[0]!r}; give a compute capability such as sm89, "
                f"or one of {', '.join(GPU_NAMES)}"
            )
        return sorted(names, key=lambda name: int(name[2:]))

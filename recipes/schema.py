"""The recipe: everything that shapes a checkpoint, an engine and a run."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from llmctl.recipes.bench_options import BenchConfig
from llmctl.recipes.build_options import BuildConfig
from llmctl.recipes.runtime_options import RuntimeConfig
from llmctl.recipes.section import Section


class CalibrationConfig(Section):
    """The text on which activations are measured."""

    dataset: str = "cnn_dailymail"
    """`cnn_dailymail`, a hub set as `NAME[:SUBSET[:SPLIT]]`, a file, a folder, or `self` (own samples)."""
    samples: PositiveInt | Literal["auto"] = "auto"
    """How many texts. `auto` is 512 on a GPU and 16 on a CPU, and a quarter of that for `int4_awq`."""
    max_seq_len: Annotated[int, Field(ge=2)] = 512
    """Each text is cut to this many tokens."""
    fallback: Literal["self"] | None = None
    """What to calibrate on if the data set can't be reached. Without this key, that is an error."""


class QuantizationConfig(Section):
    """What `quantize` does."""

    algo: Literal["none", "fp8", "int4_awq"] = "fp8"
    """`fp8` narrows the decoder's weights and their inputs; `int4_awq` only the weights."""
    group_size: Literal["auto", 32, 64, 128] = "auto"
    """How many INT4 weights share a scale. `auto` is the largest that divides the model's widths."""
    granularity: Literal["tensor", "channel", "block"] = "tensor"
    """What shares an FP8 weight's scale. `channel` and `block` (128x128) scale inputs by their own peaks."""
    exclude_modules: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default_factory=list)
    """Modules to keep in 16 bits, as names or shell patterns: `model.layers.0`, `*.down_proj`."""
    kv_cache: Literal["none", "fp8"] = "none"
    """The data type of the KV cache. `fp8` gets calibrated scales."""
    max_perplexity_increase: NonNegativeFloat | None = None
    """In percent. If the perplexity of held-out text rises by more, the build fails with exit status 3."""
    calibration: CalibrationConfig = Field(default_factory=CalibrationConfig)

    @model_validator(mode="after")
    def _keys_suit_the_algo(self) -> Self:
        if self.group_size != "auto" and self.algo != "int4_awq":
            raise ValueError("group_size is only for algo: int4_awq")
        if self.granularity != "tensor" and self.algo != "fp8":
            raise ValueError("granularity is only for algo: fp8")
        if self.exclude_modules and self.algo == "none":
            raise ValueError("exclude_modules has no effect with algo: none, which quantizes no module")
        return self


class Recipe(Section):
    """A model, and how to quantize, build, run and measure it."""

    model: str = Field(min_length=1)
    """A Hugging Face name or a folder."""
    revision: str | None = Field(default=None, min_length=1)
    """A hub model's branch, tag or commit. An engine's manifest has the commit that it was built from."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """`random` reads only config.json, for speed tests."""
    trust_remote_code: bool = False
    """Allow the Python code that comes with a model to run."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of activations. `auto` is the model's 16-bit type on a GPU and float32 on a CPU."""
    backend: Literal["auto", "tensorrt", "torch"] = "auto"
    """What runs the dense layers. A back end asked for by name never falls back."""
    quantization: QuantizationConfig | None = None
    """Absent: none, or whatever the checkpoint already has."""
    build: BuildConfig = Field(default_factory=lambda: BuildConfig.from_dict({}))
    runtime: RuntimeConfig = Field(default_factory=lambda: RuntimeConfig.from_dict({}))
    bench: BenchConfig = Field(default_factory=BenchConfig)

"""`LLM`'s keywords as an object: before a start as `LlmArgs`, and after it as `llm.args`."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt, PrivateAttr, SerializeAsAny, model_validator

from llmctl.api.compat import configs
from llmctl.api.compat.keys import KEYWORDS
from llmctl.api.compat.loading import Stack
from llmctl.api.compat.quantization import QuantAlgo, quant_algo_of
from llmctl.api.compat.rules import SAME, Table
from llmctl.api.compat.translation import LIMITS, OUR_KEYWORDS, Translation
from llmctl.api.pipeline import is_engine
from llmctl.recipes.loader import plain
from llmctl.recipes.schema import Recipe
from llmctl.recipes.section import Section
from llmctl.recipes.speculative_options import LookaheadDecodingConfig, SpeculativeConfig
from llmctl.runtime.artifact.manifest import Manifest
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.host.files import expand_path

SIZES = (*LIMITS, "max_beam_width")
SPECULATION: dict[str, type[SpeculativeConfig]] = {
    "ngram": configs.NGramDecodingConfig,
    "drafttarget": configs.DraftTargetDecodingConfig,
    "mtp": configs.MTPDecodingConfig,
    "lookahead": LookaheadDecodingConfig,
}


class LlmArgs(configs.PyTorchConfig):
    """`LLM`'s keywords, checked without loading anything. `LLM(**args.to_dict())` starts them."""

    TABLE = Table({**dict.fromkeys(OUR_KEYWORDS, SAME), **KEYWORDS.rules})

    model: str | Path
    tokenizer: Any = None
    skip_tokenizer_init: bool = False
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: Any = "auto"
    backend: str | None = None
    tensor_parallel_size: PositiveInt = 1
    max_batch_size: PositiveInt | None = None
    max_num_tokens: PositiveInt | None = None
    max_seq_len: PositiveInt | None = None
    max_beam_width: PositiveInt | None = None
    enable_chunked_prefill: bool = True
    enable_lora: bool = False
    build_config: configs.BuildConfig | None = None
    """If it is not given, an engine folder's own, else None."""
    quant_config: configs.QuantConfig = Field(default_factory=configs.QuantConfig)
    calib_config: configs.CalibConfig = Field(default_factory=configs.CalibConfig)
    kv_cache_config: configs.KvCacheConfig = Field(
        default_factory=lambda: configs.KvCacheConfig.from_dict({})
    )
    scheduler_config: configs.SchedulerConfig = Field(default_factory=configs.SchedulerConfig)
    peft_cache_config: configs.PeftCacheConfig | None = None
    speculative_config: SerializeAsAny[SpeculativeConfig] | None = None
    lora_config: configs.LoraConfig | None = None
    cuda_graph_config: configs.CudaGraphConfig | None = Field(default_factory=configs.CudaGraphConfig)
    pytorch_backend_config: configs.PyTorchConfig | None = None

    @classmethod
    def from_kwargs(cls, **keywords: Any) -> Self:
        """Like the constructor, but where limits alone are given, `build_config` is made of them."""
        args = cls(**keywords)
        limits = {key: keywords[key] for key in SIZES if keywords.get(key)}
        if limits and "build_config" not in keywords:
            args._derive(build_config=configs.BuildConfig(**limits))
        return args

    def to_dict(self) -> dict[str, Any]:
        """What was given, in plain values; and None for what is optional and was not."""
        optional = {name: None for name, field in type(self).model_fields.items() if field.default is None}
        given = self.given()
        tokenizer = {"tokenizer": given.pop("tokenizer", None)}
        return optional | plain(given) | tokenizer

    def get_runtime_sizes(self) -> tuple[int | None, ...]:
        return self.max_beam_width, self.max_num_tokens, self.max_seq_len, self.max_batch_size

    @model_validator(mode="before")
    @classmethod
    def _speculation_by_its_type(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(given := values.get("speculative_config"), Mapping):
            translation = Translation({"speculative_config": given})
            if translation.problems:
                raise ValueError(*translation.problems.values())
            if kind := translation.settings.get("runtime.speculative_config.decoding_type"):
                given = {**given, "decoding_type": kind.value}
            config = SPECULATION.get(str(kind and kind.value).lower(), SpeculativeConfig)
            return values | {"speculative_config": config.from_dict(given)}
        return values

    def _complete(self) -> None:
        own = ("model", "tokenizer", "skip_tokenizer_init")
        options = {name: value for name, value in self.given().items() if name not in own}
        built = Manifest.read(expand_path(self.model)).recipe if is_engine(self.model) else None
        stack = Stack(built, built=built is not None)
        stack.add_keywords({**options, "model": self.model})
        recipe = stack.load(check_paths=False).recipe
        if built:
            self._derive(build_config=configs.BuildConfig.from_dict(built.build.to_dict()))
        for key in SIZES:
            asked, most = getattr(recipe.runtime, key, None), getattr(recipe.build, key)
            if asked and most and asked > most:
                raise ValueError(f"{key} is {asked}, but build_config's is {most}; lower it")
            if self.build_config or key == "max_beam_width":
                self._derive(**{key: asked or most})
        super()._complete()


class TorchLlmArgs(LlmArgs):
    """For the `torch` back end, unless `backend` says otherwise."""

    @model_validator(mode="before")
    @classmethod
    def _on_torch(cls, values: Any) -> Any:
        return (
            values | {"backend": values.get("backend") or "pytorch"} if isinstance(values, dict) else values
        )


class TrtLlmArgs(LlmArgs):
    """With no `backend`, TensorRT runs wherever it can, and `torch` elsewhere."""


def update_llm_args_with_extra_dict(
    llm_args: Mapping[str, Any], llm_args_dict: Mapping[str, Any], extra_llm_api_options: str | None = None
) -> dict[str, Any]:
    """The keywords, with each key of an options file in place of their own.

    The third argument names that file for TensorRT-LLM's log, and changes nothing.
    """
    return {**llm_args, **copy.deepcopy(dict(llm_args_dict))}


class RunningArgs(Recipe):
    """A running `LLM`'s recipe, whose `build` and `runtime` keys can also be read without their sections."""

    _checkpoint: Checkpoint = PrivateAttr()
    _sizes: dict[str, int] = PrivateAttr()

    @classmethod
    def of(cls, recipe: Recipe, checkpoint: Checkpoint, limits: object) -> Self:
        args = cls(**vars(recipe.model_copy(deep=True)))
        args._checkpoint, args._sizes = checkpoint, {key: getattr(limits, key) for key in SIZES}
        return args

    @property
    def build_config(self) -> Section:
        return self.build

    @property
    def quant_config(self) -> configs.QuantConfig:
        """What the checkpoint and the KV cache are, however they came to be so."""
        in_fp8 = "fp8" in (self._checkpoint.kv_cache, self.runtime.kv_cache_config.dtype)
        storage = self._checkpoint.storage
        return configs.QuantConfig(
            quant_algo_of(self._checkpoint),
            QuantAlgo.FP8 if in_fp8 else None,
            group_size=storage.group_size if storage else None,
        )

    @property
    def speculative_config(self) -> SpeculativeConfig | None:
        if not (speculation := self.runtime.speculative_config):
            return None
        return SPECULATION.get(speculation.decoding_type.lower(), SpeculativeConfig).from_dict(
            speculation.given()
        )

    @property
    def cuda_graph_batch_sizes(self) -> list[int]:
        return self.runtime.graph_batch_sizes(self._sizes["max_batch_size"])

    @property
    def cuda_graph_config(self) -> configs.CudaGraphConfig | None:
        sizes, padding = self.cuda_graph_batch_sizes, self.runtime.cuda_graph_padding_enabled
        return configs.CudaGraphConfig(batch_sizes=sizes, enable_padding=padding) if sizes else None

    def get_runtime_sizes(self) -> tuple[int, ...]:
        return self.max_beam_width, self.max_num_tokens, self.max_seq_len, self.max_batch_size

    def __getattr__(self, name: str) -> Any:
        if name in SIZES:
            return self._sizes[name]
        for section in () if name.startswith("_") else (self.runtime, self.build):
            if name in type(section).model_fields:
                return getattr(section, name)
        if name in ("pipeline_parallel_size", "context_parallel_size"):
            return 1
        return super().__getattr__(name)  # type: ignore[misc]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)

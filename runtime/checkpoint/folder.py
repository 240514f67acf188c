"""What a checkpoint folder holds, read without importing torch."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.inventory import EMBEDDING, HEAD, missing_kv_scales, unread_tensor
from llmctl.runtime.checkpoint.keys import warn_once
from llmctl.runtime.checkpoint.quant_config import declared_formats
from llmctl.runtime.checkpoint.shard import Shard
from llmctl.runtime.checkpoint.weight_files import (
    MTP_FILE,
    StoredTensor,
    find_weight_files,
    read_rescaling,
    stored_tensors,
    written_by_llmctl,
)
from llmctl.runtime.host.files import read_json

RANDOM_WEIGHTS = "random_weights.json"
"""Holds `{"seed": N}` in a checkpoint whose weights are drawn at load time."""


class Part(NamedTuple):
    """A stored projection, and the block of its matrix that this process holds."""

    name: str
    shape: tuple[int, int]
    """The whole matrix: `[out, in]`."""
    rows: slice
    columns: slice

    @classmethod
    def whole(cls, name: str, rows: int, columns: int) -> "Part":
        return cls(name, (rows, columns), slice(0, rows), slice(0, columns))


class PlacedPlugin(NamedTuple):
    """A user's plugin, and the layer on whose feed-forward's output it runs."""

    layer: int
    name: str
    fields: dict[str, int | float]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    algo: str
    """`none`, `fp8`, `nvfp4`, `mxfp4`, `int4_awq`, `int4_gptq`, or `int4` if the format does not say how it
    was calibrated. Where modules differ, it is all of theirs, as in `fp8+nvfp4`."""
    kv_cache: str
    """`none` or `fp8`."""
    random_seed: int | None
    plugins: tuple[PlacedPlugin, ...] = ()
    shard: Shard | None = None
    """The part that one of several ranks holds. `config` then has that rank's heads and widths."""
    storage: Storage | None = None
    """How quantized projections are stored."""
    rescaling: bytes | None = field(default=None, repr=False)
    """AWQ's factors for adapters. Read now, since adapters arrive later, when the file may be another."""
    unequal_scales: bool = False
    """Whether random weights' scales differ from each other, as calibrated ones do. Not in format 1."""
    embedding_gain: float = 1.0
    """Of random weights."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        config = ModelConfig.from_folder(folder)
        seed = (random := read_json(folder / RANDOM_WEIGHTS, required=False)).get("seed")
        storage, kv_cache = declared_formats(folder, random=seed is not None)
        storage = storage and storage.renamed(config.own_name)
        if storage and (problem := _format_problem(config, storage, random=seed is not None)):
            raise InputError(f"{folder}: {problem}; use the model's FP8 or 16-bit checkpoint")
        return cls(
            folder,
            config,
            storage.algo if storage else "none",
            kv_cache,
            seed,
            storage=storage,
            rescaling=read_rescaling(folder),
            unequal_scales=bool(random.get("unequal_scales")),
            embedding_gain=random.get("embedding_gain", 1.0),
        )

    @property
    def algos(self) -> list[str]:
        return self.algo.split("+")

    @property
    def whole_config(self) -> ModelConfig:
        return self.shard.whole if self.shard else self.config

    @property
    def plan_prefix(self) -> str:
        """What the names of this rank's files in an engine's plans/ start with."""
        return f"rank{self.shard.rank}-" if self.shard else ""

    def for_rank(self, rank: int, size: int) -> "Checkpoint":
        shard = Shard(rank, size, self.whole_config)
        return replace(self, config=shard.config, shard=shard)

    def split(self, size: int) -> list["Checkpoint"]:
        """What each rank holds. A single one has nothing to exchange."""
        return [self.for_rank(rank, size) for rank in range(size)] if size > 1 else [self]

    def mtp_head(self) -> "Checkpoint":
        """The multi-token prediction head, as a model of its own."""
        config = self.whole_config.mtp_head()
        storage = declared_formats(self.folder, random=self.random_seed is not None)[0]
        storage = storage and storage.renamed(config.own_name)
        head = replace(self, config=config, kv_cache="none", plugins=(), shard=None, storage=storage)
        return head.for_rank(self.shard.rank, self.shard.size) if self.shard else head

    def share(self, own: int, whole: int) -> slice:
        """This rank's `own` of `whole` places."""
        return self.shard.block(own, whole) if self.shard else slice(0, whole)

    def parts(self, layer: int, key: str) -> list[Part]:
        """This rank's block of each projection that one of a layer's `gemms` stacks."""
        whole, own = (config.layers[layer].gemms[key] for config in (self.whole_config, self.config))
        parts, columns, starts = [], self.share(own.depth, whole.depth), Counter[str]()
        for (name, width), (_, own_width) in zip(whole.projections, own.projections, strict=True):
            share, shape = self.share(own_width, width), (whole.widths[name], whole.depth)
            rows = slice(starts[name] + share.start, starts[name] + share.stop)
            parts.append(Part(f"model.layers.{layer}.{name}", shape, rows, columns))
            starts[name] += width
        return parts

    def vocabulary_part(self, name: str) -> Part:
        """The embedding or the head."""
        part = Part.whole(name, self.config.vocab_size, self.config.hidden_size)
        return part._replace(rows=self.shard.tokens(self.shard.rank)) if self.shard else part

    def weight_files(self) -> list[Path]:
        """The safetensors files, each of which exists."""
        return [] if self.random_seed is not None else find_weight_files(self.folder)

    def tensors(self) -> dict[str, StoredTensor]:
        """The text model's tensors, by llmctl's names. Refuses any that the model would pass over."""
        config, mtp = self.whole_config, self.folder / MTP_FILE
        stored = stored_tensors([*self.weight_files(), *[mtp] * mtp.is_file()])
        tensors = {own: tensor for name, tensor in stored.items() if (own := config.own_name(name))}
        # Without the usual names, the error about the first missing tensor says more.
        usual = any(name.startswith("model.layers.") for name in tensors)
        if usual and (problem := unread_tensor(config, self.storage, tensors)):
            if not written_by_llmctl(self.folder):
                raise InputError(f"{self.folder}: {problem}")
            # Earlier releases stored such checkpoints, and what they stored must still run.
            warn_once(f"{self.folder} runs without some of its tensors: {problem}")
        if usual and self.kv_cache == "fp8" and (layers := missing_kv_scales(config, tensors)):
            warn_once(
                f"{self.folder} declares an FP8 KV cache, but {len(layers)} of its layers have no scales for "
                "it and use 1.0, which may cost accuracy; quantize the original model again to calibrate them"
            )
        heads = [name for name in tensors if name.startswith(f"{HEAD}.")]
        if config.tied_embeddings and f"{EMBEDDING}.weight" not in tensors and heads == [f"{HEAD}.weight"]:
            tensors[f"{EMBEDDING}.weight"] = tensors.pop(heads[0])  # A tied matrix may be saved as either.
        return tensors


def _format_problem(config: ModelConfig, storage: Storage, *, random: bool) -> str | None:
    """Random INT4 experts are described as ModelOpt's, but have none of its smoothing."""
    if problem := config.algo_problem(storage.algo):
        return problem
    if random or not any(isinstance(block, ExpertsSpec) for block in config.block_counts):
        return None
    schemes = (storage.of(f"model.layers.{index}.mlp.experts") for index in range(config.num_layers))
    variant = next(filter(None, (scheme.not_for_experts for scheme in schemes if scheme)), None)
    return variant and f"experts in {variant} are not supported"

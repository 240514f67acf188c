"""How many plans a build compiles, known before any is recorded. Imports no torch."""

from collections.abc import Iterator
from itertools import groupby

from llmctl.runtime.checkpoint.blocks.base import PLUGIN
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.host.machine import RTX


def count_plans(checkpoint: Checkpoint, library: str, *, lora: bool) -> int:
    """For one rank. TensorRT-RTX needs a plan for each run of dense operations between plugins."""
    if library != RTX:
        return 1
    return sum(dense for dense, _ in groupby(stage != PLUGIN for stage in _stages(checkpoint, lora)))


def _stages(checkpoint: Checkpoint, lora: bool) -> Iterator[str]:
    config, extended = checkpoint.config, {each.layer for each in checkpoint.plugins}
    yield "embedding"
    if checkpoint.shard or config.embedding_scale != config.stream_scale:
        yield PLUGIN
    for index, layer in enumerate(config.layers):
        for block in layer.blocks:
            yield "norm"
            for stage in block.stages:
                yield stage
                if lora and stage in block.gemms and block.gemms[stage].adaptable:
                    yield PLUGIN
            if checkpoint.shard:
                yield PLUGIN
            if layer.output_norms:
                yield "norm"
        if index in extended:
            yield PLUGIN
    yield "head"

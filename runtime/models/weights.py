"""Reading a checkpoint into the pieces that the decoder is written over."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import cast

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.base import BranchSpec
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.checkpoint.inventory import EMBEDDING, FINAL_NORM, HEAD
from llmctl.runtime.checkpoint.shard import ALIGNMENT
from llmctl.runtime.host.team import require_alive
from llmctl.runtime.models.blocks import BLOCKS
from llmctl.runtime.models.blocks.base import Mixer
from llmctl.runtime.models.decoder import Branch, Layer, Model
from llmctl.runtime.models.ops import Norm
from llmctl.runtime.models.reader import LayerReader
from llmctl.runtime.plugins.all_reduce import AllReduce
from llmctl.runtime.plugins.base import PLUGINS, Plugin
from llmctl.runtime.plugins.rescale import Rescale, at_true_scale
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.reading import holds_matrix, read_linear
from llmctl.runtime.weights.tensors import open_tensors


class WeightReader:
    """Reads a checkpoint piece by piece, with unquantized tensors in `dtype`.

    `prepare` may change each GEMM's weights as they are read, before the next ones take memory.
    `mapped` is as for `open_tensors`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        prepare: Callable[[Linear], Linear] = lambda linear: linear,
        *,
        mapped: bool = False,
    ) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._dtype, self._device, self._prepare = dtype, device, prepare
        self._tensors = open_tensors(checkpoint, device, mapped=mapped)

    def model(self, embedding: torch.Tensor | None = None) -> Model:
        """The whole model, whose `layers` are read as they are iterated. It shares a given `embedding`."""
        config, embedding = self._config, self.embedding() if embedding is None else embedding
        gain = config.embedding_scale / config.stream_scale
        final_norm = self.norm(FINAL_NORM, config.stream_scale, config.logit_scale)
        return Model(
            num_layers=config.num_layers,
            embedding=embedding,
            layers=map(self.layer, range(config.num_layers)),
            final_norm=self._after_layer(config.num_layers - 1, final_norm),
            head=self._prepare(self._own_head(embedding) or Linear(HEAD, embedding)),
            embedding_gain=Rescale(gain) if gain != 1 else None,
            all_reduce=AllReduce() if self._checkpoint.shard else None,
            logit_cap=config.logit_cap,
        )

    def embedding(self) -> torch.Tensor:
        """A rank's rows are followed by zeros, which stand for the other ranks' tokens."""
        part = self._checkpoint.vocabulary_part(EMBEDDING)
        table = self._tensors.read(f"{part.name}.weight", part.shape, (part.rows,)).to(self._dtype)
        if self._checkpoint.shard is None:
            return table
        return torch.cat([table, table.new_zeros((ALIGNMENT - len(table) % ALIGNMENT, table.shape[1]))])

    def has_own_head(self) -> bool:
        """Whether the head is another matrix than the embedding, whatever config.json says."""
        return self._holds_head() and self._own_head(self.embedding()) is not None

    def constants(self, max_seq_len: int) -> dict[str, torch.Tensor]:
        """The tensors that the blocks' plugins read, by the names in their `state`."""
        rope_table = cache(lambda rope: torch.from_numpy(rope.table(max_seq_len)).to(self._device))
        constants: dict[str, torch.Tensor] = {}
        for index, layer in enumerate(self._config.layers):
            for spec in layer.blocks:
                constants |= BLOCKS[type(spec)].constants(spec, self._reader(index), rope_table)
        return constants

    def plugin_weights(self) -> dict[str, torch.Tensor]:
        """The weights that plugins read. No plan holds them, so a back end adds them to each step's state."""
        weights: dict[str, torch.Tensor] = {}
        for index in range(self._config.num_layers):
            weights |= self.plugin_weights_of(index)
        return weights

    def plugin_weights_of(self, index: int) -> dict[str, torch.Tensor]:
        weights: dict[str, torch.Tensor] = {}
        for spec in self._config.layers[index].blocks:
            weights |= BLOCKS[type(spec)].plugin_weights(spec, self._reader(index))
        return weights

    def _reader(self, index: int) -> LayerReader:
        if self._checkpoint.shard:
            require_alive()
        return LayerReader(self._checkpoint, self._tensors, index, self._dtype, self._device, self._prepare)

    def _holds_head(self) -> bool:
        return holds_matrix(self._tensors, HEAD)

    def _own_head(self, embedding: torch.Tensor) -> Linear | None:
        """As in `transformers`, a stored head that differs from the embedding overrules the tied flag."""
        tied = self._config.tied_embeddings
        if tied and not self._holds_head():
            return None
        if not self._holds_head():
            raise InputError(
                f"{self._checkpoint.folder}: the tensor {HEAD}.weight is missing from the checkpoint; "
                "if the head is meant to be the embedding, set tie_word_embeddings to true in config.json"
            )
        parts = [self._checkpoint.vocabulary_part(HEAD)]
        head = read_linear(self._checkpoint, self._tensors, HEAD, parts, self._dtype, biased=False)
        is_copy = tied and type(head) is Linear and torch.equal(head.weight, embedding[: head.width])
        return None if is_copy else head

    def layer(self, index: int) -> Layer:
        config, spec, reader = self._config, self._config.layers[index], self._reader(index)
        mixer, feed_forward = (BLOCKS[type(block)].read(block, reader) for block in spec.blocks[:2])
        first, second = (self.norm(reader.full_name(name), config.stream_scale, 1.0) for name in spec.norms)
        gain = config.residual_scale / config.stream_scale
        after = [self.norm(reader.full_name(name), 1.0, gain) for name in spec.output_norms or ()]
        third, fourth = after or (None, None)
        first, second = self._after_layer(index - 1, first) if index else first, feed_forward.fitted(second)
        extras, branch = self._extras(index), self._branch(spec.branch, reader) if spec.branch else None
        return Layer(first, cast(Mixer, mixer), second, feed_forward, third, fourth, extras, branch)

    def _branch(self, spec: BranchSpec, reader: LayerReader) -> Branch:
        block = BLOCKS[type(spec.block)].read(spec.block, reader)
        first, second = (self.norm(reader.full_name(name), 1.0, 1.0) for name in spec.output_norms)
        return Branch(
            block, self.norm(reader.full_name(spec.norm), self._config.stream_scale, 1.0), (first, second)
        )

    def _after_layer(self, index: int, norm: Norm) -> Norm:
        """The norm that follows a layer applies that layer's scalar."""
        if (name := self._config.layers[index].scalar) is None:
            return norm
        return replace(norm, sum_gain=self._reader(index).tensor(name, (1,)).item())

    def norm(self, name: str, divisor: float = 1.0, gain: float = 1.0) -> Norm:
        """A norm whose input comes divided by `divisor`, and whose output is multiplied by `gain`."""
        config = self._config
        weight = self._tensors.read(f"{name}.weight", (config.hidden_size,)).float() + config.norm_offset
        return Norm(name, weight * gain, config.norm_eps / divisor**2)

    def linear(self, name: str, num_inputs: int) -> Linear:
        """A matrix that no rank splits, from so many hidden states side by side to one."""
        part = Part.whole(name, self._config.hidden_size, num_inputs * self._config.hidden_size)
        return self._prepare(
            read_linear(self._checkpoint, self._tensors, name, [part], self._dtype, biased=False)
        )

    def _extras(self, index: int) -> tuple[Plugin, ...]:
        placed = [each for each in self._checkpoint.plugins if each.layer == index]
        plugins = tuple(PLUGINS[each.name](**each.fields) for each in placed)
        return at_true_scale(plugins, self._config.stream_scale / self._config.residual_scale, self._dtype)

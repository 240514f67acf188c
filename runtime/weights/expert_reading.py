"""Reading a layer's experts from a checkpoint, however it names, splits and quantizes them."""

from collections.abc import Sequence
from itertools import product
from typing import cast

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.experts import ROUTERS, SEPARATE, STACKED, ExpertsSpec
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.weights.block_linear import BlockLinear
from llmctl.runtime.weights.experts import Encoding, ExpertWeights
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.fp8_groups import block_counts
from llmctl.runtime.weights.fp8_linear import ChannelLinear, Fp8Linear
from llmctl.runtime.weights.int4 import Int4Linear
from llmctl.runtime.weights.linear import Linear
from llmctl.runtime.weights.nvfp4 import Nvfp4Linear
from llmctl.runtime.weights.reading import holds_matrix, read_linear
from llmctl.runtime.weights.tensors import Tensors


class ExpertReader:
    """Reads this rank's slice of each expert."""

    def __init__(self, checkpoint: Checkpoint, tensors: Tensors, layer: int, dtype: torch.dtype) -> None:
        self._checkpoint, self._tensors, self._dtype = checkpoint, tensors, dtype
        own, whole = (
            cast(ExpertsSpec, config.layers[layer].feed_forward)
            for config in (checkpoint.config, checkpoint.whole_config)
        )
        self._count, self._hidden, self._inner = whole.num_experts, whole.hidden_size, whole.intermediate_size
        self._share = checkpoint.share(own.intermediate_size, whole.intermediate_size)
        modules = [whole.module_in(layer), f"model.layers.{layer}.mlp"]
        routers = [pair for pair in product(modules, ROUTERS) if holds_matrix(tensors, ".".join(pair))]
        self._module, self._router = routers[0] if routers else (modules[0], ROUTERS[0])
        separate = [
            names for names in SEPARATE if holds_matrix(tensors, f"{self._module}.experts.0.{names[0]}")
        ]
        stacked = [names for names in STACKED if f"{self._module}.{names[0]}" in tensors]
        # Where nothing is found, reading the first spelling says what is missing.
        self._names, self._stacked = (
            (separate or SEPARATE)[0],
            stacked[0] if stacked and not separate else None,
        )

    def router(self) -> torch.Tensor:
        """A router that a checkpoint has quantized is widened again."""
        part = Part.whole(f"{self._module}.{self._router}", self._count, self._hidden)
        return self._read(part).dense(self._dtype)

    def encoding(self) -> Encoding:
        return Encoding.PLAIN if self._stacked else self._encoding(self._read(self._parts(0)[0]))

    def gate_up(self) -> ExpertWeights:
        if self._stacked:
            shape, share = (self._count, 2 * self._inner, self._hidden), self._share
            halves = share, slice(self._inner + share.start, self._inner + share.stop)
            parts = [self._read_stacked(self._stacked[0], shape, rows, slice(None)) for rows in halves]
            return ExpertWeights(Encoding.PLAIN, torch.stack(parts, dim=1))
        weights = self._stack([part for expert in range(self._count) for part in self._parts(expert)[:2]])
        if weights.input_scales is not None:  # A token is quantized once, so the largest scale serves all.
            weights.input_scales.fill_(weights.input_scales.max())
        return weights

    def down(self) -> ExpertWeights:
        if self._stacked:
            shape = (self._count, self._hidden, self._inner)
            weight = self._read_stacked(self._stacked[1], shape, slice(None), self._share)
            return ExpertWeights(Encoding.PLAIN, weight[:, None])
        return self._stack([self._parts(expert)[2] for expert in range(self._count)])

    def _parts(self, expert: int) -> tuple[Part, Part, Part]:
        gate, up, down = (f"{self._module}.experts.{expert}.{name}" for name in self._names)
        whole, shape = slice(0, self._hidden), (self._inner, self._hidden)
        return (
            Part(gate, shape, self._share, whole),
            Part(up, shape, self._share, whole),
            Part(down, shape[::-1], whole, self._share),
        )

    def _read(self, part: Part) -> Linear:
        return read_linear(self._checkpoint, self._tensors, part.name, [part], self._dtype, biased=False)

    def _encoding(self, linear: Linear) -> Encoding:
        if isinstance(linear, BlockLinear):
            return Encoding.FP8_BLOCKS
        if isinstance(linear, Fp8Linear):
            return Encoding.FP8 if linear.input_scale else Encoding.FP8_DYNAMIC
        if isinstance(linear, Nvfp4Linear):
            return Encoding.NVFP4
        if isinstance(linear, Int4Linear) and linear.order is None and linear.smoothing is None:
            return Encoding.INT4
        if type(linear) is not Linear:
            raise InputError(
                f"{self._checkpoint.folder}: the experts' kernels can't run {linear.name}, since its inputs "
                "are reordered or smoothed, or since a rank's share of them is no multiple of 32; "
                "use the model's FP8 checkpoint, or in the last case lower build.tensor_parallel_size"
            )
        return Encoding.PLAIN

    def _stack(self, parts: Sequence[Part]) -> ExpertWeights:
        """Each matrix is copied into place as it is read, so that no layer is held twice."""
        stacks: dict[str, torch.Tensor] = {}
        encoding, input_scales = self.encoding(), []
        for index, part in enumerate(parts):
            linear = self._read(part)
            if self._encoding(linear) != encoding:
                raise InputError(
                    f"{self._checkpoint.folder}: {part.name} is not quantized like the first expert of its "
                    "layer; quantize all of a layer's experts alike, or none of them"
                )
            for field, tensor in _fields(linear).items():
                if not index:
                    stacks[field] = tensor.new_empty((len(parts), *tensor.shape))
                stacks[field][index] = tensor
            input_scales.append(linear.input_scale)
        weights = ExpertWeights(
            encoding, **{key: each.unflatten(0, (self._count, -1)) for key, each in stacks.items()}
        )
        if encoding == Encoding.FP8:
            scales = torch.tensor(input_scales, dtype=torch.float32, device=weights.weight.device)
            return weights._replace(input_scales=scales.view(self._count, -1).amax(dim=1))
        if encoding == Encoding.FP8_DYNAMIC:
            blocks = *weights.weight.shape[:2], *block_counts(*weights.weight.shape[2:])
            return weights._replace(block_scales=stacks["scales"].new_ones(blocks))
        return weights

    def _read_stacked(self, name: str, shape: tuple[int, ...], rows: slice, columns: slice) -> torch.Tensor:
        name = f"{self._module}.{name}"
        tensor = self._tensors.read(name, shape, (slice(None), rows, columns))
        if tensor.dtype == FP8 or not tensor.is_floating_point():
            raise InputError(
                f"{self._checkpoint.folder}: {name} holds all experts in one quantized tensor, which is not "
                "supported; use a checkpoint that stores each expert by itself"
            )
        return tensor.to(self._dtype)


def _fields(linear: Linear) -> dict[str, torch.Tensor]:
    """One projection's entries in `ExpertWeights`."""
    if isinstance(linear, BlockLinear):
        return {"weight": linear.weight, "block_scales": linear.scales}
    if isinstance(linear, Nvfp4Linear):
        return {"weight": linear.weight, "scales": linear.scales, "groups": linear.groups}
    if isinstance(linear, Int4Linear):
        return {"weight": linear.weight, "groups": linear.groups_by_span()}
    if isinstance(linear, ChannelLinear):
        return {"weight": linear.weight, "scales": linear.scales}
    if isinstance(linear, Fp8Linear):
        scales = linear.weight.new_full((linear.width,), linear.weight_scale, dtype=torch.float32)
        return {"weight": linear.weight, "scales": scales}
    return {"weight": linear.weight}

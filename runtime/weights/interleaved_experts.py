"""Reading gpt-oss's experts, whose gate and up alternate along the outputs of one tensor for all experts.

Unquantized, and in ModelOpt's FP8, that tensor is `[experts, in, out]`. MXFP4 has `[experts, out, ...]`.
"""

from typing import cast

import torch

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.blocks.experts import ExpertsSpec
from llmctl.runtime.checkpoint.folder import Checkpoint, Part
from llmctl.runtime.weights import mxfp4
from llmctl.runtime.weights.experts import Encoding, ExpertWeights
from llmctl.runtime.weights.fp8 import FP8
from llmctl.runtime.weights.reading import read_linear
from llmctl.runtime.weights.spans import RUN
from llmctl.runtime.weights.tensors import Tensors

ALL = slice(None)


class InterleavedExpertReader:
    """Reads this rank's slice of each expert."""

    def __init__(self, checkpoint: Checkpoint, tensors: Tensors, layer: int, dtype: torch.dtype) -> None:
        self._checkpoint, self._tensors, self._dtype = checkpoint, tensors, dtype
        spec = cast(ExpertsSpec, checkpoint.whole_config.layers[layer].feed_forward)
        self._count, self._hidden, self._inner = spec.num_experts, spec.hidden_size, spec.intermediate_size
        self._module = f"model.layers.{layer}.mlp"
        self._gate_up, self._down = (f"{self._module}.experts.{name}_proj" for name in ("gate_up", "down"))

    def router(self) -> torch.Tensor:
        part = Part.whole(f"{self._module}.router", self._count, self._hidden)
        linear = read_linear(self._checkpoint, self._tensors, part.name, [part], self._dtype, biased=False)
        return linear.dense(self._dtype)

    def router_bias(self) -> torch.Tensor:
        return self._tensors.read(f"{self._module}.router.bias", (self._count,)).float()

    def encoding(self) -> Encoding:
        """A format may leave a layer's experts unquantized."""
        algo, name = self._checkpoint.algo, self._gate_up
        if algo == "mxfp4" and f"{name}_blocks" in self._tensors:
            return Encoding.MXFP4
        if algo == "fp8" and f"{name}_weight_scale" in self._tensors:
            return Encoding.FP8
        if f"{name}_blocks" in self._tensors and name not in self._tensors:
            raise self._error(f"{name} is in MXFP4, but config.json has no quantization_config that says so")
        return Encoding.PLAIN

    def gate_up(self) -> ExpertWeights:
        share = self._share()
        rows, columns = slice(2 * share.start, 2 * share.stop), slice(0, self._hidden)
        return self._read(Part(self._gate_up, (2 * self._inner, self._hidden), rows, columns), parts=2)

    def down(self) -> ExpertWeights:
        rows = slice(0, self._hidden)
        return self._read(Part(self._down, (self._hidden, self._inner), rows, self._share()), parts=1)

    def _share(self) -> slice:
        """Ranks take whole runs of MXFP4, so their shares may differ: four get 704 or 736 of 2,880."""
        shard, unit = self._checkpoint.shard, RUN if self.encoding() == Encoding.MXFP4 else 1
        if self._hidden % unit or self._inner % unit:
            raise self._error(f"MXFP4 needs a hidden_size and an intermediate_size that {RUN} divides")
        rank, size, units = *((shard.rank, shard.size) if shard else (0, 1)), self._inner // unit
        if size > units:
            raise self._error(f"its experts in MXFP4 allow a build.tensor_parallel_size of at most {units}")
        return slice(rank * units // size * unit, (rank + 1) * units // size * unit)

    def _read(self, part: Part, parts: int) -> ExpertWeights:
        def apart(tensor: torch.Tensor) -> torch.Tensor:
            """From `[experts, out * parts, ...]` to `[experts, parts, out, ...]`."""
            return tensor.unflatten(1, (-1, parts)).transpose(1, 2).contiguous()

        name, (width, depth), encoding = part.name, part.shape, self.encoding()
        bias = apart(self._tensors.read(f"{name}_bias", (self._count, width), (ALL, part.rows)).float())
        if part.columns.start:  # The ranks' outputs are added, so only the first has the bias.
            bias.zero_()
        if encoding == Encoding.MXFP4:
            words, scales, exponents = mxfp4.pack(*map(apart, self._read_mxfp4(part)))
            return ExpertWeights(encoding, words, scales, exponents=exponents, bias=bias)
        weight = self._tensors.read(name, (self._count, depth, width), (ALL, part.columns, part.rows))
        if (weight.dtype == FP8) != (encoding == Encoding.FP8) or not weight.is_floating_point():
            raise self._error(f"{name} is {weight.dtype}, which its scales and the config don't agree with")
        if encoding == Encoding.PLAIN:
            return ExpertWeights(encoding, apart(weight.mT).to(self._dtype), bias=bias)
        scales = torch.full_like(bias, self._tensors.scale(f"{name}_weight_scale"))
        input_scales = bias.new_full((self._count,), self._tensors.scale(f"{name}_input_scale"))
        return ExpertWeights(encoding, apart(weight.mT), scales, input_scales, bias=bias)

    def _read_mxfp4(self, part: Part) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes and their exponents."""
        shape = self._count, part.shape[0], part.shape[1] // RUN
        block = ALL, part.rows, slice(part.columns.start // RUN, part.columns.stop // RUN)
        codes = self._tensors.read(f"{part.name}_blocks", (*shape, RUN // 2), block)
        exponents = self._tensors.read(f"{part.name}_scales", shape, block)
        if codes.dtype != torch.uint8 or exponents.dtype != torch.uint8:
            raise self._error(f"{part.name}_blocks and its scales must be uint8")
        if exponents.max() == 0xFF:
            raise self._error(f"{part.name}_scales holds NaN; the checkpoint is damaged")
        return codes, exponents

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._checkpoint.folder}: {problem}")

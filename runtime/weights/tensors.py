"""Where a checkpoint's tensors come from: safetensors files, or a seed."""

import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.inventory import EMBEDDING
from llmctl.runtime.checkpoint.module_patterns import QUANTIZED
from llmctl.runtime.checkpoint.weight_files import StoredTensor
from llmctl.runtime.host.integers import cdiv
from llmctl.runtime.weights.fp8 import FP8_MAX, quantize


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], block: tuple[slice, ...] = ()) -> torch.Tensor:
        """The tensor of this name and shape, or a block of it, in its stored type, on the device."""

    def scale(self, name: str) -> float: ...

    def kept_open(self) -> AbstractContextManager[None]:
        """For reading many small tensors: opening a file for each would parse its header each time."""


def open_tensors(checkpoint: Checkpoint, device: torch.device, *, mapped: bool = False) -> Tensors:
    """With `mapped`, a tensor on the CPU may be a view of its file instead of a copy.

    That takes no memory of its own, but it changes when the file is overwritten. So it is for short work
    on llmctl's own files, and never for a model that serves.
    """
    if checkpoint.random_seed is None:
        return StoredTensors(checkpoint, device, mapped)
    return RandomTensors(checkpoint, checkpoint.random_seed, device)


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, mapped: bool) -> None:
        self._folder, self._device, self._mapped = checkpoint.folder, device, mapped
        self._stored = checkpoint.tensors()
        self._kept: dict[Path, Any] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def _open(self, path: Path) -> AbstractContextManager[Any]:
        """Usually for one tensor, so that a file's pages are let go together with the tensor."""
        if self._kept is None:
            return safe_open(path, "pt")
        if path not in self._kept:
            self._kept[path] = safe_open(path, "pt")
        return nullcontext(self._kept[path])

    def read(self, name: str, shape: tuple[int, ...], block: tuple[slice, ...] = ()) -> torch.Tensor:
        path, stored_name = self._find(name)
        with self._open(path) as file:
            stored = file.get_slice(stored_name)
            if (found := tuple(stored.get_shape())) != shape:
                raise InputError(f"{path}: {name} has shape {found}, but config.json implies {shape}")
            view = stored[block] if block else file.get_tensor(stored_name)
            tensor = view.contiguous().to(self._device, copy=view.is_contiguous() and not self._mapped)
        if not _all_finite(tensor):
            raise InputError(f"{path}: {name} holds NaN or infinity; the checkpoint is damaged")
        return tensor

    def scale(self, name: str) -> float:
        path, stored_name = self._find(name)
        with self._open(path) as file:
            tensor = file.get_tensor(stored_name)
        if tensor.numel() != 1 or not 0 < tensor.item() < float("inf"):
            raise InputError(f"{path}: {name} must be one positive number for the whole tensor")
        return tensor.item()

    def _find(self, name: str) -> StoredTensor:
        if name in self._stored:
            return self._stored[name]
        problem = f"{self._folder}: the tensor {name} is missing from the checkpoint"
        if longer := next((each for each in self._stored if each.endswith(f".{name}")), None):
            prefix = longer.removesuffix(name)
            problem += (
                f", whose names are under the prefix {prefix!r}; save the model itself, not its wrapper"
            )
        raise InputError(problem)


def _all_finite(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        # The two NaNs, 0x7F and 0xFF, are the largest signed and the largest unsigned byte.
        return bool(tensor.view(torch.int8).max() < 0x7F) and bool(tensor.view(torch.uint8).max() < 0xFF)
    return not tensor.is_floating_point() or all(extreme.isfinite() for extreme in tensor.aminmax())


class RandomTensors:
    """Normal weights that are the same on every device, and are made at the speed of a copy.

    Each tensor repeats one pool of draws from an offset of its own. The pool's length is prime, so
    no two rows of a matrix start at the same draw. Quantized weights are in ModelOpt's format,
    FP8 in blocks, or MXFP4.
    """

    POOL = 4_194_301
    STD = 0.02
    WEIGHT_SCALE = 5 * STD / FP8_MAX
    ACTIVATION_SCALE = 32 / FP8_MAX
    INT4_SCALE = 3 * STD / 7
    NVFP4_SCALE = STD / 3
    MXFP4_EXPONENT = 120
    """Under 2 ** (120 - 127), evenly drawn codes have about the deviation `STD`."""
    NEAR_ONE = re.compile(r"(norm(_\d)?\.weight|scale|layer_scalar)$")
    QUANTIZED = QUANTIZED

    def __init__(self, checkpoint: Checkpoint, seed: int, device: torch.device) -> None:
        self._storage, self._tied = checkpoint.storage, checkpoint.config.tied_embeddings
        self._spread, self._embedding_gain = 0.2 * checkpoint.unequal_scales, checkpoint.embedding_gain
        draws = torch.randn(self.POOL, generator=torch.Generator().manual_seed(seed)) * self.STD
        self._pools = {algo: self._encoded(draws, algo).to(device) for algo in {"none", *checkpoint.algos}}

    def _encoded(self, draws: torch.Tensor, algo: str) -> torch.Tensor:
        if algo == "int4_awq":
            codes = (draws / self.INT4_SCALE).round().clamp(-7, 7).to(torch.int8).view(torch.uint8)
            return codes & 15 | codes.flip(0) << 4
        if algo in ("mxfp4", "nvfp4"):
            return draws.view(torch.uint8)[1::4].contiguous()  # From the middle of each mantissa.
        return quantize(draws, self.WEIGHT_SCALE) if algo == "fp8" else draws.bfloat16()

    def __contains__(self, name: str) -> bool:
        if name.endswith("pre_quant_scale"):  # `quantize` folds the others into what precedes them.
            return (
                name.endswith("o_proj.pre_quant_scale")
                and self._algo_of(name.rpartition(".")[0]) == "int4_awq"
            )
        if name.endswith(("weight_scale", "weight_scale_inv")):
            return self._algo_of(name) != "none"
        return not name.startswith("lm_head") or (name == "lm_head.weight" and not self._tied)

    def read(self, name: str, shape: tuple[int, ...], block: tuple[slice, ...] = ()) -> torch.Tensor:
        if name.endswith("_proj_scales"):
            return self._pools["mxfp4"].new_full(shape, self.MXFP4_EXPONENT)[block]
        is_scale, algo = name.endswith(("weight_scale", "weight_scale_inv")), self._algo_of(name)
        pool = self._pools["none" if is_scale else algo]
        size, start = torch.Size(shape).numel(), zlib.crc32(name.encode()) % self.POOL
        laps = cdiv(start + size, self.POOL)
        values = pool.expand(laps, -1).reshape(-1)[start : start + size].view(shape)[block].contiguous()
        if is_scale and algo == "nvfp4":
            return quantize(8 * values + 1, 1.0)
        if is_scale:
            return (
                (values + 1).float() * self.WEIGHT_SCALE if algo == "fp8" else (values + 1) * self.INT4_SCALE
            )
        if name.endswith("conv1d.weight"):  # With so few taps, smaller ones would silence the layer.
            return values * (0.5 / self.STD)
        if name == f"{EMBEDDING}.weight":
            return values * self._embedding_gain
        return values + 1 if self.NEAR_ONE.search(name) else values.clone()

    def _algo_of(self, name: str) -> str:
        """Of a module, its weights or their scales."""
        module = re.sub(r"(\.weight|_blocks|[._]weight_scale(_inv)?)$", "", name)
        scheme = self._storage and self._storage.of(module)
        return scheme.algo if scheme else "none"

    def scale(self, name: str) -> float:
        if name.endswith("weight_scale_2"):
            return self.NVFP4_SCALE
        usual = self.WEIGHT_SCALE if name.endswith("weight_scale") else self.ACTIVATION_SCALE
        return usual * (1 + self._spread * (zlib.crc32(name.encode()) / 2**31 - 1))

    def kept_open(self) -> AbstractContextManager[None]:
        return nullcontext()

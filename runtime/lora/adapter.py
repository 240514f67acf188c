"""An adapter in host memory, checked against the model."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property

import torch
from safetensors import SafetensorError
from safetensors.torch import load

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.peft_config import WEIGHTS, PeftConfig
from llmctl.runtime.checkpoint.weight_files import name_in_model
from llmctl.runtime.lora.rescaling import rescaling_factors

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OF_EXPERTS = re.compile(r"\.(block_sparse_moe|experts|router|mlp\.(gate|shared_expert_gate))\.")

Factors = tuple[torch.Tensor, torch.Tensor, float]
"""A `[rank, in]`, B `[out, rank]`, and the scaling: the output gains `x @ A.T @ B.T * scaling`."""


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    """Of all that it computes. Names and ids never decide what is cached for it."""
    factors: dict[str, Factors] = field(repr=False)
    """By the projection's name in the checkpoint."""

    @cached_property
    def rank(self) -> int:
        return max(len(a) for a, _, _ in self.factors.values())

    @cached_property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b, _ in self.factors.values())


def projections(checkpoint: Checkpoint) -> dict[str, tuple[int, int]]:
    """The `[out, in]` shape of everything that an adapter may change."""
    return {
        part.name: part.shape
        for index, layer in enumerate(checkpoint.config.layers)
        for key, gemm in layer.gemms.items()
        if gemm.adaptable
        for part in checkpoint.parts(index, key)
    }


def read_adapter(config: PeftConfig, checkpoint: Checkpoint) -> Adapter:
    file, shapes = config.folder / WEIGHTS, projections(checkpoint)
    try:
        data = file.read_bytes()
        tensors = load(data)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} can't be read ({error}); if it is in Git, run `git lfs pull`") from None
    if name := next(filter(_OF_EXPERTS.search, tensors), None):
        raise InputError(
            f"{file}: {name} adapts experts or their router, which is not supported, only attention and "
            "dense MLPs; merge the adapter into the model with PEFT's merge_and_unload"
        )
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    stored_as: dict[str, str] = {}
    for name, tensor in tensors.items():
        match = _FACTOR.fullmatch(name)
        module = checkpoint.config.own_name(name_in_model(match[1])) if match else None
        if not match or not module or not re.fullmatch(r"model\.layers\.\d+\..+", module):
            raise InputError(
                f"{file}: {name} can't be applied, only LoRA on the layers' projections; "
                "merge the adapter into the model with PEFT's merge_and_unload"
            )
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise InputError(f"{file}: {name} holds NaN, infinity or integers; the adapter is damaged")
        pairs.setdefault(module, {})[match[2]], stored_as[module] = tensor, match[1]

    def misfit(reason: str) -> InputError:
        base = config.values.get("base_model_name_or_path") or "unnamed"
        return InputError(f"{config.folder} is an adapter for another model ({base}): {reason}")

    factors: dict[str, Factors] = {}
    for name, pair in sorted(pairs.items()):
        a, b = pair.get("A"), pair.get("B")
        if a is None or b is None or a.dim() != 2 or b.dim() != 2 or not 0 < len(a) == b.shape[1]:
            raise InputError(f"{file}: {name} lacks a matching lora_A and lora_B; the adapter is damaged")
        if name not in shapes:
            raise misfit(f"this one has no {name}")
        if (shape := (len(b), a.shape[1])) != shapes[name]:
            raise misfit(f"its {name} has shape {shape}, and this model's {shapes[name]}")
        inputs, outputs = rescaling_factors(checkpoint, name)
        a, b = a if inputs is None else a / inputs, b if outputs is None else b * outputs[:, None]
        factors[name] = a, b, config.scaling(stored_as[name], len(a))
    if not factors:
        raise InputError(f"{file} holds no tensors")
    adapted = {name.split(".", 3)[3] for name in factors} if config.covers_every_layer else set()
    if lacking := [name for name in shapes if name.split(".", 3)[3] in adapted and name not in factors]:
        raise misfit(f"it has no {lacking[0]}")
    digest = hashlib.sha256(data)
    digest.update(repr([scaling for _, _, scaling in factors.values()]).encode())
    return Adapter(digest.digest(), factors)


def random_adapter(checkpoint: Checkpoint, rank: int, seed: int) -> Adapter:
    """An adapter on every projection, for speed tests. Its factors are windows on one run of draws."""
    shapes = projections(checkpoint)
    longest = rank * max(max(shape) for shape in shapes.values())
    draws = torch.randn(longest + 2 * len(shapes), generator=torch.Generator().manual_seed(seed))
    draws = (draws * 0.02).bfloat16()
    factors = {
        name: (
            draws[2 * at :][: rank * depth].view(rank, -1),
            draws[2 * at + 1 :][: rank * width].view(-1, rank),
            1.0,
        )
        for at, (name, (width, depth)) in enumerate(shapes.items())
    }
    return Adapter(hashlib.sha256(f"random {rank} {seed}".encode()).digest(), factors)

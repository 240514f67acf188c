"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.keys import size, warn_once

Parameters = Mapping[str, Any]
Scaled = tuple[np.ndarray, float]
ORIGINAL = "original_max_position_embeddings"


def _llama3(frequencies: np.ndarray, p: Parameters) -> Scaled:
    turns = p[ORIGINAL] * frequencies / (2 * math.pi)
    kept = np.clip((turns - p["low_freq_factor"]) / (p["high_freq_factor"] - p["low_freq_factor"]), 0, 1)
    return frequencies * (kept + (1 - kept) / p["factor"]), 1.0


def _yarn(frequencies: np.ndarray, p: Parameters) -> Scaled:
    half, context = len(frequencies), p[ORIGINAL]
    factor = p.get("factor") or p["max_position_embeddings"] / context

    def pair_that_turns(turns: float) -> float:
        return half * math.log(context / (2 * math.pi * turns)) / math.log(p["rope_theta"])

    def gain(weight: float) -> float:
        return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))

    low, high = pair_that_turns(p.get("beta_fast") or 32), pair_that_turns(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    stretched = np.clip((np.arange(half) - low) / ((high - low) or 1e-3), 0, 1)
    magnitude = p.get("attention_factor")
    if magnitude is None:
        both = p.get("mscale") and p.get("mscale_all_dim")
        magnitude = gain(p["mscale"]) / gain(p["mscale_all_dim"]) if both else gain(1.0)
    return frequencies * (1 - stretched + stretched / factor), magnitude


def _proportional(frequencies: np.ndarray, p: Parameters) -> Scaled:
    """The pairs span the whole head, but only the fastest of them turn."""
    turning = np.arange(len(frequencies)) < int(p["partial_rotary_factor"] * len(frequencies))
    return frequencies * turning / (p.get("factor") or 1), 1.0


SCALINGS: dict[str, Callable[[np.ndarray, Parameters], Scaled]] = {
    "default": lambda frequencies, p: (frequencies, 1.0),
    "linear": lambda frequencies, p: (frequencies / p["factor"], 1.0),
    # Dynamic scaling starts beyond max_position_embeddings, which no sequence here may pass.
    "dynamic": lambda frequencies, p: (frequencies, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}


def parameters(config: Parameters) -> dict[str, Any]:
    """`rope_parameters`, or the older `rope_theta` and `rope_scaling`, as `transformers` reads them."""
    newer, longest = config.get("rope_parameters") or {}, size(config, "max_position_embeddings")
    p = {
        "rope_theta": config.get("rope_theta") or 10000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        ORIGINAL: longest,
        **(config.get("rope_scaling") or newer),
        "max_position_embeddings": longest,
    }
    if newer.get("rope_theta", p["rope_theta"]) != p["rope_theta"]:
        warn_once(
            f"config.json's rope_scaling replaces its rope_parameters, as in transformers, so rope_theta is "
            f"{p['rope_theta']} and not {newer['rope_theta']}; put the scaling into rope_parameters instead"
        )
    kind = p.get("rope_type") or p.get("type") or "default"
    return {**p, "rope_type": kind, ORIGINAL: config.get(ORIGINAL) or p[ORIGINAL]}


def context_length(config: Parameters, stretching: Container[str] = ("linear", "yarn", "llama3")) -> int:
    """How many positions the model has. People add a scaling and leave max_position_embeddings as it was."""
    p = parameters(config)
    stated, kind = p["max_position_embeddings"], p["rope_type"]
    # Llama 3.2's factor reaches further than the length that it was trained for and states.
    if kind not in stretching or (kind == "llama3" and stated > p[ORIGINAL]):
        return stated
    return max(stated, int(p[ORIGINAL] * (p.get("factor") or 1)))


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float

    @classmethod
    def from_config(cls, config: Parameters, head_dim: int, *, partial: bool = False) -> "Rope":
        """`partial` is for the families that rotate only `partial_rotary_factor` of each head."""
        p = parameters(config)
        kind = p["rope_type"]
        if nested := [key for key, value in p.items() if isinstance(value, dict)]:
            raise InputError(
                f"rope_parameters has an entry for {nested[0]}, but this model has just one RoPE"
            )
        if kind not in SCALINGS:
            raise InputError(f"RoPE scaling {kind!r} is not supported; llmctl has {', '.join(SCALINGS)}")
        for key, value in (("rope_theta", p["rope_theta"]), ("factor", p.get("factor"))):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"RoPE's {key} must be a positive number, not {value!r}")
        share = p["partial_rotary_factor"]
        if kind == "proportional" and 0 <= share <= 1:
            share = 1
        if share != 1 and not partial:
            raise InputError("partial_rotary_factor is not supported in a family that rotates whole heads")
        if not 0 < (width := int(head_dim * share)) <= head_dim or width % 2:
            raise InputError(
                f"partial_rotary_factor is {share}, which leaves no whole pairs of {head_dim} values"
            )
        frequencies, magnitude = SCALINGS[kind](p["rope_theta"] ** -(np.arange(0, width, 2) / width), p)
        return cls(tuple(frequencies.tolist()), magnitude)

    def table(self, length: int) -> np.ndarray:
        """Float32 `[length, rotated values]`: for each position the cosines, then the sines."""
        # Models are trained on angles rounded to float32.
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, dtype=np.float32))
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.magnitude)

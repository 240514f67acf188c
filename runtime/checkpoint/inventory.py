"""Checking the names of a checkpoint's tensors against its config, so that none is silently passed over."""

import json
import re
from collections.abc import Mapping

from llmctl.runtime.checkpoint import kv_scales
from llmctl.runtime.checkpoint.blocks.base import LayerSpec
from llmctl.runtime.checkpoint.cache_specs import PagedKV
from llmctl.runtime.checkpoint.config import ModelConfig
from llmctl.runtime.checkpoint.formats.base import Storage
from llmctl.runtime.checkpoint.weight_files import StoredTensor

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"

_IN_LAYER = re.compile(r"model\.layers\.(0|[1-9]\d{0,8})\.(.+)")
_HARMLESS = re.compile(
    # Buffers that follow from the config, and that older versions of transformers saved.
    r"(^|\.)(rotary_emb\w*\.(\w*inv_freq|cos_cached|sin_cached)|position_ids|causal_mask|embed_scale)$"
    # Training state, and the scales with which some engines round queries and attention weights.
    r"|\._extra_state$|\.self_attn\.(attn\.)?(q_scale|prob_scale|prob_output_scale)$"
    # Further heads, on which the next token's logits don't depend.
    r"|^(model\.)?(v_head|value_head|score|mtp|medusa_head)\."
)
_OF_A_FORMAT = re.compile(r"weight(_\w+)?|q(weight|zeros)|g_idx|\w*(scales?|zero_point)")
"""What a projection may store besides a bias. The format's reader decides which of these it needs."""
_NOT_OF_FLOATS = re.compile(r"\w*zero_point|pre_quant_scale")


def unread_tensor(
    config: ModelConfig, storage: Storage | None, tensors: Mapping[str, StoredTensor]
) -> str | None:
    """What is wrong, if some tensor that the model has no place for could change its output."""
    unread = [name for name in tensors if not _has_place(config, storage, name)]
    # GPTQ saves a bias of zeros for every projection, and symmetric formats may save their zero points.
    unread = [name for name in unread if not (name.endswith(("bias", "point")) and _is_zero(tensors[name]))]
    if not unread:
        return None
    name, count = unread[0], config.num_layers
    found = tensors[name].name + (f" (and {len(unread) - 1} more)" if unread[1:] else "")
    if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) >= count:
        return f"it holds {found}, but config.json's num_hidden_layers is {count}; correct one or the other"
    if name.endswith(".bias"):
        return (
            f"it holds {found}, but by config.json the model has no such bias; "
            "set attention_bias or mlp_bias there if the family has them, or remove the tensor"
        )
    if ".lora_" in name or ".base_layer." in name:
        return f"it holds {found}, so it was saved with an adapter in it; use PEFT's merge_and_unload first"
    return (
        f"it holds {found}, for which {config.architecture} has no place; "
        "correct config.json, or remove the tensor if the model does not need it"
    )


def missing_kv_scales(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> list[int]:
    """The attention layers that lack a scale for their keys or their values."""
    return [
        index
        for index, spec in enumerate(config.cache_specs)
        if isinstance(spec, PagedKV)
        and not all(kv_scales.find_kv_scale(tensors, index, kind) for kind in "kv")
    ]


def _has_place(config: ModelConfig, storage: Storage | None, name: str) -> bool:
    module, _, suffix = name.rpartition(".")
    of_matrix = _of_matrix(storage, suffix)
    if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < config.num_layers:
        placed = _in_layer(config.layers[int(match[1])], match[2], of_matrix)
    else:
        placed = name in (f"{EMBEDDING}.weight", f"{FINAL_NORM}.weight") or (module == HEAD and of_matrix)
    return placed or bool(_HARMLESS.search(name))


def _of_matrix(storage: Storage | None, suffix: str) -> bool:
    if storage and suffix in storage.OWN_TENSORS:
        return True
    if storage and set(storage.algo.split("+")) <= {"fp8", "nvfp4"} and _NOT_OF_FLOATS.fullmatch(suffix):
        return False
    return bool(_OF_A_FORMAT.fullmatch(suffix))


def _in_layer(layer: LayerSpec, name: str, of_matrix: bool) -> bool:
    module, _, suffix = name.rpartition(".")
    if any(block.owns(name) or (of_matrix and block.owns(module)) for block in layer.blocks):
        return True
    if suffix == "bias":
        return any(gemm.biased and module in gemm.widths for gemm in layer.gemms.values())
    if suffix == "weight":
        return module in layer.all_norms
    return name in (*kv_scales.NAMES, layer.scalar)


def _is_zero(tensor: StoredTensor) -> bool:
    """By its bytes, since without torch there is no type for bfloat16."""
    with tensor.file.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[tensor.name]["data_offsets"]
        file.seek(start, 1)
        return file.read(end - start).count(0) == end - start

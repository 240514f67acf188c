"""The states in which saving a model, often more than once, leaves its folder."""

import json

from safetensors.torch import load_file, save_file

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def set_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **keys}))


def other_weights(folder):
    return {name: tensor.flip(0) for name, tensor in load_file(folder / SINGLE).items()}


def write_shards(folder, tensors, index=INDEX):
    files = {name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def renamed(folder, rename):
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(tensors, folder / SINGLE)


def stale_index(folder):
    (folder / INDEX).write_text('{"metadata": {}, "weight_map": {"lm_head.weight": "gone.safetensors"}}')


def named_file(folder):
    (folder / "best").mkdir()
    save_file(other_weights(folder), folder / "best" / "weights.safetensors")
    set_config(folder, transformers_weights="best/weights.safetensors")


def named_index(folder):
    write_shards(folder, other_weights(folder), "best.safetensors.index.json")
    set_config(folder, transformers_weights="best.safetensors.index.json")


def tensors_in_two_shards(folder):
    """The index sends half of the names to the first shard, but the second holds other values for them."""
    tensors = other_weights(folder)
    write_shards(folder, tensors)
    (folder / SINGLE).replace(folder / "model-00002-of-00002.safetensors")


SAVES = {
    "shards beside a single file": lambda folder: write_shards(folder, other_weights(folder)),
    "a stale index": stale_index,
    "a file that the config names": named_file,
    "an index that the config names": named_index,
    "tensors in two shards": tensors_in_two_shards,
    "names without model.": lambda folder: renamed(folder, lambda name: name.removeprefix("model.")),
    "names with model. twice": lambda folder: renamed(folder, lambda name: f"model.{name}"),
}
"""`transformers` loads each of these."""

WRAPPED = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "data parallel and compiled": lambda name: f"module._orig_mod.{name}",
    "compiled by layer": lambda name: name.replace("layers.1.", "layers.1._orig_mod."),
}
"""`transformers` takes these for missing weights, and draws random ones."""

"""Which files hold a folder's weights and what their names mean, against `transformers`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmctl import InputError, load_recipe, quant
from llmctl.builder import build_engine
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.weight_files import RESCALING_FILE
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.lora.rescaling import rescaling_factors
from llmctl.runtime.weights.tensors import open_tensors
from tests.engine_cases import PROMPTS, recipe_for, setup_for
from tests.folder_cases import INDEX, SAVES, SINGLE, WRAPPED, other_weights, renamed, set_config, write_shards
from tests.format_cases import our_logits, reference_logits, tiny_awq, tiny_compressed
from tests.tiny_models import reference_model


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def torch_engine(folder, output):
    return build_engine(recipe_for(folder, backend="torch"), folder, output)


@pytest.mark.parametrize("save", SAVES)
def test_a_folder_and_its_copies_give_the_logits_of_transformers(save, folder, tmp_path):
    SAVES[save](folder)
    expected = reference_logits(reference_model(folder))
    engine = torch_engine(folder, tmp_path / "engine")
    copy = quant.quantize(load_recipe(values={"model": folder}), tmp_path / "copy")
    for each in (folder, engine.checkpoint.folder, copy.folder):
        assert logit_error(our_logits(each), expected) < 1e-5
    assert torch.equal(reference_logits(reference_model(copy.folder)), expected)


def test_files_left_behind_are_warned_of_and_are_no_part_of_the_key(folder, caplog):
    def key():
        return quant.checkpoint_key(load_recipe(values={"model": folder}), folder)

    before = key()
    write_shards(folder, other_weights(folder))
    assert key() == before
    assert caplog.text.count("holds both model.safetensors and an index") == 1
    (folder / SINGLE).unlink()
    assert key() != before


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_names_under_a_training_wrapper_are_the_models(wrapper, folder, tiny_llama):
    renamed(folder, WRAPPED[wrapper])
    assert torch.equal(our_logits(folder), our_logits(tiny_llama))


def test_another_prefix_and_a_name_stored_twice_are_refused(folder):
    renamed(folder, lambda name: f"policy.{name}")
    with pytest.raises(InputError, match=r"policy\."):
        our_logits(folder)
    save_file({"model.norm.weight": torch.ones(64), "norm.weight": torch.ones(64)}, folder / SINGLE)
    with pytest.raises(InputError, match=r"both model\.norm\.weight and norm\.weight"):
        our_logits(folder)


@pytest.mark.parametrize(
    ("named", "said"),
    [
        ("gone.safetensors", "no such file, though config.json's transformers_weights"),
        ("../model/model.safetensors", "inside that folder"),
        ("pytorch_model.bin", "must name a safetensors file"),
        (7, "transformers_weights is 7"),
    ],
)
def test_a_config_that_names_unusable_weights_is_refused(named, said, folder):
    set_config(folder, transformers_weights=named)
    with pytest.raises(InputError, match=said):
        hub.fetch_model(str(folder))


@pytest.mark.parametrize("shards", [None, [], {"a": 3}, {"a": "../x.safetensors"}, {"a": "gone.safetensors"}])
def test_an_unusable_index_is_refused(shards, folder):
    (folder / SINGLE).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(InputError, match=INDEX):
        hub.fetch_model(str(folder))


def test_an_adapter_is_refused_beside_its_base_and_alone(folder):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    with pytest.raises(InputError, match=r"adapter_config\.json\) beside the model's weights"):
        hub.fetch_model(str(folder))
    assert hub.fetch_model(str(folder), weights=False) == folder
    (folder / "config.json").unlink()
    with pytest.raises(InputError, match="is an adapter; name owner/base as the model"):
        hub.fetch_model(str(folder))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", SINGLE, "x.py"])
@pytest.mark.parametrize("target", ["../../blobs/gone", None])
def test_a_dangling_link_is_named(name, target, folder):
    (folder / "README.md").symlink_to("no-part-of-the-model")
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(target or name)
    with pytest.raises(InputError, match=f"{name} is a link to {target or name}, which does not exist"):
        hub.model_files(hub.fetch_model(str(folder)))


def test_engines_whose_weights_were_chosen_by_the_index_alone_still_open(folder, tiny_llama, tmp_path):
    engine = torch_engine(folder, tmp_path / "engine")
    kept = engine.checkpoint.folder
    set_config(kept, transformers_weights="never-copied.safetensors")
    hub.copy_model_files(hub.model_files(kept), kept, tmp_path / "rebuilt")
    tensors = {name: tensor.clone() for name, tensor in load_file(kept / SINGLE).items()}
    save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, kept / "head.safetensors")
    save_file(tensors, kept / SINGLE)
    (kept / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": "head.safetensors", "x": SINGLE}}))
    for each in (kept, tmp_path / "rebuilt"):
        assert torch.equal(our_logits(each), our_logits(tiny_llama))


def zero_in_place(file):
    with file.open("r+b") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        stream.write(bytes(file.stat().st_size - stream.tell()))


@pytest.mark.parametrize("make", [lambda folder: folder, tiny_awq, tiny_compressed])
def test_overwriting_the_weights_does_not_change_a_loaded_model(make, folder):
    setup = setup_for(make(folder))
    backend = TorchBackend(setup)
    before = backend.forward(prompt_state(setup, PROMPTS)).clone()
    zero_in_place(folder / SINGLE)
    assert torch.equal(backend.forward(prompt_state(setup, PROMPTS)), before)


@pytest.mark.parametrize("block", [(), (slice(0, 8),)])
def test_only_a_reader_that_asks_gets_views_of_the_file(block, folder):
    own, mapped = (
        open_tensors(Checkpoint.open(folder), torch.device("cpu"), mapped=each).read(
            "lm_head.weight", (272, 64), block
        )
        for each in (False, True)
    )
    zero_in_place(folder / SINGLE)
    assert own.any()
    assert not mapped.any()


def test_an_adapter_that_arrives_later_gets_the_factors_of_the_loaded_weights(folder):
    save_file({"q.input": torch.full((4,), 2.0)}, folder / RESCALING_FILE)
    checkpoint = Checkpoint.open(folder)
    save_file({"q.input": torch.full((4,), 3.0)}, folder / RESCALING_FILE)
    inputs, outputs = rescaling_factors(checkpoint, "q")
    assert (inputs.tolist(), outputs) == ([2.0] * 4, None)

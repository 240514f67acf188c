"""The example of docs/plugins.md, read from that page."""

import re
import sys
from pathlib import Path

import pytest
import torch
import yaml

from llmctl.builder import build_engine, build_key
from llmctl.recipes.errors import InputError
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import Probes
from llmctl.runtime.plugins.base import PLUGINS
from llmctl.runtime.plugins.user import with_plugins
from llmctl.runtime.scheduler.request import SamplingParams
from tests.engine_cases import PROMPTS, recipe_for, setup_for
from tests.tiny_models import reference_greedy, reference_model

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
CODE, YAML = (re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1] for language in ("python", "yaml"))
BUILD = yaml.safe_load(YAML)["build"]


@pytest.fixture
def plugin_file(tmp_path, monkeypatch):
    path = tmp_path / "soft_cap.py"
    path.write_text(CODE)
    monkeypatch.setenv("LLMCTL_PLUGINS", str(path))
    yield path
    PLUGINS.pop("soft_cap", None)
    for name in [name for name in sys.modules if name.startswith("llmctl_plugin_")]:
        del sys.modules[name]


def capped_model(folder):
    model = reference_model(folder)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, inputs, output: 2.5 * torch.tanh(output / 2.5))
    return model


def test_the_example_is_built_and_runs_on_both_back_ends(plugin_file, tiny_llama, tmp_path, monkeypatch):
    stand_in = pytest.importorskip("tests.tensorrt_stand_in")
    recipe = recipe_for(tiny_llama, {**BUILD, "targets": ["sm89"]}, dtype="float32")
    engine, model = build_engine(recipe, tiny_llama, tmp_path / "engine"), capped_model(tiny_llama)
    assert len(list(engine.folder.glob("plans/*.plan"))) == 5

    executor = engine.start(recipe.model_copy(update={"backend": "torch"}))
    request = executor.submit(PROMPTS[0], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
    while executor.has_work:
        executor.step()
    assert request.outputs[0].token_ids == reference_greedy(model, PROMPTS[0], 8)
    assert request.outputs[0].token_ids != reference_greedy(reference_model(tiny_llama), PROMPTS[0], 8)

    setup = setup_for(executor.setup.checkpoint)
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch)
    expected = model(torch.tensor(PROMPTS[:1])).logits[0]
    torch.testing.assert_close(
        backend.forward(prompt_state(setup, PROMPTS[:1])), expected, atol=1e-4, rtol=1e-4
    )
    assert Probes.read(engine.folder / "plans" / "probes.safetensors").error_of(backend, setup) < 1e-4


def test_the_examples_kernel_matches_its_reference(plugin_file, tiny_llama):
    placed, _ = with_plugins(Checkpoint.open(tiny_llama), recipe_for("m", BUILD).build.plugins).plugins
    plugin = PLUGINS[placed.name](**placed.fields)
    x, out, expected = torch.linspace(-9, 9, 64)[None], torch.empty(1, 64), torch.empty(1, 64)
    plugin.reference(expected, x)
    plugin.kernel(out, x)
    torch.testing.assert_close(out, expected)


def test_editing_the_file_changes_the_key(plugin_file):
    keys = [build_key(recipe_for("m", build)) for build in (BUILD, {})]
    plugin_file.write_text(CODE.replace("tanh", "sin"))
    assert build_key(recipe_for("m", BUILD)) != keys[0]
    assert build_key(recipe_for("m")) == keys[1]


@pytest.mark.parametrize(
    ("use", "code", "message"),
    [
        ({"name": "soft_cap", "fields": {"limit": 1, "in_place": 1}}, CODE, "do not suit.*in_place"),
        ({"name": "soft_cup"}, CODE, "no plugin is named 'soft_cup'.*LLMCTL_PLUGINS"),
        ({"layers": [2]}, CODE, "layer 2, but the last is 1"),
        ({"fields": {}}, CODE, "missing.*limit"),
        ({"fields": {"limit": 1, "limits": 2}}, CODE, "unexpected.*limits"),
        ({}, CODE.replace("limit: float", "limit: int"), "can't take 2.5"),
        ({}, CODE + "\nimport nothing_of_the_kind", "soft_cap.py.*does not load: ModuleNotFoundError"),
        ({}, CODE + "\n    def output(self, width, dtype): return 1, dtype", "changes its input's width"),
        ({}, None, "not a Python file"),
    ],
    ids=lambda value: "" if isinstance(value, str) else None,
)
def test_a_mistake_is_refused_before_building(use, code, message, plugin_file, tiny_llama, tmp_path):
    plugin_file.write_text(code) if code else plugin_file.unlink()
    with pytest.raises(InputError, match=message):
        build_engine(
            recipe_for("m", {"plugins": [BUILD["plugins"][0] | use]}), tiny_llama, tmp_path / "engine"
        )

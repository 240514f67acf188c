"""The example of docs/plugins.md, read from that page."""

import re
import sys
from pathlib import Path

import pytest
import torch
import yaml

from llmctl.builder import build_engine, build_key
from llmctl.recipes.errors import InputError
from llmctl.runtime.artifact.program import Program
from llmctl.runtime.backends.tensorrt.checks import Checks
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.engine.outdated import outdated
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import logit_error
from llmctl.runtime.plugins.base import PLUGINS
from llmctl.runtime.plugins.user import with_plugins
from llmctl.runtime.scheduler.params import SamplingParams
from tests.engine_cases import PROMPTS, recipe_for, setup_for, tiny_checkpoint
from tests.format_cases import rewrite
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
    checks = Checks.read(engine.folder / "plans" / "checks.safetensors", setup.device)
    assert (
        stand_in.farthest(setup, tmp_path, monkeypatch, *stand_in.record_segments(setup), checks).error < 1e-4
    )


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


def capped(folder, limit, dtype=torch.float32):
    uses = recipe_for("m", {"plugins": [{"name": "soft_cap", "fields": {"limit": limit}}]}).build.plugins
    return setup_for(with_plugins(Checkpoint.open(folder), uses), dtype)


@pytest.mark.parametrize(
    ("dtype", "gain", "limit", "tolerance"),
    [(torch.float32, 0, 0.5, 1e-4), (torch.float16, 6e4, 1e5, 0.01)],
    ids=["float32", "beyond the range of float16"],
)
def test_on_gemma_a_plugin_sees_true_values(
    dtype, gain, limit, tolerance, plugin_file, tmp_path, monkeypatch
):
    folder, norm = tiny_checkpoint(tmp_path / "model", "gemma3_text"), "post_feedforward_layernorm"
    rewrite(folder, lambda tensors: tensors[f"model.layers.1.{norm}.weight"].add_(gain))
    model, peaks = reference_model(folder), []

    def cap(module, inputs, output):
        peaks.append(output.abs().max())
        return limit * torch.tanh(output / limit)

    for layer in model.model.layers:
        getattr(layer, norm).register_forward_hook(cap)
    expected, setup = model(torch.tensor(PROMPTS[:1])).logits[0].detach(), capped(folder, limit, dtype)
    assert max(peaks) > limit
    assert logit_error(TorchBackend(setup).forward(prompt_state(setup, PROMPTS[:1])), expected) < tolerance
    assert "your plugins" in outdated(Program(max_rows=1, steps=[]), setup)

    stand_in = pytest.importorskip("tests.tensorrt_stand_in")
    backend, _ = stand_in.stand_in_backend(setup, tmp_path, monkeypatch)
    assert logit_error(backend.forward(prompt_state(setup, PROMPTS[:1])), expected) < tolerance


def test_a_subclass_does_not_replace_its_parent(plugin_file, tiny_llama):
    subclasses = "from llmctl.runtime.plugins.paged_attention import PagedAttention\n"
    subclasses += "class Traced(PagedAttention): pass\nclass Variant(SoftCap): pass\n"
    plugin_file.write_text(CODE + subclasses)
    capped(tiny_llama, 1.0)
    assert [PLUGINS[name].__name__ for name in ("paged_attention", "soft_cap")] == [
        "PagedAttention",
        "SoftCap",
    ]


@pytest.mark.parametrize("name", ["paged_attention", "lora", "all_reduce", "llmctl_rescale"])
def test_a_built_in_name_is_refused(name, plugin_file, tiny_llama):
    plugin_file.write_text(CODE.replace('"soft_cap"', repr(name)))
    with pytest.raises(InputError, match=f"'{name}' is the name of a built-in plugin"):
        capped(tiny_llama, 1.0)
    assert PLUGINS[name].__module__.startswith("llmctl.runtime.plugins.")

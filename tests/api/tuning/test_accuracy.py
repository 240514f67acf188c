"""Accuracy in the search. Speeds are those of a made-up GPU."""

import csv
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from safetensors.torch import load_file, save_file

from llmctl import LlmctlError, load_recipe
from llmctl.api.tuning.lab import MeasurementError
from llmctl.api.tuning.workbench import Workbench
from llmctl.bench.report_files import write_reports
from tests.api.tuning.machine_model import SHORT, ModelLab, run_tune
from tests.tiny_models import save_tiny_model


def test_accuracy_that_can_t_be_measured_stops_only_a_search_that_needs_it(tiny_llama, output):
    class TooSmall(ModelLab):
        def accuracy(self, recipe, texts, layers):
            raise MeasurementError("the weights do not fit")

    Path("r.yaml").write_text(f"model: {tiny_llama}\nbuild: {{max_batch_size: 2}}\n")
    Path("texts.txt").write_text("One.\nTwo.\n")
    assert run_tune(output, TooSmall(), SHORT, recipe="r.yaml", texts="texts.txt")["best"]
    with pytest.raises(LlmctlError, match=r"no setting could be measured:\n.*do not fit"):
        run_tune(output, TooSmall(), SHORT, recipe="r.yaml", texts="texts.txt", require=["perplexity<=9"])


def test_accuracy_can_be_the_goal(tiny_llama, output):
    class Scored(ModelLab):
        def accuracy(self, recipe, texts, layers):
            wanted = recipe.quantization
            loss = (
                {"none": 1, "fp8": 2, "int4_awq": 9}[wanted.algo] + (wanted.kv_cache == "fp8") / 2
                if wanted
                else 0
            )
            return {"kl_divergence": loss, "perplexity": 9}

    Path("r.yaml").write_text(f"model: {tiny_llama}\nbuild: {{max_batch_size: 4}}\n")
    Path("texts.txt").write_text("One.\nTwo.\n")
    goal = {"minimize": "kl_divergence", "require": ["tpot_ms.p99<=4"]}
    assert (
        run_tune(output, Scored(), SHORT, recipe="r.yaml", texts="texts.txt", **goal)["best"]["precision"]
        == "fp8"
    )


def test_a_planted_layer_that_fp8_ruins_is_found_and_left_out(output):
    """One of its channels is huge and unused, so a scale for the whole input rounds the others to zero."""
    file = save_tiny_model(Path("<b>model"), num_hidden_layers=6, initializer_range=0.1) / "model.safetensors"
    tensors = load_file(shutil.copy(file, "copy"))
    tensors["model.layers.2.mlp.up_proj.weight"][0] *= 1e6
    tensors["model.layers.2.mlp.down_proj.weight"][:, 0] = 0
    save_file(tensors, file, {"format": "pt"})
    Path("texts.txt").write_text(
        "\n".join(f"Story {n} goes on for a while, and {n * n} more." for n in range(8))
    )
    Path("own.txt").write_text("Other words to calibrate on, which go on for some 50 letters.\n" * 8)
    calibration = "{dataset: own.txt, samples: 4}"
    Path("r.yaml").write_text(f"model: ./<b>model\nquantization: {{calibration: {calibration}}}\n")
    report = run_tune(
        output,
        ModelLab(workbench=Workbench()),
        {**SHORT, "concurrency": 32},
        recipe="r.yaml",
        overrides=["quantization.kv_cache=none"],
        texts="texts.txt",
        require=["kl_divergence<=0.02"],
        sweep=["quantization.algo=none,fp8"],
    )
    tuned = load_recipe(output).quantization
    assert (tuned.algo, tuned.exclude_modules) == ("fp8", ["model.layers.2"])
    _, ruined, saved = report["precisions"]
    assert ruined["accuracy"]["kl_divergence"] > 0.02 >= saved["held_out_accuracy"]["kl_divergence"] > 0
    assert saved["held_out_accuracy"] != saved["accuracy"]

    write_reports(report, [Path(f"report.{kind}") for kind in ("json", "csv", "md", "xml", "html")])
    assert json.loads(Path("report.json").read_text())["best"]["status"] == "best"
    assert len(list(csv.DictReader(Path("report.csv").read_text().splitlines()))) == len(report["trials"])
    assert ElementTree.parse("report.xml").getroot().get("failures") == "0"
    page = Path("report.html").read_text()
    assert (page.count("<svg"), "<b>" in page) == (3, False)
    assert "fp8, but layer 2" in Path("report.md").read_text()

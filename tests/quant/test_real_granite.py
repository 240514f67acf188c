"""A real mixture of experts, calibrated in FP8. It takes about 10 minutes of one core, and 8 GB."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.heavy
def test_granite_in_fp8_has_the_perplexity_of_modelopts_simulation():
    """The two variables may name files of articles. Otherwise the text is this project's manual."""
    texts = [os.environ.get(f"LLMCTL_TEST_{use}", ROOT / "docs") for use in ("CALIBRATION", "EVALUATION")]
    options = ["--recipe", "granite-3.1-1b-fp8.yaml", "--calibration-samples", "16", "--samples", "16"]
    tool = [sys.executable, ROOT / "tools/modelopt_agreement.py", *texts, *options]
    result = json.loads(subprocess.run(tool, stdout=subprocess.PIPE, check=False).stdout)
    print(result)
    assert result["llmctl"] == pytest.approx(result["modelopt"], rel=0.015)
    assert result["llmctl"] < 1.1 * result["unquantized"]

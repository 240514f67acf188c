"""What calibration leaves behind, which an engine in the same process would lack for its KV cache."""

import subprocess
import sys

SCRIPT = """
import gc, pathlib, sys, torch
from llmctl import load_recipe
from llmctl.quant.checkpoints import quantize

wanted = {"algo": "fp8", "calibration": {"dataset": "self", "samples": 2, "max_seq_len": 16}}
quantize(load_recipe(values={"model": sys.argv[1], "quantization": wanted}), pathlib.Path(sys.argv[2]))
kept = [each for each in gc.get_objects() if type(each) is torch.nn.Parameter]
assert not kept, f"{len(kept)} parameters are still alive"
"""


def test_the_first_calibration_of_a_process_lets_go_of_its_model(tiny_llama, tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tiny_llama, tmp_path / "checkpoint"], check=True)

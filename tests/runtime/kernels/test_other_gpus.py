"""Every kernel compiles for the GPUs that we can't run, and fits their shared memory."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
KERNELS = {
    name
    for file in (ROOT / "runtime/kernels").glob("*.py")
    for name in re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE)
}
HOPPER_ONLY = {"tiled_linear_kernel", "lora_linear_kernel"}
HOPPER_ONLY |= {"streaming_gemm_kernel", "sum_shares_kernel", "block_gate_up_kernel", "block_down_kernel"}
TARGETS = ["sm75", "sm80", "sm86", "sm89", "sm100", "sm120"]


def compiled(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tools.other_gpus", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return set(result.stdout.split()) & KERNELS


@pytest.mark.parametrize("target", TARGETS)
def test_each_setting(target):
    """Float32 takes no tensor cores, so its settings are compiled for just one card with little room."""
    found = compiled(target, "--once", "--types", "auto", *["float32"] * (target == "sm86"))
    assert "prefill_attention_kernel" in found
    assert int(target[2:]) < 89 or found == KERNELS - HOPPER_ONLY


@pytest.mark.heavy
@pytest.mark.parametrize("target", TARGETS)
def test_each_setting_for_each_model_and_type(target):
    assert compiled(target, "--types", "float16", "float32", *["bfloat16"] * (target != "sm75"))


@pytest.mark.parametrize("once", [True, pytest.param(False, marks=pytest.mark.heavy)])
def test_the_gluon_kernels_compile_with_this_triton_and_fit_hopper(once):
    """Gluon is experimental, and its names change between releases."""
    script = f"""
from tools.other_gpus import variants
names = {{"streaming_gemm", "few_rows_gemm", "many_rows_gemm", "hopper_prefill", "hopper_decode_attention"}}
found = list(variants(90, ["auto"], once={once}, gluon_only=True))
assert {{each.kernel.removesuffix("_kernel") for each in found}} == names, found
assert all(0 < each.shared <= 232_448 for each in found), found
"""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)

"""Compiling kernels ahead of their launch, for a GPU that is only claimed."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SCRIPT = """
import threading, types, pytest, torch, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from llmctl.runtime.kernels.launching import compile_ahead, launch

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
))
compiled = []
triton.knobs.compilation.listener = lambda **_: compiled.append(threading.current_thread())

@triton.jit
def fill(x, SIZE: tl.constexpr):
    tl.store(x + tl.arange(0, SIZE), 1.0)

def run(*sizes):
    for size in sizes:
        launch(fill, (1,))(torch.zeros(64), size)
    return len(sizes)

with pytest.raises(triton.CompilationError):
    compile_ahead(lambda: run(3))
assert compile_ahead(lambda: run(16, 32, 16)) == 3
fill.warmup(torch.zeros(64), 32, grid=(1,))
compile_ahead(lambda: run(32))
assert len(compiled) == 2 and threading.main_thread() not in compiled
"""


def test_each_variant_is_compiled_once_and_a_failure_leaves_nothing_behind(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, script], cwd=ROOT, env=environment, check=True)


def test_no_kernel_is_launched_directly():
    """It would run on the unwritten outputs of those that were only compiled."""
    files = list((ROOT / "runtime/kernels").rglob("*.py"))
    assert files
    assert not [file.name for file in files if re.search(r"\w_kernel\[", file.read_text())]

"""Compiling ahead for a GPU that is not there, in a process without Triton's interpreter."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, threading, torch, triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from llmctl.runtime.kernels.precompile import precompile
from llmctl.runtime.kernels.sampling import peaks_kernel

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=int, get_current_stream=int
))
events, options = [], {"CHAINED": True, "launch_pdl": True, "num_warps": 2}
triton.knobs.compilation.listener = lambda cache_hit, **_: events.append(
    ["hit" if cache_hit else "miss", threading.current_thread() is threading.main_thread()]
)

def work():
    notes = torch.ones(1).int().new_empty(260)
    for _ in range(2):
        peaks_kernel[1, 1](notes, torch.zeros(64), 64, 64, **options)
    events.insert(0, notes.any().item())

for _ in range(2):
    precompile(work, "some model", torch.device("cpu"))
peaks_kernel.warmup(torch.int32, torch.float32, 64, 64, grid=(1, 1), **options)
print(json.dumps(events))
"""


def test_one_dry_run_compiles_on_a_thread_what_the_real_launch_then_finds(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True, check=False
    )
    assert not done.returncode, done.stderr
    assert json.loads(done.stdout) == [False, ["miss", False], ["hit", True]]

"""Seconds from process start to the first token of the 8B shape: with nothing cached, then again.

python -m tools.startup
"""

import os
import subprocess
import tempfile
import time

COMMAND = ["llmctl", "run", "--recipe", "llama-3.1-8b-fp8-random.yaml", "--input", "-", "--max-tokens", "1"]


def seconds_to_first_token(caches: str) -> float:
    places = {name: f"{caches}/{name}" for name in ("LLMCTL_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    start = time.perf_counter()
    with subprocess.Popen(
        COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | places
    ) as run:
        run.stdin.write(b'{"input_ids": [1, 2, 3, 4]}\n')
        run.stdin.close()
        if not run.stdout.read(1):
            raise SystemExit("llmctl printed no token")
        seconds = time.perf_counter() - start
        run.stdout.read()
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        for state in ("nothing cached", "kernels compiled"):
            print(f"{state}: {seconds_to_first_token(caches):.1f} s", flush=True)

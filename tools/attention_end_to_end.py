"""Time a few layers of a model through `LLM`, with attention's shipped settings and with its candidates.

    python -m tools.attention_end_to_end CONFIG.json [--layers 4] [--work 32000/1x1 128/128x1 ...]

Weights are random, and they and the KV cache are in FP8. Each choice of settings runs in its own process.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np

from llmctl import LLM, SamplingParams
from llmctl.runtime.kernels.tuning import attention

CHOICES = {
    "shipped": {},
    "candidates": {
        "HOPPER_PREFILL": attention.PREFILL_CANDIDATES,
        "HOPPER_DECODE": attention.DECODE_CANDIDATE,
    },
}
WORK = ["32000/1x1", "8192/1x4", "2048/1x16", "128/1x256", "128/128x1", "1000/200x8", "1000/200x32"]


def measure(choice: str, folder: str, work: list[str]) -> None:
    vars(attention).update(CHOICES[choice])
    sizes = {each: [int(size) for size in each.replace("x", "/").split("/")] for each in work}
    with LLM(
        folder, weights="random", backend="torch", quantization={"algo": "fp8", "kv_cache": "fp8"},
        max_batch_size=64, max_num_tokens=8192, max_seq_len=max(sum(size[:2]) for size in sizes.values()),
        kv_cache_config={"enable_block_reuse": False, "max_tokens": 70_000},
    ) as llm:  # fmt: skip
        for name, (inputs, outputs, count) in sizes.items():
            prompts = np.random.default_rng(0).integers(1000, 30000, (count, inputs)).tolist()
            params = SamplingParams(max_tokens=outputs, temperature=0.0, ignore_eos=True, detokenize=False)
            times = []
            for _ in range(3):
                start = time.perf_counter()
                results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
                times.append(time.perf_counter() - start)
            firsts = [result.outputs[0].token_ids[0] for result in results[:4]]
            print(f"{choice:10} {name:12} {min(times) * 1000:8.2f} ms  first tokens {firsts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("config", type=Path, help="of a model whose layers are all alike")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--work", nargs="+", default=WORK, help="INPUT/OUTPUTxREQUESTS")
    args = parser.parse_args()
    config = json.loads(args.config.read_text()) | {"num_hidden_layers": args.layers}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        for choice in CHOICES:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(choice, folder, args.work)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()

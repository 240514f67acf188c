"""Compare an FP8 engine's perplexity with that of ModelOpt's own simulation of the same checkpoint.

python tools/modelopt_agreement.py CALIBRATION_FILE EVALUATION_FILE --calibration-samples 32
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from llmctl import load_recipe
from llmctl.quant.modelopt_steps import load_model, simulation
from llmctl.quant.perplexity import model_perplexity
from llmctl.runtime.checkpoint.folder import Checkpoint
from llmctl.runtime.checkpoint.hub import fetch_model
from llmctl.runtime.data.corpus import read_texts


def llmctl(*arguments: object) -> Any:
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "llmctl", *map(str, arguments), "--json"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("--recipe", default="fp8.yaml")
    parser.add_argument("--calibration-samples", type=int, default=32)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument(
        "--tolerance", type=float, default=1.5, help="in percent; past it, exit with status 3"
    )
    args = parser.parse_args()

    recipe = [
        *("--recipe", args.recipe),
        *("--set", f"quantization.calibration.dataset={args.calibration}"),
        *("--set", f"quantization.calibration.samples={args.calibration_samples}"),
    ]
    checkpoint = Path(llmctl("quantize", *recipe)["checkpoint"])
    data = ("--dataset", args.evaluation, "--samples", args.samples, "--max-length", args.max_length)
    ours = llmctl("eval", *recipe, "--backend", "torch", *data)

    original = fetch_model(load_recipe(args.recipe).model)
    tokenizer = AutoTokenizer.from_pretrained(original)
    texts = itertools.islice(read_texts(args.evaluation), args.samples)
    samples = [tokenizer.encode(text)[: args.max_length] for text in texts]
    if ours["tokens"] != sum(len(sample) - 1 for sample in samples):
        sys.exit("the two sides did not score the same tokens")
    simulated = model_perplexity(simulation(original, checkpoint), samples)
    difference = 100 * (ours["perplexity"] / simulated - 1)
    result = {
        "tokens": ours["tokens"],
        "llmctl": ours["perplexity"],
        "modelopt": simulated,
        "difference_percent": difference,
        "unquantized": model_perplexity(
            load_model(Checkpoint.open(original), torch.float32, torch.device("cpu")), samples
        ),
    }
    print(json.dumps(result))
    sys.exit(0 if abs(difference) <= args.tolerance else 3)


if __name__ == "__main__":
    main()

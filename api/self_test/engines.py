"""A tiny engine from its build to its tokens, on one back end, against one plain pass on the CPU."""

from contextlib import closing
from pathlib import Path

import torch

from llmctl.api.self_test.cases import LLAMA, Case, Result
from llmctl.builder import build_engine
from llmctl.recipes.schema import Recipe
from llmctl.runtime.backends.torch_backend import TorchBackend
from llmctl.runtime.checkpoint.limits import Limits
from llmctl.runtime.executor.batch import prompt_state
from llmctl.runtime.executor.probes import probe_setup
from llmctl.runtime.scheduler.params import SamplingParams

PROMPTS = ([5, 9, 200], list(range(2, 100)), [7] * 20)
BUILD = {"max_batch_size": 4, "max_num_tokens": 64, "max_seq_len": 128}
TOLERANCE = 1e-3
"""Of a token's log-probability, in float32."""


def check_engine(folder: Path, backend: str, ranks: int, *, build_only: bool = False) -> Result:
    """The long prompt is chunked, and on a GPU the decodes are CUDA graphs."""
    shares = {
        "num_attention_heads": 4 * ranks,
        "num_key_value_heads": ranks,
        "intermediate_size": 256 * ranks,
    }
    source = Case("", {**LLAMA, **shares, "num_hidden_layers": 2, "head_dim": 64}).write(folder / "model")
    build = {**BUILD, "tensor_parallel_size": ranks}
    recipe = Recipe.from_dict({"model": str(source), "backend": backend, "dtype": "float32", "build": build})
    engine = build_engine(recipe, source, folder / "engine")
    if build_only:
        return Result(
            "", "skipped", f"{engine.manifest.plans} built its plans, but there is no GPU to run them"
        )
    with closing(engine.start()) as executor:
        params = SamplingParams(max_tokens=8, temperature=1.0, seed=0, logprobs=True, ignore_eos=True)
        requests = [executor.submit(prompt, params) for prompt in PROMPTS]
        while executor.has_work:
            executor.step()
    setup = probe_setup(engine.checkpoint, torch.device("cpu"), torch.float32, Limits(1, 128, 128, 64))
    reference, errors = TorchBackend(setup), []
    for prompt, (output,) in zip(PROMPTS, (request.outputs for request in requests), strict=True):
        logits = reference.forward(prompt_state(setup, [prompt + output.token_ids[:-1]]))[len(prompt) - 1 :]
        expected = logits.log_softmax(1).gather(1, torch.tensor(output.token_ids)[:, None])[:, 0]
        errors.append((torch.tensor(output.logprobs) - expected).abs().max())
    error = torch.stack(errors).max().item()
    detail = f"log-probabilities are off by {error:.0e}; the limit is {TOLERANCE:.0e}"
    return Result("", "passed" if error <= TOLERANCE else "FAILED", detail)

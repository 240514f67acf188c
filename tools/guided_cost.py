"""What JSON schemas on all of 64 requests cost, with a vocabulary of 128k.

python -m tools.guided_cost          # on a GPU: tokens a second at the 8B shape, with and without schemas
python -m tools.guided_cost --host   # anywhere: the CPU time that one step's masks take

Nothing is downloaded. The vocabulary is made of the commonest pieces of `transformers`' source code.
"""

import argparse
import gc
import itertools
import json
import random
import re
import statistics
import time
from array import array
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import tokenizers
from llguidance import LLMatcher

from llmctl import GuidedDecodingParams, SamplingParams, load_recipe
from llmctl.runtime.scheduler.masks import Masker
from llmctl.runtime.scheduler.sampling import Sampling
from llmctl.runtime.scheduler.sequence import Sequence
from llmctl.runtime.scheduler.step import Step
from llmctl.runtime.text.bounded_strings import Grammar, TokenLengths
from llmctl.runtime.text.grammar_trial import Vocabulary, start_matcher
from llmctl.runtime.text.guided import serialize
from llmctl.runtime.text.tokenizer import Tokenizer

RECIPE = "llama-3.1-8b-fp8-random.yaml"
BATCH, PROMPT, LENGTH, REPEATS = 64, 128, 200, 3
VOCAB, NUM_SPECIAL = 128_256, 256
PIECE = r"[^\r\nA-Za-z0-9]?[A-Za-z]+|[0-9]{1,3}| ?[^\sA-Za-z0-9]+[\r\n]*|\s*[\r\n]+|\s+"
STRINGS: dict[str, dict[str, Any]] = {"free strings": {}, "bounded strings": {"maxLength": 60}}
CLOSING = ", closing"


def stand_in_tokenizer() -> Tokenizer:
    """Byte-level, with about as many words, signs and spaces as Llama 3's."""
    spec, counts = find_spec("transformers"), Counter[str]()
    assert spec
    assert spec.origin
    for file in sorted(Path(spec.origin).parent.rglob("*.py"))[::3]:
        counts.update(re.findall(PIECE, file.read_text("utf-8")))
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [split.pre_tokenize_str(piece)[0][0] for piece, _ in counts.most_common() if len(piece) <= 32]
    parts = [part for size in range(2, 12) for word in words for part in (word[:size], word[-size:])]
    spare = map("".join, itertools.product(ascii_lowercase, repeat=4))  # For a smaller `transformers`.
    pieces = list(dict.fromkeys([*sorted(split.alphabet()), *words, *parts, *spare]))[: VOCAB - NUM_SPECIAL]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [], ignore_merges=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Split(tokenizers.Regex(PIECE), "isolated"), split]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|special_{n}|>" for n in range(NUM_SPECIAL)])
    return Tokenizer(backend, None, {"eos_token": "<|special_9|>"})


def schema(number: int, string: dict[str, Any]) -> GuidedDecodingParams:
    """Each request has its own. It asks for more records than an output has room for."""
    fields = {
        "id": {"type": "integer", "minimum": 0, "maximum": 9999 + number},
        "title": {"type": "string", **string},
        "status": {"enum": ["open", "closed", "draft"]},
        "public": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string", **string}, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return GuidedDecodingParams(json={"type": "array", "items": record, "minItems": 50})


def document(rng: random.Random) -> str:
    """What a trained model might write."""
    words = re.findall("[a-z]+", "the model can return a list of all input values when we set its size")

    def record() -> dict[str, Any]:
        title, tags = " ".join(rng.choices(words, k=rng.randint(3, 8))), rng.sample(words, rng.randint(0, 3))
        return {"id": rng.randrange(9999), "title": title, "status": "open", "public": True, "tags": tags}

    return json.dumps([record() for _ in range(20)])


def ramble(start: LLMatcher, rng: np.random.Generator) -> list[int]:
    """What random weights write: any of the allowed tokens."""
    matcher, tokens = start.deep_copy(), []
    for _ in range(LENGTH):
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        tokens.append(int(rng.choice(allowed.view(bool).nonzero()[0])))
        matcher.consume_token(tokens[-1])
    return tokens


def mask_times(grammars: list[Grammar], texts: list[list[int]]) -> str:
    masker = Masker(VOCAB, lambda shape: np.empty(shape, np.int32))
    sampling, none = Sampling(max_len=LENGTH, seeds=[0]), np.zeros(0)
    step, seconds = Step(none, none, none, none, none, []), []
    sequences = [Sequence(0, 0, sampling, array("i"), 0, LENGTH, grammar=each) for each in grammars]
    for position in range(LENGTH):
        for sequence, text in zip(sequences, texts, strict=True):
            sequence.tokens, sequence.num_in_flight = array("i", text[:position]), 1
        started = time.process_time(), time.thread_time()
        masks = masker.start(step, sequences)
        assert masks
        _, failed = masks.finish()
        seconds.append((time.process_time() - started[0], time.thread_time() - started[1]))
        assert not failed, failed
    return "{:.2f} over all threads, {:.2f} on the executor's".format(*1e3 * np.mean(seconds, axis=0))


def host_cost(tokenizer: Tokenizer) -> None:
    assert tokenizer.eos_token_id
    vocabulary = Vocabulary(tokenizer.to_json(), VOCAB, [tokenizer.eos_token_id]).load()
    lengths = TokenLengths(vocabulary)
    print(f"Mean CPU ms for a step's {BATCH} masks")
    for name, string in STRINGS.items():
        sources, started = [serialize([schema(n, string).part()]) for n in range(BATCH)], time.process_time()
        grammars = [Grammar(start_matcher(vocabulary, each), lengths.shortcut(each)) for each in sources]
        print(f"{name}, {1e3 * (time.process_time() - started) / BATCH:.1f} ms to compile one")
        kinds = {
            "sensible text": [tokenizer.encode(document(random.Random(n))) for n in range(BATCH)],
            "random tokens": [
                ramble(each.matcher, np.random.default_rng(n)) for n, each in enumerate(grammars)
            ],
        }
        for kind, texts in kinds.items():
            print(f"  {kind}: {mask_times(grammars, texts)}", flush=True)
            if grammars[0].shortcut:
                plain = [Grammar(each.matcher, None) for each in grammars]
                print(f"    with no shortcut: {mask_times(plain, texts)}")


def device_cost(tokenizer: Tokenizer, recipe_name: str, batch: int, repeats: int) -> None:
    """Random weights seldom close a string, and run a bounded one up to its limit, where masks cost most.

    So each case also runs with a bias for the quote, which ends a string after about six tokens.
    """
    from llmctl.api import pipeline

    recipe = load_recipe(recipe_name, values={"runtime.max_batch_size": batch, "runtime.max_seq_len": 512})
    client, seeds = pipeline.engine_for(recipe).start(recipe, tokenizer=tokenizer), itertools.count()
    client.executor.guidance.prepare()
    gc.freeze()  # As the server does.

    closing = {tokenizer.encode('"', add_special_tokens=False)[0]: 10.0}

    def timed(name: str, string: dict[str, Any] | None, first: int = 0, length: int = LENGTH) -> float:
        """Tokens a second, from the first submission to the last token. `first` numbers the schemas."""
        seed = next(seeds)
        prompts = np.random.default_rng(seed).integers(1000, 30000, (batch, PROMPT)).tolist()
        forms = [None if string is None else schema(first + number, string) for number in range(batch)]
        params = [
            SamplingParams(
                max_tokens=length,
                temperature=1,
                seed=seed * batch + n,
                guided_decoding=form,
                ignore_eos=not form,
                logit_bias=closing if name.endswith(CLOSING) else None,
            )
            for n, form in enumerate(forms)
        ]
        started = time.perf_counter()
        outputs = [client.submit(*each).outputs[0] for each in zip(prompts, params, strict=True)]
        while client.has_work:
            client.step()
        seconds, count = time.perf_counter() - started, sum(len(each.token_ids) for each in outputs)
        steps = 1e3 * np.diff(outputs[-1].token_times)
        print(
            f"  {name:30} {count / seconds:7,.0f} tokens/s, {count:,} tokens; first token after "
            f"{1e3 * (outputs[-1].token_times[0] - started):.0f} ms, "
            f"step p50 {np.median(steps):.2f} ms, p99 {np.percentile(steps, 99):.2f}",
            flush=True,
        )
        return count / seconds

    cases = {"no schema": None, **STRINGS}
    cases |= {f"{name}{CLOSING}": string for name, string in cases.items()}
    for name, string in cases.items():
        timed(f"warm-up, {name}", string, length=20)
    rounds = [{name: timed(name, string) for name, string in cases.items()} for _ in range(repeats)]
    rates = {name: statistics.median(each[name] for each in rounds) for name in cases}
    for name, string in STRINGS.items():
        new = [timed(f"{name}, to compile", string, first=batch * (1 + n)) for n in range(repeats)]
        rates[f"{name}, to compile"] = statistics.median(new)
    for name, rate in rates.items():
        plain = rates["no schema" + CLOSING * name.endswith(CLOSING)]
        print(f"{name:32} {rate:7,.0f} tokens/s, {rate / plain - 1:+.1%}", flush=True)
    client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--host", action="store_true")
    parser.add_argument("--recipe", default=RECIPE, help=f"with random weights, and {VOCAB:,} tokens")
    parser.add_argument("--batch", type=int, default=BATCH, help="without --host")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="without --host")
    args = parser.parse_args()
    if args.host:
        host_cost(stand_in_tokenizer())
    else:
        device_cost(stand_in_tokenizer(), args.recipe, args.batch, args.repeats)

"""A bounded storm on one real server, and generated requests from its own OpenAPI description."""

import asyncio
import contextlib
import json
import random
import subprocess
from collections import Counter

import psutil
import pytest

from llmctl import SamplingParams
from tests.serve.servers import EXACT, KEY, events_of, program, running

pytestmark = pytest.mark.heavy

CLIENTS, REQUESTS_EACH, ROUNDS = 200, 3, 6
PROMPTS = [f"{'A shared start. ' * 6 * (number % 2)}Question {number}" for number in range(12)]
LENGTH = 24
WRONG = [
    b"{",
    b"[]",
    b'{"prompt": [999]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "guided_regex": "("}',
]


@pytest.fixture(scope="module")
def stormed(tiny_llama, tmp_path_factory):
    """Its KV cache is small enough to preempt, and its queue to overflow."""
    limits = ["--max-batch-size", 32, "--max-queue", 100, "--max-seq-len", 256]
    cache = ["--set", "runtime.kv_cache_config.max_tokens=1024", "--set", "build.tokens_per_block=16"]
    with running(tmp_path_factory.mktemp("storm"), "--model", tiny_llama, *EXACT, *limits, *cache) as server:
        yield server
        assert "Traceback" not in server.log


async def one_request(port, rng, answers):
    """What kind of client it was, and the status that it saw."""
    kind = rng.choice(["whole", "stream", "slow", "leaves", "leaves mid-stream", "half a body", "wrong"])
    prompt, stream = rng.choice(PROMPTS), kind in ("stream", "slow", "leaves mid-stream")
    length = 100 if kind.startswith("leaves") else LENGTH
    fields = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "temperature": 0, "stream": stream}
    body = (
        rng.choice(WRONG) if kind == "wrong" else json.dumps({**fields, "n": rng.choice([1, 1, 2])}).encode()
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=64)
    with contextlib.closing(writer):
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
        head += f"Authorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + (body[:9] if kind == "half a body" else body))
        if kind in ("leaves", "half a body"):
            await asyncio.sleep(rng.random() / 5)
            return kind, None
        status = int((await reader.readline()).split()[1])
        if status != 200 or kind == "leaves mid-stream":
            return kind, status
        await asyncio.sleep(2 * (kind == "slow"))
        payload = (await reader.read()).decode().partition("\r\n\r\n")[2]
    chunks = events_of("".join(payload.split("\r\n")[1::2])) if stream else [json.loads(payload)]
    texts = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    assert set(texts.values()) == {answers[prompt]}
    return kind, status


def test_a_storm_gives_no_500_no_wrong_answer_and_no_leak(stormed, llm):
    outputs = llm.generate(PROMPTS, SamplingParams(max_tokens=LENGTH, ignore_eos=True), use_tqdm=False)
    answers = {output.prompt: output.outputs[0].text for output in outputs}
    processes = [psutil.Process(stormed.process.pid), *stormed.children]
    seen, memory, descriptors = Counter(), [], []

    async def client(seed):
        rng = random.Random(seed)
        for _ in range(REQUESTS_EACH):
            outcome = await one_request(stormed.port, rng, answers)
            seen[outcome] += 1

    async def storm(number):
        await asyncio.gather(*(client(number * CLIENTS + each) for each in range(CLIENTS)))

    for number in range(ROUNDS):
        asyncio.run(storm(number))
        stormed.wait_until_idle()
        memory.append([each.memory_info().rss / 2**20 for each in processes])
        descriptors.append(processes[0].num_fds())
    print(sorted(seen.items(), key=str), memory, descriptors, stormed.metric("preemptions_total"))
    assert {status for _, status in seen} == {None, 200, 400, 429}
    assert {kind for kind, status in seen if status == 400} == {"wrong"}
    assert stormed.metric("preemptions_total")
    assert all(last - second < 5 for second, last in zip(memory[1], memory[-1], strict=True))
    assert descriptors[-1] <= descriptors[0] + 2
    everything = {"prompt": "a", "n": 128, "max_tokens": 1}
    assert stormed.call("/v1/completions", everything)[0] == 200  # No place in the queue is still held.


def test_schemathesis_finds_no_500(stormed, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        program("schemathesis"),
        "run",
        f"{stormed.url}/openapi.json",
        "--header",
        f"Authorization: Bearer {KEY}",
    ]
    subprocess.run([*command, "--checks", checks, "--max-examples=150", "--seed=0"], cwd=tmp_path, check=True)
    stormed.wait_until_idle()

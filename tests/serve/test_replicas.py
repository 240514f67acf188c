"""`--replicas`. Whatever starts Ray runs in a network namespace that has only loopback."""

import collections
import contextlib
import functools
import importlib.util
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest

from llmctl import SamplingParams
from llmctl.serve.replicas.affinity import Affinity, prefix_keys
from tests.serve.servers import ENDLESS, EXACT, LLMCTL, events_of, running, wait_until

ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def on_ray(test):
    """The test runs itself again inside the namespace, which also ends whatever it leaves running."""

    @functools.wraps(test)
    def run(**fixtures):
        if [name for _, name in socket.if_nameindex()] == ["lo"]:
            return test(**fixtures)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
            inner = [sys.executable, "-m", "pytest", "-q", "-m", "heavy", f"--basetemp={folder}/tests", name]
            env = {**os.environ, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
            env["RAY_worker_niceness"] = "0"  # At its usual 15, a busy machine starves the replicas.
            env.pop("RAY_ADDRESS", None)
            subprocess.run(
                [*ISOLATE, "sh", "-c", 'ip link set lo up && "$@"', "-", *inner], env=env, check=True
            )

    missing = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
    return pytest.mark.heavy(missing(run))


def keys_of(**body):
    return prefix_keys(json.dumps(body).encode())


def text(seed, length=400):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def test_a_request_follows_its_longest_prefix_until_that_replica_is_too_busy():
    affinity, idle, system = Affinity(), dict.fromkeys("abc", 0), {"role": "system", "content": text(0)}

    def chosen(loads, *said):
        return affinity.rank(keys_of(messages=[system, *said]), loads)[0]

    first = chosen(idle, text(1))
    assert chosen({**idle, first: 8}, text(2)) == first
    second = chosen({**idle, first: 9}, text(3))
    assert second != first
    assert (chosen(idle, text(1), "more"), chosen(idle, text(3), "more")) == (first, second)
    assert chosen({each: 0 for each in idle if each != first}, text(1)) != first


def test_other_requests_are_spread():
    affinity, idle = Affinity(), dict.fromkeys("abc", 0)
    chosen = [affinity.rank(keys_of(prompt=text(seed)), idle)[0] for seed in range(30)]
    assert collections.Counter(chosen) == dict.fromkeys("abc", 10)
    assert affinity.rank([], {"a": 3, "b": 1, "c": 2}) == ["b", "c", "a"]


def test_a_prefix_belongs_to_its_model_and_a_cache_key_replaces_it():
    assert not {*keys_of(prompt=text(0), model="a")} & {*keys_of(prompt=text(0), model="b")}
    assert keys_of(prompt="a", prompt_cache_key="k") == keys_of(prompt="b", prompt_cache_key="k") != []
    assert prefix_keys(b"[") == prefix_keys(b"[" * 10**5) == keys_of(prompt_cache_key="\ud800") == []


def executors():
    return [
        each for each in psutil.process_iter(["cmdline"]) if "serve-executor" in (each.info["cmdline"] or ())
    ]


def by_replica(server, name):
    found = re.findall(rf'^llmctl_{name}{{replica="(\w+)"}} (\S+)$', server.call("/metrics")[1], re.MULTILINE)
    return {replica: float(value) for replica, value in found}


@on_ray
def test_replicas_share_a_port_and_a_dead_one_loses_only_its_own_requests(tiny_llama, tmp_path, llm):
    with running(tmp_path, "--model", tiny_llama, *EXACT, "--max-batch-size", 8, "--replicas", 2) as server:
        listening = [each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"]
        assert {address.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
        assert server.call("/health") == (200, {"status": "ok", "replicas": 2})
        assert server.call("/v1/models", headers={"Authorization": ""})[0] == 401
        assert server.call("/v1/completions", {"prompt": []})[0] == 400

        for turn, seed in enumerate([0, 1, 2, 2, 0, 1, 1, 0, 2]):
            body = {"prompt": f"{text(seed)}{turn}", "temperature": 0}
            answer = server.call("/v1/completions", body)[1]
            assert (answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= 400) == (turn >= 3)
            expected = llm.generate(body["prompt"], SamplingParams(max_tokens=16))
            assert answer["choices"][0]["text"] == expected.outputs[0].text
        assert all(by_replica(server, "prompt_tokens_total").values())

        with contextlib.closing(server.start("/v1/completions", ENDLESS)):
            wait_until(lambda: server.metric("num_requests_running") == 1)
        wait_until(lambda: server.metric("sequences_finished_total", reason="cancelled") == 1)

        endless = {**ENDLESS, "stream": True, "temperature": 0}
        streams = [server.start("/v1/completions", endless).getresponse() for _ in range(4)]
        assert list(by_replica(server, "num_requests_running").values()) == [2, 2]
        executors()[0].kill()
        wait_until(lambda: server.call("/health")[1]["replicas"] == 1)
        assert {server.call("/v1/completions", {"prompt": text(seed)})[0] for seed in range(6)} == {200}
        endings = [events_of(stream.read().decode()) for stream in streams]
        texts = [
            "".join(each["choices"][0]["text"] for each in got) for got in endings if "error" not in got[-1]
        ]
        expected = llm.generate("Hi", SamplingParams(max_tokens=2000, ignore_eos=True))
        assert texts == [expected.outputs[0].text] * 2

        wait_until(lambda: server.call("/health")[1]["replicas"] == 2, seconds=180)
        stream = server.start("/v1/completions", {**endless, "max_tokens": 300}).getresponse()
        server.process.terminate()
        assert events_of(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait() == 143
        wait_until(lambda: not executors())
        assert "Exception in ASGI" not in server.log


@on_ray
def test_a_run_survives_a_killed_replica_and_resumes_after_its_own_kill(tiny_llama, tmp_path, llm):
    prompts, folder = [text(seed, 30) for seed in range(640)], tmp_path / "out"
    rows = (json.dumps({"id": number, "prompt": prompt}) + "\n" for number, prompt in enumerate(prompts))
    (tmp_path / "in.jsonl").write_text("".join(rows))
    command = [*LLMCTL, "run", "--model", tiny_llama, *EXACT, "--max-batch-size=4", "--max-tokens=12"]
    command += ["--input", tmp_path / "in.jsonl", "--output", folder]

    def parts():
        return sorted(folder.glob("part-*.jsonl"))

    def replicas():
        return [
            each for each in psutil.process_iter(["name"]) if each.info["name"].startswith("ray::MapWork")
        ]

    with subprocess.Popen([*command, "--replicas=2"]) as first:
        wait_until(lambda: len(parts()) >= 4, seconds=300)
        assert len(replicas()) == 2
        first.kill()
    wait_until(lambda: not replicas())
    done = {part: part.stat().st_ino for part in parts()}
    with subprocess.Popen([*command, "--replicas=2"]) as second:
        wait_until(lambda: len(parts()) >= len(done) + 4, seconds=300)
        replicas()[0].kill()
    assert second.returncode == 0
    assert all(part.stat().st_ino == inode for part, inode in done.items())
    lines = [json.loads(line) for part in parts() for line in part.read_text().splitlines()]
    assert [line["id"] for line in lines] == list(range(len(prompts)))
    expected = llm.generate(prompts[::10], SamplingParams(max_tokens=12), use_tqdm=False)
    assert [line["outputs"][0]["text"] for line in lines[::10]] == [each.outputs[0].text for each in expected]


@on_ray
def test_it_joins_the_cluster_in_ray_address_and_leaves_it_as_it_was(tiny_llama, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")  # See `cluster.py`.
    env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test"}
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--include-dashboard=false"]
    subprocess.run(
        [*ray, "--disable-usage-stats"], env={**os.environ, **env, "HOME": str(tmp_path)}, check=True
    )
    env["RAY_ADDRESS"] = "127.0.0.1:6379"
    with running(tmp_path, "--model", tiny_llama, *EXACT, "--replicas", 1, env=env) as server:
        assert server.call("/v1/completions", {"prompt": "Hello"})[0] == 200
        assert executors()[0] not in server.children
    wait_until(lambda: not executors())
    wrong = [*LLMCTL, "serve", "--model", tmp_path, "--replicas=1", "--port=0"]
    failed = subprocess.run(wrong, env={**os.environ, **env}, capture_output=True, text=True)
    assert (failed.returncode, "has no config.json" in failed.stderr) == (1, True), failed.stderr

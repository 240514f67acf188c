"""How ranks start and end, as a user's script, the command and torchrun start them."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file, save_file

from llmctl import LLM, SamplingParams
from llmctl.builder import build_engine
from llmctl.recipes.errors import InputError, LlmctlError
from llmctl.runtime.artifact.manifest import Manifest
from llmctl.runtime.host.store import file_digest
from llmctl.runtime.parallel import group
from llmctl.runtime.parallel.spawn import spawn
from tests.engine_cases import PROMPTS, recipe_for
from tests.tiny_models import reference_greedy, reference_model

SECONDS_TO_END = 30
LLMCTL = [sys.executable, "-m", "llmctl"]
ENDLESS = ["Hello", "--ignore-eos", "--max-tokens", "2000"]


@pytest.fixture(scope="module")
def engine(tiny_llama, tmp_path_factory):
    recipe = recipe_for(tiny_llama, {"tensor_parallel_size": 2, "max_seq_len": 2048}, backend="torch")
    return build_engine(recipe, tiny_llama, tmp_path_factory.mktemp("ranks") / "engine")


@pytest.fixture
def start(tmp_path):
    """Starts a command in a folder of its own, and ends whatever is left of it afterwards."""
    started = []

    def run(*command):
        (folder := tmp_path / f"process{len(started)}").mkdir()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        started.append(psutil.Popen([*map(str, command)], cwd=folder, env=environment, **pipes))
        return started[-1]

    yield run
    for process in started:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                each.kill()
        process.communicate()


@pytest.fixture
def nodes(start):
    """Starts two torchrun nodes on the loopback interface, each with one rank and its own arguments."""

    def run(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        return [
            start(*torchrun, f"--master-port={port}", f"--node-rank={node}", *own)
            for node, own in enumerate(arguments)
        ]

    return run


def errors(text):
    return [line for line in text.splitlines() if line.startswith("error:")]


def assert_ended(processes):
    for process in psutil.wait_procs(processes, timeout=2)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE  # A container's first process may reap none.


def test_a_script_needs_no_main_guard_and_no_shutdown(tiny_llama, start, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import psutil
from llmctl import LLM, SamplingParams
llm = LLM({str(tiny_llama)!r}, tensor_parallel_size=2, backend="torch")
output = llm.generate({PROMPTS[0]}, SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
print([output.outputs[0].token_ids, [child.pid for child in psutil.Process().children()]])
""")
    process = start(sys.executable, script)
    out, err = process.communicate(timeout=120)
    assert (process.returncode, err) == (0, "")
    tokens, (child,) = json.loads(out)
    assert tokens == reference_greedy(reference_model(tiny_llama), PROMPTS[0], 8)
    assert not psutil.pid_exists(child)


@pytest.mark.parametrize(
    ("victim", "how", "said"),
    [
        (0, signal.SIGKILL, "error: rank 0 of 4 has died"),
        (2, signal.SIGKILL, "error: rank 2 of 4 was ended by SIGKILL"),
    ],
)
def test_a_death_ends_all_ranks_with_one_error(victim, how, said, engine, start):
    command = start(
        *LLMCTL, "run", "--engine", engine.folder, "--set", "build.tensor_parallel_size=4", *ENDLESS
    )
    assert command.stdout.read(1)
    ranks = [command, *sorted(command.children(), key=lambda child: child.cmdline())]
    assert len(ranks) == 4
    ranks[victim].send_signal(how)
    _, err = command.communicate(timeout=SECONDS_TO_END)  # Every rank holds the pipe.
    (error,) = errors(err)
    assert error.startswith(said)
    assert err.endswith(f"{error}\n")
    assert command.returncode == (1 if victim else -how)
    assert_ended(ranks[1:])


def test_a_caller_survives_a_ranks_death_and_can_start_again(engine, monkeypatch):
    before = set(psutil.Process().children())
    with LLM(engine.folder) as llm:
        (rank,) = set(psutil.Process().children()) - before
        rank.kill()
        for _ in range(2):
            with pytest.raises(LlmctlError, match="rank 1 of 2 was ended by SIGKILL"):
                llm.generate(PROMPTS[0], SamplingParams(max_tokens=2000, ignore_eos=True))
    with monkeypatch.context() as patch, pytest.raises(LlmctlError, match="could not exchange"):  # noqa: PT012
        patch.setattr(group, "TO_CONNECT", timedelta(seconds=0.1))
        group.join(
            SimpleNamespace(rank=0, size=2, gather=lambda name: [name]), group.open_store(), None, local=True
        )
    with closing(spawn(2)) as ranks:
        recipe = engine.recipe
        recipe.runtime.kv_cache_config.free_gpu_memory_fraction = 1e-9
        with pytest.raises(LlmctlError, match="no memory is left for the KV cache"):
            engine.start(recipe, ranks)
    assert set(psutil.Process().children()) == before


def test_damage_that_only_another_rank_reads_is_reported_as_bad_input(tiny_llama, tmp_path):
    folder = build_engine(recipe_for(tiny_llama, backend="torch"), tiny_llama, tmp_path / "engine").folder
    file = folder / "checkpoint" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = float("nan")
    save_file(tensors, file, {"format": "pt"})
    manifest = Manifest.read(folder)
    manifest.files["checkpoint/model.safetensors"].sha256 = file_digest(file)
    manifest.write(folder)
    with pytest.raises(InputError, match=r"^rank 1: .*up_proj.weight holds NaN"):
        LLM(folder, tensor_parallel_size=2)


def test_two_torchrun_nodes_give_one_result(engine, tiny_llama, nodes, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(
        "\n".join(json.dumps({"input_ids": p}) for p in PROMPTS)
    )
    run = ["-m", "llmctl", "run", "--engine", engine.folder, "--json", "--ignore-eos", "--max-tokens=8"]
    first, second = nodes([*run, "--input", prompts], [*run, "--input", "only-on-the-first-node"])
    (out, err), quiet = first.communicate(timeout=120), second.communicate(timeout=SECONDS_TO_END)
    assert (first.returncode, second.returncode, quiet) == (0, 0, ("", "")), err
    model = reference_model(tiny_llama)
    found = [json.loads(line)["outputs"][0]["token_ids"] for line in out.splitlines()]
    assert found == [reference_greedy(model, prompt, 8) for prompt in PROMPTS]


def test_a_death_on_one_node_ends_the_other(engine, nodes):
    first, second = nodes(*[["-m", "llmctl", "run", "--engine", engine.folder, *ENDLESS]] * 2)
    assert first.stdout.read(1)
    ranks = first.children() + second.children()
    ranks[1].kill()
    said = [node.communicate(timeout=SECONDS_TO_END)[1] for node in (first, second)]
    (error,) = errors("".join(said))
    assert error.startswith("error: rank 1 of 2 has died")
    assert (first.returncode, second.returncode) == (1, 1)
    assert_ended(ranks)

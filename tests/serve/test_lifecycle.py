"""Starting, draining and dying."""

import signal
import socket
import sys

import psutil
import pytest
from typer.testing import CliRunner

from llmctl.cli.app import app
from tests.serve.servers import ENDLESS, EXACT, events_of, refuses_connections, running, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def open_requests(server, **fields):
    """A streamed and an unstreamed one, both running."""
    both = [server.start("/v1/completions", {**ENDLESS, **fields, "stream": each}) for each in (True, False)]
    wait_until(lambda: server.metric("num_requests_running") == 2)
    return both


def assert_both_fail(streamed, whole, said):
    assert said in events_of(streamed.getresponse().read().decode())[-1]["error"]["message"]
    assert whole.getresponse().status == 503


def test_sigterm_lets_open_requests_finish(tiny_llama, tmp_path):
    with running(tmp_path, "--model", tiny_llama, *EXACT, "--drain-timeout", 600) as server:
        streamed, whole = open_requests(server, max_tokens=400)
        children = server.children
        for process in (server.process, *children):  # As systemd does.
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server.port))
        assert (
            events_of(streamed.getresponse().read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        )
        assert whole.getresponse().status == 200
        assert server.process.wait() == 143
        assert not any(child.is_running() for child in children)
        assert "Traceback" not in server.log


def test_a_dead_executor_fails_its_requests_and_the_server(tiny_llama, tmp_path):
    with running(tmp_path, "--model", tiny_llama, *EXACT) as server:
        requests = open_requests(server)
        server.children[0].kill()
        assert_both_fail(*requests, "the executor has stopped")
        assert server.process.wait() == 1
        assert "error: the executor was ended by SIGKILL" in server.log


@pytest.mark.heavy
def test_a_drain_that_takes_too_long_ends_with_errors(tiny_llama, tmp_path):
    with running(tmp_path, "--model", tiny_llama, *EXACT, "--drain-timeout", 0) as server:
        requests = open_requests(server)
        server.process.send_signal(signal.SIGINT)
        assert_both_fail(*requests, "shutting down")
        assert server.process.wait() == 130


@pytest.mark.heavy
def test_the_executor_does_not_outlive_a_killed_server(tiny_llama, tmp_path):
    with running(tmp_path, "--model", tiny_llama, *EXACT) as server:
        (child,) = server.children
        server.process.kill()
        wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.heavy
@pytest.mark.parametrize("launched", [False, True])
def test_two_ranks_answer_as_one_does(tiny_llama, tmp_path, llm, launched):
    launcher = {"launcher": [*TORCHRUN, "-m", "llmctl"]} if launched else {}
    with running(tmp_path, "--model", tiny_llama, *EXACT, "--tp", 2, **launcher) as server:
        answer = server.call("/v1/completions", {"prompt": "Hello", "max_tokens": 32, "temperature": 0})[1]
        assert answer["choices"][0]["text"] == llm.generate("Hello").outputs[0].text
        if not launched:
            requests = open_requests(server)
            server.children[-1].kill()
            assert_both_fail(*requests, "the executor has stopped")
            assert server.process.wait() == 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--api-key", ""], "--api-key is empty"),
        (["--host", ""], "--host is empty"),
        (["--lora", "nameless"], "a name and a folder"),
        (["--lora", "a=missing"], "missing"),
        (["--lora", "a=b", "--served-model-name", "a"], "two models are named"),
        ([], "Address already in use"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(tiny_llama, flags, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(app, ["serve", "--model", str(tiny_llama), "--port", port, *flags])
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_a_start_that_fails_keeps_its_status(tmp_path, capfd):
    result = CliRunner().invoke(app, ["serve", "--model", str(tmp_path), "--port", "0"])
    assert result.exit_code == 2
    assert "has no config.json" in capfd.readouterr().err

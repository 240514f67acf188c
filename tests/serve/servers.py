"""`llmctl serve` as a real process on a loopback port."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

KEY = "test-key"
LLMCTL = [sys.executable, "-m", "llmctl"]
EXACT = ["--backend", "torch", "--set", "dtype=float32"]
ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self._log, self.port = process, url, log, urlsplit(url).port
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def start(self, path, body=None, headers=None):
        """Send a request. Closing the connection that this returns is a disconnect."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **(headers or {})}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=None):
        """The status, and the JSON or the text."""
        with contextlib.closing(self.start(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.loads(text) if is_json else text

    def metric(self, name, **labels):
        """Summed over its other labels."""
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(
            each.value
            for each in samples
            if each.name == f"llmctl_{name}" and labels.items() <= each.labels.items()
        )

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_ratio")
        wait_until(lambda: not any(map(self.metric, gauges)))


@contextlib.contextmanager
def running(folder, *flags, launcher=LLMCTL, env=None):
    """`folder` takes the cache and the log."""
    log, env = folder / "serve.log", {**os.environ, "LLMCTL_HOME": str(folder / "home"), **(env or {})}
    command = [*launcher, "serve", "--port", "0", *map(str, flags)]
    with log.open("w") as stderr:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, text=True, env={**env, "LLMCTL_API_KEY": KEY}
        )
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), log.read_text()
        yield Server(process, url, log)
    finally:
        process.terminate()
        try:
            process.wait(90)
        finally:
            process.kill()
            process.stdout.close()


def program(name):
    """A command of this Python's environment, which need not be on the PATH."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or pytest.skip("needs the dev-heavy extra")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def events_of(text):
    """The JSON of each server-sent event before [DONE]."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0

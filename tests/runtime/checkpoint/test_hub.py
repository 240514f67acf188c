import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from llmctl import InputError
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.fingerprint import fingerprint


class Hub(BaseHTTPRequestHandler):
    """As much of the model hub as a download needs, for one model."""

    def do_GET(self):
        server, path = self.server, self.path.split("?")[0]
        server.asked.append(path)
        if server.mode == "silent":
            server.closing.wait()
            return
        named = re.search("/(?:resolve|revision|tree)/([^/]+)", path)
        revisions = {"main": (server.commit, server.files), server.commit: (server.commit, server.files)}
        commit, files = (revisions | server.older).get(named[1] if named else "main", (None, {}))
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if server.mode in ("GatedRepo", "RepoNotFound"):
            status, headers = 401, {"X-Error-Code": server.mode}
        elif not commit:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            entries = [{"type": "file", "path": n, "size": len(b), "oid": "0" * 40} for n, b in files.items()]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/tiny", "sha": commit, "siblings": siblings}).encode()
        else:
            body = files[unquote(path.split("/", 5)[5])]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tiny_llama):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in tiny_llama.iterdir()}
        server.files |= {
            "pytorch_model.bin": b"unwanted",
            "onnx/config.json": b"unwanted",
            "code.py": b"unwanted",
        }
        server.mode, server.commit, server.asked, server.closing = "up", "a" * 40, [], threading.Event()
        server.older = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    """In a process of its own, since the hub's client reads its settings once."""
    code = """
from llmctl import LlmctlError
from llmctl.runtime.checkpoint import hub
from llmctl.runtime.checkpoint.fingerprint import fingerprint
hub.SECONDS_TO_ANSWER = 4
try:
    folder = hub.fetch_model("owner/tiny")
    print(fingerprint(hub.model_files(folder)), *sorted(file.name for file in folder.iterdir()))
except LlmctlError as error:
    print(error.exit_status, error)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_ETAG_TIMEOUT": "100000",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return lambda code=code: subprocess.check_output(
        [sys.executable, "-c", code], env=environment, text=True, timeout=120
    )


def test_a_download_holds_what_is_needed_works_offline_and_follows_the_hub(server, fetch, tiny_llama):
    first = fetch()
    assert first.split() == [fingerprint(hub.model_files(tiny_llama)), *sorted(os.listdir(tiny_llama))]
    server.mode = "silent"
    assert fetch() == first
    server.mode, server.commit = "up", "b" * 40
    server.files["generation_config.json"] = b'{"eos_token_id": 3}'
    assert fetch().split()[0] != first.split()[0]


def test_a_revision_pins_every_file_and_the_manifest_records_its_commit(server, fetch):
    old, same, new = "1" * 40, "2" * 40, server.commit
    files = {**server.files, "generation_config.json": b'{"eos_token_id": 3}'}
    server.older = {"v1": (old, files), old: (old, files), same: (same, server.files)}
    code = f"""
from llmctl import InputError
from llmctl.api import pipeline
from llmctl.api.selection import Selection
for revision in ("v1", None, "{same}", "v9"):
    try:
        engine = pipeline.build(*Selection(model="owner/tiny", revision=revision, backend="torch").load())
        print(engine.manifest.recipe.revision, 3 in engine.checkpoint.config.eos_token_ids)
    except InputError as error:
        print(error)
try:
    pipeline.engine_for(*Selection(engine=engine.folder, revision="v1").load())
except InputError as error:
    print(error)
"""
    *built, unknown, other = fetch(code).splitlines()
    assert built == [f"{old} True", f"{new} False", f"{same} False"]
    assert "has no such revision" in unknown
    assert f"was built from {same}" in other
    assert {path.split("/")[4] for path in server.asked if path.endswith(".safetensors")} <= {old, same, new}


@pytest.mark.parametrize("kept", ["single file", "shards", "named"])
def test_only_the_weights_that_transformers_would_load_are_downloaded(kept, server, fetch):
    weights = server.files["model.safetensors"]
    server.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "part[1].safetensors"}}'
    server.files |= {"part[1].safetensors": weights, "best/x.safetensors": weights}
    server.files["model-00001-of-00009.safetensors"] = b"left behind"
    if kept == "shards":
        del server.files["model.safetensors"]
    if kept == "named":
        config = {**json.loads(server.files["config.json"]), "transformers_weights": "best/x.safetensors"}
        server.files["config.json"] = json.dumps(config).encode()
    expected = {
        "single file": ["model.safetensors"],
        "shards": ["model.safetensors.index.json", "part[1].safetensors"],
        "named": ["best"],
    }
    assert [name for name in fetch().split() if "safetensors" in name or name == "best"] == expected[kept]


def test_an_adapter_beside_a_model_on_the_hub_is_refused_before_the_weights(server, fetch):
    server.files["adapter_config.json"] = b"{}"
    assert fetch().startswith("2 owner/tiny holds an adapter")
    assert not any("safetensors" in path for path in server.asked)


def test_an_unsupported_model_is_refused_before_its_weights_are_asked_for(server, fetch):
    server.files["config.json"] = b'{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}'
    assert fetch().startswith("2 owner/tiny/config.json: GPT2LMHeadModel is not supported")
    assert not any("safetensors" in path for path in server.asked)


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("GatedRepo", "2 owner/tiny is a gated model"),
        ("RepoNotFound", "2 owner/tiny is neither a folder nor a model"),
        ("silent", "1 owner/tiny is not downloaded, and the hub can't be reached"),
    ],
)
def test_a_hub_that_does_not_give_the_model_is_explained(server, fetch, mode, message):
    server.mode = mode
    assert fetch().startswith(message)


@pytest.mark.parametrize("large", [False, True])
def test_the_fingerprint_follows_content_not_place_or_time(tiny_llama, tmp_path, monkeypatch, large):
    monkeypatch.setattr("llmctl.runtime.checkpoint.fingerprint.LARGE_FILE_BYTES", 0 if large else 2**30)
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "README.md").write_text("not part of the model")
    before = fingerprint(hub.model_files(folder))
    assert before == fingerprint(hub.model_files(tiny_llama))
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-2] + b"xx")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprint(hub.model_files(folder)) != before


def test_a_folder_without_real_weights_is_refused(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        hub.fetch_model(str(folder))
    assert hub.fetch_model(str(folder), weights=False) == folder

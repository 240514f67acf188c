"""Sources of text. The hub is a server of the test's own, on the loopback interface."""

import io
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import HfFileSystemFile

from llmctl.recipes.errors import InputError
from llmctl.runtime.data import hub_sets
from llmctl.runtime.data.corpus import local_path, read_texts
from llmctl.runtime.data.hub_sets import HubUnreachableError

COMMIT = "a" * 40
FILE_PATH = "/{repo_id}/resolve/{revision}/{filename}"
CARD = """---
configs:
- config_name: 1.0.0
  data_files: [{split: train, path: old.parquet}]
- config_name: 3.0.0
  data_files: [{split: train, path: [train-0.parquet, train-1.parquet]}, {split: test, path: test.parquet}]
---
"""


def parquet(name):
    out = io.BytesIO()
    rows = [{"id": str(n), "article": f"{name} {n}", "highlights": "h"} for n in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


FILES = {"README.md": CARD.encode()}
FILES.update({f"{name}.parquet": parquet(name) for name in ("old", "train-0", "train-1", "test")})


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, entries = (
            path.rsplit("/", 1)[1],
            [
                {"type": "file", "path": file, "size": len(data), "oid": COMMIT}
                for file, data in FILES.items()
            ],
        )
        self.server.asked.append(f"{self.command} {name}")
        if self.server.refusal:
            return self.reply(*self.server.refusal)
        if "/resolve/" in path:
            if name not in FILES:
                return self.reply(404, "EntryNotFound")
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = FILES[name][int(first) : int(last) + 1 if last else None]
            return self.reply(206 if "Range" in self.headers else 200, body=body)
        info = {
            "id": "abisee/cnn_dailymail",
            "sha": COMMIT,
            "siblings": [{"rfilename": file} for file in FILES],
        }
        return self.reply(200, body=json.dumps(entries if "/tree/" in path else info).encode())

    do_GET = do_HEAD = do_POST = answer

    def reply(self, status, code="", body=b""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "X-Error-Code": code,
            "X-Repo-Commit": COMMIT,
            "ETag": hash(body),
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Make a local port the hub, with nothing else in reach."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **more):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was about to be contacted")
        return look_up(host, *rest, **more)

    def point(port):
        url = f"http://127.0.0.1:{port}"
        for name, value in {
            "socket.getaddrinfo": only_loopback,
            "huggingface_hub.constants.ENDPOINT": url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url + FILE_PATH,
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
            "datasets.config.HF_ENDPOINT": url,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point


@pytest.fixture
def hub(point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.refusal = [], None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


def test_cnn_dailymail_is_streamed_and_not_fetched_whole(hub):
    assert list(islice(read_texts("CNN_DailyMail"), 2)) == ["train-0 0", "train-0 1"]
    assert "GET train-1.parquet" not in hub.asked
    assert next(read_texts("cnn_dailymail", "test")) == "test 0"


def test_no_other_thread_reads_a_streamed_file(hub, monkeypatch):
    """One of Arrow's that still did so at exit would abort the process."""
    threads, read = set(), HfFileSystemFile.read
    monkeypatch.setattr(
        HfFileSystemFile, "read", lambda *given: threads.add(threading.get_ident()) or read(*given)
    )
    assert len(list(islice(read_texts("cnn_dailymail"), 4))) == 4
    assert threads == {threading.get_ident()}


def test_a_set_that_is_not_parquet_is_streamed_too(hub, monkeypatch):
    monkeypatch.setitem(FILES, "README.md", re.sub(r"[\w-]+\.parquet", "a.jsonl", CARD).encode())
    monkeypatch.setitem(FILES, "a.jsonl", b'{"text": "one"}\n')
    assert list(read_texts("someone/lines:1.0.0")) == ["one"]


def test_a_subset_and_a_split_can_be_named(hub):
    assert next(read_texts("someone/news:1.0.0", "test")) == "old 0"
    assert next(read_texts("someone/news:3.0.0:test")) == "test 0"
    for source, message in (("someone/news", "3.0.0"), ("someone/news:3.0.0:dev", "only train, test")):
        with pytest.raises(InputError, match=message):
            next(read_texts(source))


@pytest.mark.parametrize(
    ("source", "refusal", "error", "message"),
    [
        ("someone/typo", (404, "RepoNotFound"), InputError, "check the name"),
        ("someone/news", (403, "GatedRepo"), InputError, "gated"),
        ("cnn_dailymail", (404, "RepoNotFound"), HubUnreachableError, "local file"),
        ("someone/news", (503, ""), HubUnreachableError, "503"),
        (
            "someone/news",
            (200, "", b"<html>Sign in to this network"),
            HubUnreachableError,
            "can't be reached",
        ),
    ],
)
def test_a_refusal_is_understood_at_the_first_answer(hub, source, refusal, error, message):
    hub.refusal = refusal
    with pytest.raises(error, match=message):
        next(read_texts(source))
    assert len(hub.asked) == 1


@pytest.mark.parametrize("listening", [True, False])
def test_a_silent_or_closed_hub_is_unreachable(point_at, monkeypatch, listening):
    monkeypatch.setattr(hub_sets, "HUB_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        point_at(port.getsockname()[1])
        with pytest.raises(HubUnreachableError):
            next(read_texts("cnn_dailymail"))


def test_a_name_look_up_that_hangs_is_given_up(hub, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(hub_sets, "HUB_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("socket.getaddrinfo", lambda *arguments: released.wait(60) and [])
    with pytest.raises(HubUnreachableError, match="no answer in"):
        next(read_texts("cnn_dailymail"))
    released.set()


def test_a_mistyped_file_is_not_taken_for_a_hub_set():
    assert [local_path(name) for name in ("data/a.jsonl", "./texts")] == [Path("data/a.jsonl"), Path("texts")]
    assert local_path("Salesforce/wikitext:wikitext-2-raw-v1") is None


def test_the_text_is_found_under_usual_names_and_never_guessed(tmp_path):
    file = tmp_path / "a.jsonl"
    rows = [
        {"id": "1", "Article": "one", "highlights": "x"},
        {"article": "", "highlights": "not the text"},
        {"id": "2", "body": "two", "stars": 5},
        {"messages": [{"role": "user", "content": "three"}, {"role": "assistant", "content": "four"}]},
        {"title": "a", "body": "b"},
    ]
    file.write_text("\n".join(map(json.dumps, rows)))
    texts = read_texts(file)
    assert list(islice(texts, 3)) == ["one", "two", "three\n\nfour"]
    with pytest.raises(InputError, match=r"a.jsonl:5: expected a field 'text' .* found 'title', 'body'"):
        next(texts)


def test_a_table_s_first_text_is_not_taken_for_its_header(tmp_path):
    (tmp_path / "a.csv").write_text("What is the time?\nWho are you?\n")
    with pytest.raises(InputError, match="expected a field 'text'"):
        list(read_texts(tmp_path / "a.csv"))


def test_an_instruction_is_read_with_its_input_and_its_answer(tmp_path):
    rows = [
        {"instruction": "Sort.", "input": "2 1", "output": "1 2"},
        {"instruction": "1 + 1?", "input": "", "output": 2},
        {"instruction": "Who?", "context": "Ann ran.", "response": "Ann", "category": "qa"},
        {"instruction": "Hi", "input": "", "output": "Ho", "text": "### Hi Ho"},
        {"instruction": "", "input": "a", "output": "b"},
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    expected = ["Sort.\n\n2 1\n\n1 2", "1 + 1?\n\n2", "Who?\n\nAnn ran.\n\nAnn", "### Hi Ho", "a\n\nb"]
    assert list(read_texts(tmp_path / "a.json")) == expected

"""A stand-in for the Hugging Face hub on loopback, which can be pushed to and made to fail."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(urlsplit(self.path).path)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits = {}, {}
        self.resolved = []  # Each repository that was asked about by a branch or a tag
        self.gated, self.failing, self.is_down = set(), set(), False
        self.after_resolving = lambda: None

    def push(self, repository, files, ref="main"):
        commit = self.refs[repository, ref] = _digest(str(len(self.commits)).encode())
        self.commits[commit] = files
        return commit

    def answer(self, path):
        if self.is_down or not (route := _ROUTE.fullmatch(path)):
            return 501, {}, {}
        repository, kind, revision, name = map(unquote, route.groups())
        if (repository, "main") not in self.refs:
            return 401, {"X-Error-Code": "RepoNotFound"}, {}
        if (commit := self.refs.get((repository, revision), revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, {}
        if commit != revision:
            self.resolved.append(repository)
            self.after_resolving()
        files = self.commits[commit]
        if kind == "revision":
            return 200, {}, {"id": repository, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        if kind == "tree":
            listed = [{"path": x, "size": len(data), "oid": _digest(data)} for x, data in files.items()]
            return 200, {}, [each | {"type": "file"} for each in listed]
        if repository in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, {}
        if name in self.failing:
            return 400, {}, {}
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {}
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'}, files[name]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process and its children know no other hub, and begin with an empty cache."""
    monkeypatch.setattr("antiphon.loader.repository._opened", {})
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        for name, value in (settings | {"HF_HUB_OFFLINE": ""}).items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server
        server.shutdown()

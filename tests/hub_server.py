"""A stand-in for the Hugging Face Hub, on loopback: as much of its HTTP API as the client needs to upload and fetch."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import ModelCard, constants

TOKEN, USER = "hf_MadeUpForThisTest", "tester"
_REPO = r"([^/]+/[^/]+)"
_NOT_FOUND = 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    """``before`` has, by a route's name, a function to call first. What that returns is the reply, if anything."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files, self.calls, self.before = {}, {}, [], {}

    def whoami(self, body):
        return 200, {"name": USER}

    def create(self, body):
        asked = json.loads(body)
        if asked["organization"] != USER:
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        if (name := f"{USER}/{asked['name']}") in self.repos:
            return 409, {"error": "You already created this model repo"}
        self.repos[name] = Repository(asked.get("visibility") == "private")
        return 200, {"url": f"{self.address}/{name}"}

    def info(self, body, name):
        if not (repo := self.repos.get(name)):
            return _NOT_FOUND
        files = [{"rfilename": each} for each in repo.files]
        return 200, {"id": name, "private": repo.private, "sha": repo.commit, "siblings": files}

    def validate(self, body):
        ModelCard(json.loads(body)["content"])
        return 200, {}

    def preupload(self, body, name):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}

    def batch(self, body, name):
        objects = json.loads(body)["objects"]
        for each in objects:
            each["actions"] = {"upload": {"href": f"{self.address}/large/{each['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}

    def store(self, body, oid):
        if hashlib.sha256(body).hexdigest() != oid:
            return 400, {"error": "The content does not have this hash"}
        self.large_files[oid] = body
        return 200, {}

    def commit(self, body, name):
        repo, (header, *changes) = self.repos[name], map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", repo.commit) != repo.commit:
            return 412, {"error": "A commit has happened since"}
        for change in changes:
            file, large = change["value"], change["key"] == "lfsFile"
            repo.files[file["path"]] = self.large_files[file["oid"]] if large else base64.b64decode(file["content"])
        return 200, {"commitUrl": f"{self.address}/{name}/commit/{repo.commit}", "commitOid": repo.commit}

    def fetch(self, body, name, path):
        if (content := self.repos[name].files.get(path)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        return 200, content, {"X-Repo-Commit": self.repos[name].commit, "ETag": hashlib.sha256(content).hexdigest()}


_ROUTES = {
    "whoami": "GET /api/whoami-v2",
    "create": "POST /api/repos/create",
    "info": f"GET /api/models/{_REPO}",
    "validate": "POST /api/validate-yaml",
    "preupload": f"POST /api/models/{_REPO}/preupload/main",
    "batch": rf"POST /{_REPO}\.git/info/lfs/objects/batch",
    "store": r"PUT /large/(\w+)",
    "commit": f"POST /api/models/{_REPO}/commit/main",
    "fetch": rf"(?:GET|HEAD) /{_REPO}/resolve/\w+/(.+)",
}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        status, reply, *headers = self.reply(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(*headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def reply(self, body):
        for name, route in _ROUTES.items():
            if found := re.fullmatch(route, f"{self.command} {self.path.partition('?')[0]}"):
                self.server.calls.append(name)
                # A large file's address is its own permit.
                if name != "store" and (given := self.headers["Authorization"]) != f"Bearer {TOKEN}":
                    return 401, {"error": f"Invalid credentials in Authorization header: {given}"}
                return self.server.before.get(name, lambda: None)() or getattr(self.server, name)(body, *found.groups())
        return 404, {"error": "The stand-in has no such route"}

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, home):
    """The client reads its variables on import, so its constants are set too. It never sees the user's token."""
    with Hub() as hub:
        for name, value in {"HF_ENDPOINT": hub.address, "HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        settings = {
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            # The stand-in takes large files through Git LFS.
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()

"""As much of the hub's HTTP interface as the real client uses here, on loopback.

It refuses and notes each request that would destroy something, and `conftest.py` then fails the test.
"""

import base64
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_writeSECRET", "hf_readSECRET"
_LARGE = (".safetensors", ".pt")
# Large files are listed only in order to delete them, so that counts too.
_DESTRUCTIVE = re.compile(r"/lfs-files|/super-squash/|^/api/repos/(delete|move)")


class Hub:
    def __init__(self):
        self.destructive = []  # what each such request asked for. It outlasts a reset
        self.reset()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                status, content, headers = hub.answer(self.command, urlsplit(self.path), body, token)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.private, self.blobs = {}, {}, {}  # repos[id][branch][path] is a file's bytes
        self.commits = []  # (id, branch)
        self.failing_commits = 0
        self.failure = 500, {"error": "try again"}, {}  # what those get
        self.commit_seconds = 0
        self.gated = set()  # repositories of which only the card can be read
        self.requests = 0
        self.received = []  # each request's path and body
        self.committed = set()  # (id, path, content) of each file that came in a commit, and not from the test
        self.failing_validations = 0

    def stored_bytes(self):
        """Return the size of all that was committed. As on the hub, equal files count once."""
        return sum(map(len, {content for _, _, content in self.committed}))

    def answer(self, method, url, body, token):
        path = url.path
        self.requests += 1
        self.received.append((path, body))
        moves_branch = "/branch/" in path and json.loads(body or "{}").get("overwrite")
        if method == "DELETE" or moves_branch or _DESTRUCTIVE.search(path):
            return self._refuse(f"{method} {path}")
        if path == "/api/validate-yaml" and self.failing_validations:
            self.failing_validations -= 1
            return 502, b"<html>Bad Gateway</html>", {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if method == "PUT":
            self.blobs[path.rpartition("/")[2]] = body
            return 200, {}, {}
        if (method == "POST" and "paths-info" not in path) or path.endswith("/auth-check/write"):
            if token not in (WRITE_TOKEN, READ_TOKEN):
                return 401, {"error": "Invalid credentials in Authorization header"}, {}
            if token == READ_TOKEN:
                return 403, {"error": "read only"}, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in self.repos else 200
            if status == 200:
                self.private[name] = asked.get("private", asked.get("visibility") == "private")
            self.repos.setdefault(name, {"main": {}})
            return status, {"url": f"{self.url}/{name}"}, {}
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return (
                200,
                {"objects": [o | {"actions": {"upload": {"href": f"{self.url}/lfs/{o['oid']}"}}} for o in objects]},
                {},
            )
        match = re.fullmatch(
            r"(?:/api/models|/api/datasets|/api/spaces|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path
        )
        if not match or match[1] not in self.repos:
            return 404, {"error": "no repository"}, {"X-Error-Code": "RepoNotFound"}
        return self._repo(
            method, match[1], match[2], unquote(match[3] or "main"), unquote(match[4] or ""), body, url.query
        )

    def _refuse(self, request):
        self.destructive.append(request)
        return 403, {"error": "the stand-in hub destroys nothing"}, {}

    def _repo(self, method, name, action, revision, file, body, query):
        branches = self.repos[name]
        if action == "auth-check":
            return 200, {}, {}
        if action == "branch":
            status = 409 if revision in branches else 200
            branches.setdefault(revision, dict(branches["main"]))
            return status, {}, {}
        files = branches.get(revision, next((f for f in branches.values() if _sha(f) == revision), None))
        if files is None:
            return 404, {"error": "no revision"}, {"X-Error-Code": "RevisionNotFound"}
        if action == "preupload":
            modes = {f["path"]: "lfs" if f["path"].endswith(_LARGE) else "regular" for f in json.loads(body)["files"]}
            return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}, {}
        if action == "commit":
            return self._commit(name, revision, files, body)
        if action == "resolve" and file in files and name in self.gated and file != "README.md":
            return 403, {"error": "ask first"}, {"X-Error-Code": "GatedRepo", "X-Error-Message": "ask first"}
        if action == "resolve" and file in files:
            return (
                200,
                files[file],
                {"ETag": f'"{hashlib.sha1(files[file]).hexdigest()}"', "X-Repo-Commit": _sha(files)},
            )
        entries = [
            {"type": "file", "path": p, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for p, c in files.items()
        ]
        for entry in filter(lambda entry: entry["path"].endswith(_LARGE), entries):
            entry["lfs"] = {"oid": hashlib.sha256(files[entry["path"]]).hexdigest(), "size": 1, "pointerSize": 1}
        if action == "paths-info":
            return 200, [entry for entry in entries if entry["path"] in parse_qs(body.decode()).get("paths", [])], {}
        if (action == "tree" and (found := [e for e in entries if e["path"].startswith(file + "/" * bool(file))])) or (
            action == "tree" and not file
        ):
            return 200, found, {}
        if action in (None, "revision"):
            about = {"id": name, "sha": _sha(files), "private": self.private.get(name, False)}
            return 200, about | {"siblings": [{"rfilename": path} for path in files]}, {}
        return 404, {"error": "no file"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": _sha(files)}

    def _commit(self, name, revision, files, body):
        if self.failing_commits:
            self.failing_commits -= 1
            return self.failure
        time.sleep(self.commit_seconds)
        lines = [(line["key"], line["value"]) for line in map(json.loads, body.splitlines())]
        for kind, value in lines:
            if kind.startswith("deleted") and (name, value["path"], files.get(value["path"])) not in self.committed:
                return self._refuse(f"remove someone else's {value['path']} from {name}")
        for kind, value in lines:
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                content = self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                files[value["path"]] = content
                self.committed.add((name, value["path"], content))
        self.commits.append((name, revision))
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{_sha(files)}", "commitOid": _sha(files)}, {}


def _sha(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()

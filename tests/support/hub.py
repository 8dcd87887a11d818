"""A model hub on loopback, which serves the repository `org/model`."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "org/model"


class Hub:
    def __init__(self):
        self.commits = {}  # The files of each.
        self.branches = {}
        self.requests = []
        self.bytes_sent = 0
        self.refusal = lambda method, name: None  # A status and the hub's code for it, or None to answer.
        # A mirror lists no files, and its 404 names no commit, so the hub's library cannot remember it.
        self.is_mirror = False
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = hub._answer(self.command, self.path)
                if status == 200 and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                    status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command == "GET":
                    hub.bytes_sent += len(body)
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def push(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method, path):
        if listing := re.match(rf"/api/models/{MODEL}/tree/(\w+)", path):
            return self._listing(method, listing[1])
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if name:  # The library also asks about itself.
            self.requests.append(name)
        if refusal := self.refusal(method, name):
            return refusal[0], {"X-Error-Code": refusal[1]}, b""
        if repository != MODEL:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if name not in self.commits[commit]:
            return 404, {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = self.commits[commit][name]
        body = body.encode() if isinstance(body, str) else body
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    def _listing(self, method, commit):
        if refusal := self.refusal(method, "the listing"):
            return refusal[0], {"X-Error-Code": refusal[1]}, b""
        if self.is_mirror:
            return 404, {}, b""
        files = self.commits[commit].items()
        entries = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files]
        return 200, {}, json.dumps(entries).encode()

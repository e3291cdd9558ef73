"""A model hub on the loopback interface, which can be told to misbehave."""

import hashlib
import json
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

Request = namedtuple("Request", "method path range token")


class Hub:
    def __init__(self):
        self.repos = {}
        self.requests = []
        self.bytes_sent = 0
        self.token = None
        # Each transfer takes the next of these: a number of bytes to stop after, or a status.
        self.faults = []
        self.honours_ranges = True
        self.corrupts = False
        self.storage = None
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def add_folder(self, repo, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}

    def transfers(self, suffix=""):
        return [
            request
            for request in self.requests
            if request.method == "GET"
            and "/resolve/" in request.path
            and request.path.endswith(suffix)
        ]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        hub.requests.append(Request(self.command, path, self.headers.get("Range"), token))
        at_main = path.removeprefix("/api/models")[1:].replace("c" * 40, "main")
        repo, _, name = at_main.partition("/resolve/main/")
        files = hub.repos.get(repo)
        if hub.token and token != hub.token:
            self._reply(401)
        elif files is None or (name and name not in files):
            self._reply(404)
        elif name:
            self._file(hub, files[name])
        else:
            listing = {"id": repo, "siblings": [{"rfilename": name} for name in files]}
            self._reply(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def _file(self, hub, data):
        tag = f'"{hashlib.sha256(data).hexdigest()}"'
        headers = {"ETag": tag, "X-Repo-Commit": "c" * 40}
        if hub.storage:
            linked = {"X-Linked-Etag": tag, "X-Linked-Size": len(data)}
            self._reply(302, b"", {**headers, **linked, "Location": hub.storage.url + self.path})
            return
        fault = hub.faults.pop(0) if hub.faults and self.command == "GET" else {}
        if "status" in fault:
            self._reply(fault["status"])
            return
        if hub.corrupts:
            data = data[:-1] + bytes([data[-1] ^ 1])
        start = 0
        if hub.honours_ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.bytes_sent += len(data[start:][: fault.get("after")])
        self._reply(206 if start else 200, data[start:], headers, fault.get("after"))

    def _reply(self, status, body=b"", headers=None, limit=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            try:
                self.wfile.write(body[:limit])
            except ConnectionError:
                self.close_connection = True

    def log_message(self, *_):
        pass

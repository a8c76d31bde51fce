"""Servers on loopback for the tests of URLs: a real S3 server, and a web server with faults to order."""

import contextlib
import datetime
import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import traceback
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
BUCKET = "models"
MOMENT = datetime.timedelta(milliseconds=1)
RETRIES = {
    "retry_config": {"max_retries": 2, "backoff": {"init_backoff": MOMENT, "max_backoff": MOMENT, "base": 2}}
}


def assert_tells_no_secret(error, name):
    assert name in str(error)
    while error is not None:
        assert "dummy" not in "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__


def s3_options(port, **more):
    """With an endpoint and keys, a client looks for neither anywhere else."""
    return {
        "endpoint": f"http://127.0.0.1:{port}",
        "access_key_id": KEY,
        "secret_access_key": SECRET,
        "region": "us-east-1",
        **more,
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def s3_server(folder):
    """Runs SeaweedFS's `weed` on `folder`, and gives its port once `BUCKET` takes objects."""
    pytest.importorskip("obstore")
    if shutil.which("weed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS's `weed` is not on PATH")
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    flags = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0", "-volume.max=16"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    store = S3Store(
        BUCKET,
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
        **s3_options(ports["s3.port"]),
    )
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                store.put("ready", b"1")  # an administrator's first upload makes the bucket
                break
            except (BaseError, OSError):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((folder / "log").read_text()[-3000:]) from None
                time.sleep(0.1)
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `files`, by range, and lists them as S3 does.

    `before(request)` may change them. To fail, it returns "cut", a status, or a status with headers.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.requests = []  # (path with its query, range or None)
        self.takes_ranges = self.sends_tags = self.sends_lengths = self.sends_strong_tags = True
        self.sent = []  # the size of each body
        self.before = lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])
        self._thread.start()

    def tag(self, data):
        return f'{"" if self.sends_strong_tags else "W/"}"{hashlib.sha1(data[-20_000:]).hexdigest()}"'

    def server_bind(self):  # the base class would look up the host's name
        self.socket.bind(self.server_address)
        self.server_name, self.server_port = self.server_address = self.socket.getsockname()

    def handle_error(self, request, client_address):
        pass  # clients hang up on answers that they do not want

    def __exit__(self, *exception):
        self.shutdown()
        self._thread.join()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, body, headers=(), cut=False):
        self.server.sent.append(len(body))
        self.close_connection = cut
        self.send_response(status)
        framing = ("Content-Length", len(body))
        if not self.server.sends_lengths:
            framing, body = ("Transfer-Encoding", "chunked"), b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        for name, value in (*headers, framing):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def refuse(self, status, headers=()):
        """As real servers do, it repeats what it was sent."""
        self.answer(status, f"<Error>{self.path} {self.headers['Authorization']}</Error>".encode(), headers)

    def list(self, bucket, query):
        prefix = f"{bucket.rstrip('/')}/{query.get('prefix', '')}"
        entries = [
            f"<Contents><Key>{escape(name.split('/', 2)[2])}</Key><Size>{len(data)}</Size>"
            f"<ETag>{self.server.tag(data)}</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for name, data in sorted(self.server.files.items())
            if name.startswith(prefix) and not ("delimiter" in query and "/" in name.removeprefix(prefix))
        ]
        self.answer(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        fault = self.server.before(self) or 403
        self.refuse(fault[0], fault[1].items()) if isinstance(fault, tuple) else self.refuse(fault)

    def do_GET(self):
        server = self.server
        self.range = self.headers["Range"] and tuple(map(int, self.headers["Range"][6:].split("-")))
        server.requests.append((self.path, self.range))
        fault = server.before(self)
        path, _, query = self.path.partition("?")
        data = server.files.get(unquote(path))
        if isinstance(fault, tuple):
            return self.refuse(fault[0], fault[1].items())
        if "list-type" in query and fault is None:
            return self.list(path, dict(parse_qsl(query)))
        if isinstance(fault, int) or data is None:
            return self.refuse(fault or 404)
        headers = [("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")]
        if server.sends_tags:
            headers.append(("ETag", server.tag(data)))
        if not (self.range and server.takes_ranges):
            return self.answer(200, data, headers, fault == "cut")
        first, last = self.range[0], min(self.range[1], len(data) - 1)
        if first > last:
            return self.refuse(416)
        headers.append(("Content-Range", f"bytes {first}-{last}/{len(data)}"))
        return self.answer(206, data[first : last + 1], headers, fault == "cut")

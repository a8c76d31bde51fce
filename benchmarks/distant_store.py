"""Serves a folder's files as the objects of an S3 bucket on loopback, and holds each answer back.

A real S3 server takes more of the cores than the loaders that are measured, which a distant one would not.
This one only answers GET, checks no signature, and says at /sent how many bytes it has sent.

Usage: python distant_store.py FOLDER SECONDS. It prints its port.
"""

import asyncio
import functools
import mmap
import re
import sys

import uvloop


@functools.cache
def contents(path: str) -> memoryview:
    with open(sys.argv[1] + path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


class Connection(asyncio.Protocol):
    sent = 0

    def connection_made(self, transport) -> None:
        self.transport, self.request = transport, b""

    def data_received(self, data: bytes) -> None:
        self.request += data
        if self.request.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(float(sys.argv[2]), self.answer, self.request.decode())
            self.request = b""

    def answer(self, request: str) -> None:
        path = request.split()[1]
        body, status = b"%d" % Connection.sent if path == "/sent" else contents(path), "200 OK"
        if span := re.search(r"(?i)range: bytes=(\d+)-(\d+)", request):
            first, last = int(span[1]), min(int(span[2]), len(body) - 1)
            status = f"206 Partial Content\r\nContent-Range: bytes {first}-{last}/{len(body)}"
            body = body[first : last + 1]
        head = (
            f'HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nETag: "1"\r\n'
            "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n\r\n"
        )
        Connection.sent += len(body)
        if not self.transport.is_closing():
            self.transport.writelines([head.encode(), body])


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main())

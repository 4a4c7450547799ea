"""The base of the examples' mock services: an HTTP server on a free loopback port, in a thread of its own."""

import asyncio
import contextlib
import json
import threading
from typing import Any, NamedTuple, Self


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # names in lower case
    data: Any


class Reply(NamedTuple):
    status: int
    data: Any = None
    headers: tuple[tuple[str, str], ...] = ()


class LoopbackServer:
    url: str

    async def respond(self, request: Request) -> Reply:
        raise NotImplementedError

    def __enter__(self) -> Self:
        listening = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)], daemon=True)
        self._thread.start()
        listening.wait(30)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._thread.join()

    async def _serve(self, listening: threading.Event) -> None:
        server = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=1024)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        listening.set()
        while not self._closing:
            await asyncio.sleep(0.05)
        server.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended_early = contextlib.suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(writer), ended_early:
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            method, path, _ = first.split()
            reply = await self.respond(Request(method, path, headers, json.loads(body or "null")))
            text = "" if method == "HEAD" else json.dumps(reply.data)
            head = "".join(f"{name}: {value}\r\n" for name, value in (*reply.headers, ("Content-Length", len(text))))
            writer.write(f"HTTP/1.0 {reply.status} -\r\n{head}\r\n{text}".encode())
            await writer.drain()

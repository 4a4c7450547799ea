"""A small HTTP client for the examples, so that they need no dependency. A real project would use httpx."""

import asyncio
import http.client
import io
import json
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

_MAX_BODY = 1024 * 1024


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def _parse(url: str) -> tuple[SplitResult, str]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{url!r} is not an http or https URL.")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return parts, quote(target, safe="%/?&=:@+,;")


def request(method: str, url: str, data: Any = None, headers: dict[str, str] | None = None) -> Response:
    parts, target = _parse(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with closing(kind(parts.hostname, parts.port, timeout=120)) as connection:
        connection.request(method, target, None if data is None else json.dumps(data).encode(), headers or {})
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read(_MAX_BODY))


async def arequest(method: str, url: str) -> Response:
    parts, target = _parse(url)
    secure = parts.scheme == "https"
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port or (443 if secure else 80), ssl=secure)
    try:
        writer.write(f"{method} {target} HTTP/1.0\r\nHost: {parts.netloc.rpartition('@')[2]}\r\n\r\n".encode())
        status_line, _, head = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        headers = http.client.parse_headers(io.BytesIO(head))
        length = 0 if method == "HEAD" else min(int(headers.get("Content-Length", 0)), _MAX_BODY)
        return Response(int(status_line.split()[1]), headers, await reader.readexactly(length))
    finally:
        writer.close()

"""Text as a file that a browser saves, sent as it is made."""

from collections.abc import AsyncIterator, Iterable, Iterator

from asgiref.sync import sync_to_async
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

_CHUNK_LENGTH = 64 * 1024


class _Download(StreamingHttpResponse):
    """It streams under ASGI too, where Django would read a plain iterator to its end before sending anything."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self)
        while (chunk := await sync_to_async(lambda: next(chunks, None))()) is not None:
            yield chunk


def attachment(pieces: Iterable[str], filename: str, content_type: str) -> StreamingHttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, filename), "X-Content-Type-Options": "nosniff"}
    chunks = (chunk.encode(errors="backslashreplace") for chunk in _chunks(pieces))
    return _Download(chunks, content_type=content_type, headers=headers)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    chunk = ""
    for piece in pieces:
        if len(chunk) >= _CHUNK_LENGTH:
            yield chunk
            chunk = ""
        chunk += piece
    yield chunk if chunk.endswith("\n") else f"{chunk}\n"

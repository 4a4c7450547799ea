"""Text as a file that a browser saves, sent as it is made."""

from collections.abc import Iterable, Iterator

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

_CHUNK_LENGTH = 64 * 1024


def attachment(pieces: Iterable[str], filename: str, content_type: str) -> StreamingHttpResponse:
    headers = {"Content-Disposition": content_disposition_header(True, filename), "X-Content-Type-Options": "nosniff"}
    chunks = (chunk.encode(errors="backslashreplace") for chunk in _chunks(pieces))
    return StreamingHttpResponse(chunks, content_type=content_type, headers=headers)


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    chunk = ""
    for piece in pieces:
        if len(chunk) >= _CHUNK_LENGTH:
            yield chunk
            chunk = ""
        chunk += piece
    yield chunk if chunk.endswith("\n") else f"{chunk}\n"

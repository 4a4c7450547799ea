"""Encoding and inspecting refs. A ref is a short value's own JSON, or a pointer to a long value.

In stored JSON an inline ref is a string. The others are arrays:

    ["pages", digest, null, size]                     Paged
    ["pages", digest, length, size]                   PagedList of one segment
    ["segments", [[digest, length], ...], size]       PagedList of several
    ["aggregate", run id, number, settled, key]       Aggregate
    ["source", digest]                                SourceItems
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Final

from .values import Aggregate, Items, Paged, PagedList, Refs, Segment, SourceItems

NEXT_STEP: Final = "_next_step"
OPTIONS: Final = "_options"
# Among a branch's writes, the checked form of its `_options`. The index follows, since parallel branches are merged.
OVERRIDES_OF: Final = "_options of branch "
ELEMENT_BREAK = ",\n"
# Marks a branch's output as the refs that a step wrote, not one value. No JSON text starts with it.
_WRITES = "@"


def digest(*parts: str) -> str:
    return digest_of_pieces(zip(parts))


def digest_of_pieces(parts: Iterable[Iterable[str]]) -> str:
    """As `digest`, with each part given in pieces."""
    hasher = hashlib.sha256()
    for part in parts:
        for piece in part:
            hasher.update(piece.encode("utf-8", "surrogatepass"))
        hasher.update(b"\xff")
    return hasher.hexdigest()[:40]


def _as_array(ref: object) -> list[Any]:
    if isinstance(ref, PagedList):
        if len(ref.segments) == 1:
            return ["pages", *ref.segments[0], ref.size]
        return ["segments", ref.segments, ref.size]
    if isinstance(ref, Paged):
        return ["pages", ref.digest, None, ref.size]
    if isinstance(ref, Aggregate):
        return ["aggregate", ref.run_id, ref.number, ref.settled, ref.key]
    if isinstance(ref, SourceItems):
        return ["source", ref.digest]
    raise TypeError(f"A {type(ref).__name__} is not a ref.")


def _from_array(array: list[Any]) -> Items:
    kind = array[0]
    if kind == "pages":
        _, key, length, size = array
        return Paged(key, size) if length is None else PagedList((Segment(key, length),), size)
    if kind == "aggregate":
        return Aggregate(*array[1:])
    if kind == "source":
        return SourceItems(array[1])
    if kind == "segments":
        return PagedList(tuple(map(Segment._make, array[1])), array[2])
    raise ValueError(f"This version of queuety-celery does not know refs of the kind {kind!r:.40}.")


_encode = json.JSONEncoder(separators=(",", ":"), default=_as_array, check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


def dumps(refs: Items | Mapping[str, Any]) -> str:
    """The stored JSON of a ref, or of a dict with refs in it."""
    return _encode(refs)


def loads(text: str) -> Any:
    """The ref, or the dict of refs, that `dumps` was given."""
    return from_parsed(_decode(text)[0])


def from_parsed(parsed: Any) -> Any:
    """As `loads`, for a ref or a dict of refs that was parsed as part of a larger JSON text."""
    if type(parsed) is dict:
        return {key: _from_array(ref) if type(ref) is list else ref for key, ref in parsed.items()}
    return _from_array(parsed) if type(parsed) is list else parsed


def inline_elements(text: str) -> list[str]:
    return text[1:-1].split(ELEMENT_BREAK) if text != "[]" else []


def list_length(ref: Items | None) -> int | None:
    """The length of the list that `ref` stands for; None if it is not a list."""
    if isinstance(ref, str):
        return len(inline_elements(ref)) if ref.startswith("[") else None
    return ref.length if isinstance(ref, PagedList) else None


def writes_to_output(writes: Refs) -> str:
    return _WRITES + dumps(writes)


def holds_writes(output: str) -> bool:
    return output.startswith(_WRITES)


def output_to_writes(output: str) -> Refs:
    writes: Refs = loads(output[1:])
    return writes


def state_writes(writes: Refs) -> Refs:
    """Without those that only steer the run."""
    return {key: ref for key, ref in writes.items() if key != NEXT_STEP and not key.startswith(OVERRIDES_OF)}

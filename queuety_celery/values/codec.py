"""Values to text and back.

The text is ASCII JSON, which every database stores unchanged. What JSON lacks is written with
`$`: a value as `{"$:date": "2030-01-31"}`, an int key as `"$#7"`, and a key that itself starts with `$` as `"$$…"`.

An element of a list that holds a record is followed by a note: its shape (see `shapes`), and its data if a serializer
has changed that. The note is a tab and then deflated text, two bits to each character of whitespace. So whatever reads
the list as JSON sees only plain data, and that includes the workers of earlier releases.
"""

import base64
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import product
from json.encoder import encode_basestring_ascii as _quote
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from ..errors import LimitExceeded, UnstorableValue
from .csv_row import CsvRow
from .plain import Refused, is_numpy_scalar, plain
from .shapes import Lost, Shape, describe, field_names

MAX_DEPTH = 100
# Python refuses to write or read very long ints in decimal.
_BIG = 1 << 2000
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKER = '"$'
_NOTE = "\t"  # JSON escapes those in strings
_NOTES = re.compile(r"\t\s*")
_BLANKS = " \t\r\n"
_BYTES_AS_BLANKS = list(map("".join, product(_BLANKS, repeat=4)))
_BLANKS_AS_DIGITS = str.maketrans(_BLANKS, "0123")
_COMMON_IN_NOTES = b'"of":{}}},"unset":["],"parts":{"class":"'  # part of the stored format


@dataclass(frozen=True)
class _Noted:
    """An element that is being stored again, with the note that it had. As a dataclass, it counts as a record."""

    plain: Any
    shape: Shape
    data: Any


class _PastLimit(Exception):
    """Says which limit, in words that follow the value's name."""


_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep, or contains itself (see QUEUETY['MAX_VALUE_BYTES'])."
_TOO_LARGE = "is larger than QUEUETY['MAX_VALUE_BYTES'], {:,} bytes."


def _b64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _pack_str(text: str) -> str:
    # JSON would read two lone surrogates in a row back as one character.
    return _b64(text.encode("utf-8", "surrogatepass"))


def _unpack_str(packed: str) -> str:
    return base64.b64decode(packed).decode("utf-8", "surrogatepass")


def _pack_moment(moment: datetime | time) -> list[Any]:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return [moment.isoformat(), zone, moment.fold]


def _moment_reader(kind: type[datetime] | type[time]) -> Callable[[list[Any]], datetime | time]:
    def read(packed: list[Any]) -> datetime | time:
        text, zone, fold = packed
        moment = kind.fromisoformat(text).replace(fold=fold)
        return moment.replace(tzinfo=ZoneInfo(zone)) if zone else moment

    return read


_TAGGED: dict[type, tuple[str, Callable[[Any], Any]]] = {
    datetime: ("$:datetime", _pack_moment),
    date: ("$:date", date.isoformat),
    time: ("$:time", _pack_moment),
    timedelta: ("$:timedelta", lambda span: [span.days, span.seconds, span.microseconds]),
    Decimal: ("$:decimal", str),
    UUID: ("$:uuid", str),
    CsvRow: ("$:row", lambda row: [[*row], [*row.values()], row.line, row.problem]),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "$:datetime": _moment_reader(datetime),
    "$:date": date.fromisoformat,
    "$:time": _moment_reader(time),
    "$:timedelta": lambda parts: timedelta(*parts),
    "$:decimal": Decimal,
    "$:uuid": UUID,
    "$:row": lambda parts: CsvRow(zip(parts[0], parts[1], strict=True), *parts[2:]),
    "$:bytes": base64.b64decode,
    "$:int": lambda digits: int(digits, 16),
    "$:str": _unpack_str,
}
_KEY_READERS: dict[str, Callable[[str], Any]] = {
    "$$": lambda rest: "$" + rest,
    "$#": lambda digits: int(digits, 0),
    "$~": _unpack_str,
}


def _tagged(tag: str, payload: Any) -> str:
    return json.dumps({tag: payload}, separators=(",", ":"))


def _is_stream(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _text(value: Any, depth: int, room: int) -> str:
    kind: Any = type(value)
    if kind is str:
        if value.isascii() or not _SURROGATE.search(value):
            return _quote(value)
        return _tagged("$:str", _pack_str(value))
    if kind is int:
        return repr(value) if -_BIG < value < _BIG else _tagged("$:int", hex(value))
    if value is None:
        return "null"
    if kind is dict:
        return _object(value, depth, room)
    if kind is bool:
        return "true" if value else "false"
    if kind is float:
        return repr(value) if value - value == 0 else json.dumps(value)
    if kind is bytes:
        return _tagged("$:bytes", _b64(value))
    if kind is list or _is_stream(value):
        return "[" + ",".join(text for _, text in _elements(value, depth, room)) + "]"
    if kind is CsvRow and not all(type(part) is str for pair in value.items() for part in pair):
        return _object(value, depth, room)  # a handler has put other values in it
    if kind in _TAGGED:
        tag, pack = _TAGGED[kind]
        return _tagged(tag, pack(value))
    text = _text(value.plain if kind is _Noted else plain(value), depth, room)
    # The mark spares plain elements a search for records.
    return text if field_names(kind) is None else text + _NOTE


def _key(key: Any) -> str:
    if type(key) is str:
        if not key.isascii() and _SURROGATE.search(key):
            return _quote("$~" + _pack_str(key))
        return _quote("$" + key if key[:1] == "$" else key)
    if type(key) is int:
        return f'"$#{key}"' if -_BIG < key < _BIG else f'"$#{key:#x}"'
    if (isinstance(key, Enum | str | int) and not isinstance(key, bool)) or is_numpy_scalar(key):
        return _key(plain(key))
    raise Refused(f"has a key of type {type(key).__name__}: keys must be str or int")


def _object(mapping: dict[Any, Any], depth: int, room: int) -> str:
    if depth >= MAX_DEPTH:
        raise _PastLimit(_TOO_DEEP)
    members = []
    for key, value in mapping.items():
        name = _key(key)
        try:
            member = f"{name}:{_text(value, depth + 1, room)}"
        except Refused as refusal:
            refusal.path.append(key)
            raise
        room -= len(member) + 1
        if room < 0:
            raise _PastLimit(_TOO_LARGE)
        members.append(member)
    return "{" + ",".join(members) + "}"


def _elements(values: Iterable[Any], depth: int, room: int) -> Iterator[tuple[Any, str]]:
    """Each element with its text, one at a time, so that an endless iterator is stopped in bounded memory."""
    if depth >= MAX_DEPTH:
        raise _PastLimit(_TOO_DEEP)
    for position, value in enumerate(values):
        try:
            text = _text(value, depth + 1, room)
        except Refused as refusal:
            refusal.path.append(position)
            raise
        room -= len(text) + 1
        if room < 0:
            raise _PastLimit(_TOO_LARGE)
        yield value, text


def _explained(problem: Exception, name: str, max_bytes: int) -> Exception:
    if isinstance(problem, Refused):
        steps = (
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!r}]"
            for step in reversed(problem.path)
        )
        return UnstorableValue(f"{name}{''.join(steps)} {problem.problem}")
    return LimitExceeded(f"{name} {str(problem).format(max_bytes)}")


def encode(value: Any, name: str, max_bytes: int) -> str:
    """The text of `value`. `name` starts the path in an error message."""
    try:
        text = _text(value, 0, max_bytes).replace(_NOTE, "")
        if len(text) > max_bytes:
            raise _PastLimit(_TOO_LARGE)
    except (Refused, _PastLimit) as problem:
        raise _explained(problem, name, max_bytes) from None
    return text


def as_elements(value: Any) -> Iterable[Any] | None:
    """The elements of a value that is stored as a list; None for any other value."""
    if type(value) is list or _is_stream(value):
        return value  # type: ignore[no-any-return]
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable | Enum):
        return None
    try:
        return as_elements(plain(value))
    except Refused:
        return None


def as_dict(values: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    """The members of a mapping that is stored key by key."""
    try:
        members: dict[Any, Any] = values if type(values) is dict else plain(values)
    except Refused as problem:
        raise _explained(problem, name, 0) from None
    return members


def encode_elements(values: Iterable[Any], name: str, max_bytes: int) -> Iterator[str]:
    """The texts of a list's elements, with their notes."""
    try:
        for value, text in _elements(values, 0, max_bytes):
            yield _noted(value, text, max_bytes) if _NOTE in text else text
    except (Refused, _PastLimit) as problem:
        raise _explained(problem, name, max_bytes) from None


def _noted(value: Any, marked: str, max_bytes: int) -> str:
    text = marked.replace(_NOTE, "")
    try:
        shape, data = (value.shape, value.data) if type(value) is _Noted else describe(value, decode(text))
        exact = _text(data, 0, max_bytes)
        # A shape is nested up to three times as deep as its value.
        note = _text(shape, -2 * MAX_DEPTH, max_bytes) + _NOTE + ("" if exact == text else exact)
    except Exception as problem:  # the list may be for a reader that needs only the plain form
        note = json.dumps({"lost": str(problem) if type(problem) is Lost else "item"})
    return text + _NOTE + _as_blanks(note)


@lru_cache(4)  # the elements of a list mostly have one note
def _as_blanks(note: str) -> str:
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=_COMMON_IN_NOTES)
    return "".join(map(_BYTES_AS_BLANKS.__getitem__, deflater.compress(note.encode()) + deflater.flush()))


def decode_shaped(text: str) -> tuple[Shape, Any]:
    """An element's shape, and the data that goes with it."""
    if _NOTE not in text:
        return {}, decode(text)
    text, _, blanks = text.partition(_NOTE)
    deflated = int(blanks.translate(_BLANKS_AS_DIGITS), 4).to_bytes(len(blanks) // 4)
    note = zlib.decompressobj(-zlib.MAX_WBITS, _COMMON_IN_NOTES).decompress(deflated).decode()
    shape, _, exact = note.partition(_NOTE)
    return decode(shape), decode(exact or text)


def decode_to_store(text: str) -> Any:
    """An element that is to become a value of its own. If it is a list, its elements keep their share of the note."""
    value = decode(text)
    if type(value) is not list or _NOTE not in text:
        return value
    shape, data = decode_shaped(text)
    while "of" in shape:
        shape = shape["of"]
    if "lost" in shape:
        return [_Noted(element, shape, None) for element in value]
    parts = shape.get("parts", {}) if type(data) is list else {}
    return [_Noted(element, parts[at], data[at]) if at in parts else element for at, element in enumerate(value)]


def without_notes(text: str) -> str:
    return _NOTES.sub("", text)


def _restore(members: dict[str, Any]) -> Any:
    for key in members:
        if key[:1] == "$":
            break
    else:
        return members
    if key in _READERS:
        return _READERS[key](members[key])
    return {_KEY_READERS[key[:2]](key[2:]) if key[:1] == "$" else key: value for key, value in members.items()}


_read_plain = json.JSONDecoder().raw_decode
_read_marked = json.JSONDecoder(object_hook=_restore).raw_decode


def decode(text: str) -> Any:
    return (_read_marked if _MARKER in text else _read_plain)(text)[0]


def decode_all(texts: Iterable[str]) -> list[Any]:
    values: list[Any] = decode(f"[{','.join(texts)}]")
    return values


def canonical(pages: Sequence[str]) -> Iterator[str]:
    """A form of a value's pages in which equal dicts are equal whatever their order, in pieces of a page at most."""
    has_dicts = any("{" in page for page in pages)
    start, separator, end = ("[", ", ", "]") if has_dicts else ("", ",\n", "")
    yield start
    for number, page in enumerate(pages):
        yield separator if number else ""
        yield json.dumps(json.loads(f"[{page}]"), sort_keys=True)[1:-1] if has_dicts else page
    yield end

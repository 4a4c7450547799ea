"""How state keys are stored: short values inline, long ones in immutable pages named by their content.

A ref is the value's text, `["pages", digest, length or None, size]`, or
`["aggregate", run id, visit, settled, key]` for a fan-out's result, which is built from its branch rows.
A list keeps one element to a line, so a slot reads its own items without parsing the rest.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from ..errors import LimitExceeded, UnstorableValue
from ..records import Page, Ref, Refs, Visit
from . import codec

NEXT_STEP: Final = "_next_step"
PAGES = "pages"
AGGREGATE = "aggregate"
ELEMENT_BREAK = ",\n"
_INLINE_BYTES = 200
_PAGE_BYTES = 256 * 1024
_PAGE_ELEMENTS = 1000
# Marks a branch's output as the refs that a step wrote, not one value. No JSON text starts with it.
_WRITES = "@"


def digest(*parts: str) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode("utf-8", "surrogatepass"))
        hasher.update(b"\xff")
    return hasher.hexdigest()[:40]


@dataclass(frozen=True, slots=True)
class Packer:
    """Encodes values within the project's limit and the database's."""

    max_bytes: int
    database_bytes: int
    database_limit: str

    def text(self, value: Any, name: str) -> str:
        return self.fitting(codec.encode(value, name, self.max_bytes), name)

    def fitting(self, text: str, name: str) -> str:
        size = len(text)
        # Drivers escape these characters, and the database counts the escaped length.
        if size * 2 > self.database_bytes and size + sum(map(text.count, "\"'\\\n")) > self.database_bytes:
            raise LimitExceeded(f"{name} takes {size:,} bytes, too many for {self.database_limit}.")
        return text

    def value(self, value: Any, name: str) -> tuple[Ref, list[Page]]:
        elements = codec.as_elements(value)
        if elements is None:
            text = self.text(value, name)
            if len(text) <= _INLINE_BYTES:
                return text, []
            key = digest(text)
            return [PAGES, key, None, len(text)], [Page(key, 0, 0, text)]
        spans = list(_paginate(codec.encode_elements(elements, name, self.max_bytes)))
        texts = [self.fitting(text, f"{name}[{first}]") for first, _, text in spans]
        size = sum(map(len, texts))
        if size <= _INLINE_BYTES:
            return f"[{''.join(texts)}]", []
        key = digest("list", *texts)
        return [PAGES, key, spans[-1][1] + 1, size], [Page(key, *span) for span in spans]

    def mapping(self, values: Mapping[Any, Any]) -> tuple[Refs, list[Page]]:
        refs: Refs = {}
        pages: list[Page] = []
        for key, value in values.items():
            if not isinstance(key, str):
                raise UnstorableValue(f"The state's keys must be str, and {key!r} is not.")
            refs[str.__str__(key)], more = self.value(value, key)
            pages += more
        return refs, pages


def _paginate(runs: Iterable[list[str]]) -> Iterator[tuple[int, int, str]]:
    first = 0
    page: list[str] = []
    size = 0
    for run in runs:
        # Taking a run whole where it fits spares a Python step for each element.
        for part in [run] if sum(map(len, run)) <= _PAGE_BYTES else ([text] for text in run):
            part_size = sum(map(len, part))
            if page and (size + part_size > _PAGE_BYTES or len(page) + len(part) > _PAGE_ELEMENTS):
                yield first, first + len(page) - 1, ELEMENT_BREAK.join(page)
                first, page, size = first + len(page), [], 0
            page += part
            size += part_size
    if page:
        yield first, first + len(page) - 1, ELEMENT_BREAK.join(page)


def fingerprint(refs: Refs, pages: Iterable[Page]) -> str:
    """Equal for equal mappings, whatever the order of their keys."""
    texts: dict[str, dict[int, str]] = {}
    for page in pages:
        texts.setdefault(page.digest, {})[page.first] = page.text
    parts = []
    for key, ref in sorted(refs.items()):
        if isinstance(ref, str):
            parts += [key, codec.canonical(ref)]
        else:
            whole = ELEMENT_BREAK.join(texts[ref[1]].values())
            parts += [key, str(ref[2]), codec.canonical(whole)]
    return digest(*parts)


def inline_elements(text: str) -> list[str]:
    return text[1:-1].split(ELEMENT_BREAK) if text != "[]" else []


def list_length(ref: Ref) -> int | None:
    """The length of the list that `ref` stands for; None if it is not a list."""
    if isinstance(ref, str):
        return len(inline_elements(ref)) if ref.startswith("[") else None
    return ref[2] if ref[0] == PAGES else None


def aggregate_ref(visit: Visit, *, settled: bool) -> Ref:
    return [AGGREGATE, visit.run_id, visit.number, settled, visit.key]


def writes_to_output(writes: Refs) -> str:
    return _WRITES + json.dumps(writes, separators=(",", ":"))


def holds_writes(output: str) -> bool:
    return output.startswith(_WRITES)


def output_to_writes(output: str) -> Refs:
    writes: Refs = json.loads(output[1:])
    return writes

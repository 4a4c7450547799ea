"""Turning values into refs and pages: short values inline, long ones in immutable pages named by their content.

A list keeps one element to a line, so a slot reads its own items without parsing the rest.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import LimitExceeded, UnstorableValue
from ..records import Page, Paged, PagedList, Ref, Refs, Segment
from . import codec
from .refs import ELEMENT_BREAK, digest

_INLINE_BYTES = 200
_PAGE_BYTES = 256 * 1024
_PAGE_ELEMENTS = 1000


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
            return Paged(key, len(text)), [Page(key, 0, 0, text)]
        spans = list(_paginate(codec.encode_elements(elements, name, self.max_bytes)))
        texts = [self.fitting(text, f"{name}[{first}]") for first, _, text in spans]
        size = sum(map(len, texts))
        if size <= _INLINE_BYTES:
            return f"[{''.join(texts)}]", []
        key = digest("list", *texts)
        return PagedList((Segment(key, spans[-1][1] + 1),), size), [Page(key, *span) for span in spans]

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
        elif isinstance(ref, Paged):
            parts += [key, "None", codec.canonical(texts[ref.digest][0])]
        elif isinstance(ref, PagedList):
            whole = ELEMENT_BREAK.join(texts[ref.segments[0].digest].values())
            parts += [key, str(ref.length), codec.canonical(whole)]
    return digest(*parts)

"""Finding a step's branches by the text of their items, as the pages show those: without what is masked."""

import re
from collections.abc import Iterator
from functools import cache

from queuety_celery.batching import in_batches
from queuety_celery.records import refs
from queuety_celery.records.values import Items, PagedList, SourceItems
from queuety_celery.status.lookup import read
from queuety_celery.values import codec, pages

from ..masking import is_secret, masked
from .item_phrase import Phrase, encoded

# What one request may look through, in characters, and how many times as much a character costs in a page that has
# keys, or secret ones. How far a search gets must not depend on the phrase, or that would give a secret away.
_BUDGET = 60_000_000
_COST_WITH_KEYS, _COST_WITH_SECRETS = 3, 16
_COST_OF_AN_ITEM = 15
_KEY = re.compile(r'"([^"]*)":')
_CSV_HEADER = re.compile(r'"\$:row":\[\[(.*?)\],\[')


class ItemSearch:
    """One search of one step's items."""

    def __init__(self, items: Items, family: int, phrase: Phrase) -> None:
        self._items, self._family, self._phrase = items, family, phrase
        self._is_secret = cache(is_secret)

    def some(self, start: int, limit: int) -> tuple[list[int], int | None]:
        """The indexes of the first matches, and where to go on if there may be more."""
        found, spent = list[int](), 0
        for first, text in self._pages(start):
            if spent > _BUDGET:
                return found, first
            has_secrets = self._has_secrets(text)
            spent += len(text) * (_COST_WITH_SECRETS if has_secrets else _COST_WITH_KEYS if '":' in text else 1)
            spent += text.count(refs.ELEMENT_BREAK) * _COST_OF_AN_ITEM
            for index in self._matches(first, text, start, has_secrets=has_secrets):
                if len(found) == limit:
                    return found, index
                found.append(index)
        return found, None

    def in_groups(self, size: int) -> Iterator[list[int]]:
        """The indexes of all matches, however long that takes."""
        for first, text in self._pages(0):
            yield from in_batches(self._matches(first, text, 0, has_secrets=self._has_secrets(text)), size)

    def _pages(self, start: int) -> Iterator[tuple[int, str]]:
        if isinstance(items := self._items, str):
            return iter([(0, items[1:-1])] if items[1:-1] else [])
        assert isinstance(items, PagedList | SourceItems)
        return pages.of_list(read, self._family, items, start)

    def _has_secrets(self, text: str) -> bool:
        """A guess, which spares most items the time that masking takes."""
        if '":' not in text:
            return False
        return any(map(self._is_secret, {*_KEY.findall(text), *_CSV_HEADER.findall(text)}))

    def _matches(self, first: int, text: str, start: int, *, has_secrets: bool) -> Iterator[int]:
        if not self._phrase.may_be_on(text):
            return
        texts = codec.without_notes(text).split(refs.ELEMENT_BREAK)
        values, may_be_in = codec.decode_all(texts), self._phrase.may_be_in
        if has_secrets:
            values = list(map(masked, values))
            texts = list(map(encoded, values))
        for index, value, element in zip(range(first, first + len(values)), values, texts, strict=True):
            # Whatever the guess, only a masked item decides.
            if index >= start and may_be_in(value, element) and self._phrase.is_in(masked(value)):
                yield index

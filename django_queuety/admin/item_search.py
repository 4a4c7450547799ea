"""Finding a step's branches by the text of their items, as the pages show those: without what is masked."""

import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from operator import methodcaller
from typing import Any

from queuety_celery.backend import get_backend
from queuety_celery.records import Items, PagedList, SourceItems, refs
from queuety_celery.values import codec

from .previews import is_secret, masked

_PAGES_PER_READ = 16
# What one request may look through, in characters, and how many times as much a character costs in a page that has
# keys, or secret ones. How far a search gets must not depend on the phrase, or that would give a secret away.
_BUDGET = 240_000_000
_COST_WITH_KEYS, _COST_WITH_SECRETS = 4, 16
_KEY = re.compile(r'"([^"]*)":')


def _pages(items: Items, family: int, start: int) -> Iterator[tuple[int, str]]:
    """The index of each page's first item, and its text."""
    if isinstance(items, str):
        yield 0, items[1:-1]
        return
    assert isinstance(items, PagedList | SourceItems)
    offset, read = 0, get_backend().shared_store.read
    for digest, length in items.segments if isinstance(items, PagedList) else [(items.digest, sys.maxsize)]:
        position = max(start - offset, 0)
        while position < length and (pages := read(methodcaller("pages", family, digest, position, _PAGES_PER_READ))):
            yield from ((offset + page.first, page.text) for page in pages)
            position = pages[-1].last + 1
        offset += length


def search_items(items: Items, family: int, phrase: str, start: int, limit: int) -> tuple[list[int], int | None]:
    """Their indexes, and where to go on if there may be more. Letters from A to Z match in either case."""
    wanted, found, spent = json.dumps(phrase)[1:-1].lower(), list[int](), 0
    is_secret_key = cache(is_secret)

    def without_secrets(members: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in members.items() if not is_secret_key(key)}

    for first, text in _pages(items, family, start):
        if spent > _BUDGET:
            return found, first
        has_keys = '":' in text
        has_secrets = has_keys and any(map(is_secret_key, set(_KEY.findall(text))))
        spent += len(text) * (_COST_WITH_SECRETS if has_secrets else _COST_WITH_KEYS if has_keys else 1)
        visible = json.dumps(json.loads(f"[{text}]", object_hook=without_secrets)) if has_secrets else text
        if wanted not in visible.lower():
            continue
        for index, element in enumerate(text.split(refs.ELEMENT_BREAK), first):
            if index >= start and wanted in element.lower() and _shows(element, wanted):
                if len(found) == limit:
                    return found, index
                found.append(index)
    return found, None


def _shows(element: str, wanted: str) -> bool:
    return wanted in codec.encode(masked(codec.decode(element)), "item", sys.maxsize).lower()

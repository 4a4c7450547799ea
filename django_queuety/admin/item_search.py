"""Finding a step's branches by the text of their items, as the pages show those: without what is masked."""

import json
import re
import sys
from functools import cache
from typing import Any

from queuety_celery.backend import get_backend
from queuety_celery.records import refs
from queuety_celery.records.values import Items, PagedList, SourceItems
from queuety_celery.values import codec, pages

from ..masking import is_secret, masked

# What one request may look through, in characters, and how many times as much a character costs in a page that has
# keys, or secret ones. How far a search gets must not depend on the phrase, or that would give a secret away.
_BUDGET = 240_000_000
_COST_WITH_KEYS, _COST_WITH_SECRETS = 4, 16
_KEY = re.compile(r'"([^"]*)":')


def search_items(items: Items, family: int, phrase: str, start: int, limit: int) -> tuple[list[int], int | None]:
    """Their indexes, and where to go on if there may be more. Letters from A to Z match in either case."""
    wanted, found, spent = json.dumps(phrase)[1:-1].lower(), list[int](), 0
    is_secret_key = cache(is_secret)

    def without_secrets(members: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in members.items() if not is_secret_key(key)}

    assert isinstance(items, str | PagedList | SourceItems)
    read = get_backend().shared_store.read
    for first, text in [(0, items[1:-1])] if isinstance(items, str) else pages.of_list(read, family, items, start):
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

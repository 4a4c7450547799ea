"""JSON a line at a time, so that the results of a source are never all in memory."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from queuety_celery.values.sequences import StoredSequence


def _is_lazy(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_lazy, value.values() if isinstance(value, dict) else value))
    return isinstance(value, StoredSequence)


def json_lines(
    value: Any, encode: Callable[[Any], str], on_load: Callable[[Any], Any] = lambda entry: entry
) -> Iterator[str]:
    """`encode` gives the JSON of a part that is all in memory. `on_load` sees each entry that is read meanwhile."""

    def lines(part: Any, indent: str, label: str, comma: str) -> Iterator[str]:
        if not _is_lazy(part):
            yield from (indent + line for line in f"{label}{encode(part)}{comma}".split("\n"))
            return
        if isinstance(part, dict):
            brackets, members = "{}", ((f"{json.dumps(key)}: ", member) for key, member in part.items())
        else:
            entries = map(on_load, part) if isinstance(part, StoredSequence) else part
            brackets, members = "[]", (("", entry) for entry in entries)
        yield indent + label + brackets[0]
        following = next(members, None)
        while member := following:
            following = next(members, None)
            yield from lines(member[1], f"{indent}  ", member[0], "," if following else "")
        yield indent + brackets[1] + comma

    return lines(value, "", "", "")

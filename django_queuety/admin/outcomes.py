"""Telling the operator what an action did to each run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from django.contrib import messages
from django.utils.html import format_html, format_html_join

from ..templatetags.queuety_admin import counted

_NAMED_AT_ONCE = 8
# "Select all" may mean millions.
_MOST_NAMED = 1000


class Outcomes:
    """Owns the ids of the runs that one action has done, found done, and skipped for each reason."""

    def __init__(self, verb: str, link: Callable[[int], str]) -> None:
        self.done: list[int] = []
        self.already_done: list[int] = []
        self._skipped: dict[str, list[int]] = defaultdict(list)
        self._verb = verb
        self._link = link

    def skip(self, run_id: int, reason: str) -> None:
        # Runs are grouped by reason, so one that names its own run must not set it apart.
        self._skipped[reason.replace(f"Run {run_id} ", "It ").rstrip(".")].append(run_id)

    def messages(self) -> Iterator[tuple[int, str]]:
        if self.done:
            yield messages.SUCCESS, self._sentence(self._verb.capitalize(), self.done)
        if self.already_done:
            yield messages.INFO, self._sentence(f"Already {self._verb}:", self.already_done)
        by_size = sorted(self._skipped.items(), key=lambda group: -len(group[1]))
        sentences = [self._sentence("Skipped", run_ids, f": {reason}") for reason, run_ids in by_size]
        yield from ((messages.WARNING, sentence) for sentence in sentences[:_NAMED_AT_ONCE])
        if others := sentences[_NAMED_AT_ONCE:]:
            summary = f"Skipped {counted(sum(len(ids) for _, ids in by_size[_NAMED_AT_ONCE:]), 'more run')}."
            yield messages.WARNING, _folded(summary, format_html_join("", "<div>{}</div>", zip(others)))

    def _sentence(self, verb: str, run_ids: Sequence[int], reason: str = "") -> str:
        links = format_html_join(", ", "{}", zip(map(self._link, sorted(run_ids)[:_MOST_NAMED])))
        if len(run_ids) == 1:
            return format_html("{} run {}{}.", verb, links, reason)
        if len(run_ids) <= _NAMED_AT_ONCE:
            return format_html("{} {} ({}){}.", verb, counted(len(run_ids), "run"), links, reason)
        rest = f", and {len(run_ids) - _MOST_NAMED:,} more" if len(run_ids) > _MOST_NAMED else ""
        return _folded(f"{verb} {counted(len(run_ids), 'run')}{reason}.", format_html("{}{}", links, rest))


def _folded(summary: str, rest: str) -> str:
    return format_html("<details><summary>{}</summary> {}</details>", summary, rest)

"""The `GroupResult` of a durable chord's or group's members."""

from collections.abc import Mapping
from typing import Any

from celery.result import GroupResult
from vine import barrier

from ..definition.completion import ForEachMode


class _LateBarrier(barrier):
    """Celery's own subscribes to every member in the result backend at once. This waits until someone asks."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._unsubscribed = results

    def finalize(self) -> None:
        results, self._unsubscribed = self._unsubscribed, []
        for result in results:
            if not result.on_ready.ready:  # or it would be counted twice
                self.add(result)
        super().finalize()


def group_result(app: Any, group_id: str, results: list[Any]) -> Any:
    all_ready = _LateBarrier(results)
    result = app.GroupResult(group_id, results, ready_barrier=all_ready)
    on_ready = result.on_ready

    def then(callback: Any, on_error: Any = None, weak: bool = False) -> Any:
        all_ready.finalize()
        return on_ready.then(callback, on_error)

    result.then = then
    return result


def sent_group_result(app: Any, group_id: str, results: list[Any]) -> Any:
    """As it sends a group, Celery unwraps the result of an only member that itself ends in a group."""
    is_lone = len(results) == 1 and isinstance(results[0], GroupResult)
    return results[0] if is_lone else group_result(app, group_id, results)


def raise_only_what_counts(header_result: Any, settings: Mapping[str, Any]) -> None:
    """A body's `get()` raises any error that it finds among the members. That is right only if it fails the chord."""
    if settings["mode"] != ForEachMode.ALL:
        header_result.maybe_throw = lambda *args, **kwargs: None
        header_result.parent = None  # an unwrapped member has its earlier tasks there

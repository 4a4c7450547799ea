"""How many branches a slot takes at once: one, until this process has seen the handler be quick."""

from ..definition.steps import Call

# A batch this long still ends inside its start window, so the watchdog seldom has to break one up.
_BATCH_SECONDS = 0.065
_MAX_BATCH = 1000
_GROWTH = 8


class Pace:
    def __init__(self, warm_up: int = 0) -> None:
        self._sizes: dict[str, int] = {}
        self._warm_up = warm_up

    def size(self, call: Call) -> int:
        options = call.options
        if call.handler.is_async:
            return min(options.per_slot, options.max_batch or options.per_slot)
        if options.atomic or options.max_attempts == 1 or self._warm_up > 0:
            return 1
        return min(self._sizes.get(call.handler.path, 1), options.max_batch or _MAX_BATCH)

    def observe(self, call: Call, finished: int, seconds: float) -> None:
        self._warm_up -= finished
        path = call.handler.path
        would_fit = int(finished * _BATCH_SECONDS / max(seconds, 1e-9))
        proven = max(self._sizes.get(path, 1), finished * _GROWTH)
        self._sizes[path] = max(1, min(would_fit, proven, _MAX_BATCH))

    def forget(self, call: Call) -> None:
        self._sizes.pop(call.handler.path, None)

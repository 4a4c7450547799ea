"""How many branches make a batch: one, until this process has seen the handler be quick."""

from ..definition.steps import Call

# A batch this long still ends inside its start window, so it seldom has to ask whether it may go on.
_BATCH_SECONDS = 0.065
_MAX_BATCH = 1000
_GROWTH = 8
# The weight that a batch keeps each time another ends. Sizes that jumped about would have ranges cut again and again.
_DECAY = 0.75


class BatchSizer:
    """Owns what one process has learnt of its handlers' speed. The first `warm_up` branches teach it nothing."""

    def __init__(self, warm_up: int = 0) -> None:
        self._sizes: dict[str, int] = {}
        self._seen: dict[str, tuple[float, float]] = {}  # branches and their seconds
        self._warm_up = warm_up

    def size(self, call: Call) -> int | None:
        return 1 if self._warm_up > 0 else self._sizes.get(call.handler.path)

    def observe(self, call: Call, finished: int, seconds: float) -> None:
        self._warm_up -= finished
        path = call.handler.path
        branches, total = self._seen.get(path, (0, 0))
        branches, total = branches * _DECAY + finished, total * _DECAY + seconds
        if path in self._sizes:  # the first of all may have had to import or connect
            self._seen[path] = branches, total
        would_fit = int(branches * _BATCH_SECONDS / max(total, 1e-9))
        proven = max(self._sizes.get(path, 1) + finished, finished * _GROWTH)
        self._sizes[path] = max(1, min(would_fit, proven, _MAX_BATCH))

    def note_stall(self, call: Call) -> None:
        self._sizes[call.handler.path] = 1
        self._seen.pop(call.handler.path, None)

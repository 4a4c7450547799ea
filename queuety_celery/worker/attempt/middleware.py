"""Running an attempt inside a list of context managers."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from ..failures.exception_reading import original, restorer, traceback_of
from ..pool.pool_process import interruptible


class Nested:
    """Enters context managers in order and leaves them in reverse, around sync or async code. Use each one once.

    Unlike with `ExitStack`, a manager can replace an error but not swallow it, and each is given the error itself even
    if that is frozen. `managers` may be a generator, so that each is made inside those before it.
    """

    def __init__(self, managers: Iterable[AbstractContextManager[Any]]) -> None:
        self._managers = managers
        self._entered: list[AbstractContextManager[Any]] = []

    @interruptible
    def __enter__(self) -> None:
        try:
            for manager in self._managers:
                if not (hasattr(manager, "__enter__") and hasattr(manager, "__exit__")):
                    raise TypeError(f"A middleware must return a context manager, not {type(manager).__name__}.")
                manager.__enter__()
                self._entered.append(manager)
        except BaseException as error:
            self._leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        details: Any = (None, None, None)
        restore = None
        if error is not None:
            error = original(error)
            details, restore = (type(error), error, traceback_of(error)), restorer(error)
        while self._entered:
            try:
                self._entered.pop().__exit__(*details)
            except BaseException as raised:
                if original(raised) is not error:
                    self._leave(raised)  # here, so that it is what sys.exc_info() gives the other managers
                    raise
            if restore:
                restore()

"""All of the engine's SQL. It is raw, because building a query in an ORM costs more than running it.

The store obeys and decides nothing, and sees values only as text. A `Reader` changes nothing, a `Transaction` may
lock a run, and `UnlockedWrites` never does. The Django app gives them a `Session` for its database.

Lock order: one run's row; then that run's steps, ranges and branches; then concurrency keys, by name. No transaction
locks two runs that others can see. `UnlockedWrites` locks no run, and never waits for a range that it does not hold.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from .overview import RunFilter
from .reader import Reader
from .session import DuplicateKey
from .transaction import RunBusy, Transaction
from .unlocked_writes import Taken, UnlockedWrites

__all__ = ["DuplicateKey", "Reader", "RunBusy", "RunFilter", "Store", "Taken", "Transaction", "UnlockedWrites"]

T = TypeVar("T")


class Store(Protocol):
    """One way to reach the database. Each `work` may be called again, after a deadlock."""

    def read(self, work: Callable[[Reader], T]) -> T: ...
    def write_unlocked(self, work: Callable[[UnlockedWrites], T], *, autocommit: bool = False) -> T:
        """`work` must read nothing before its last statement, since a read may commit what has gone before.

        With `autocommit`, its statements need not commit together, which may save the round trip of a COMMIT.
        """

    def write(self, work: Callable[[Transaction], T], after_commit: Callable[[T], None] | None = None) -> T: ...
    def in_transaction(self) -> bool: ...

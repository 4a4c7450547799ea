"""The engine: takes a turn on a run, and carries out its effects once the turn has committed."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ..backend import get_backend
from ..definition.steps import Call
from ..definition.stored import definition_of
from ..errors import DatabaseUnavailable, RunNotFound
from ..records import MissingHandler, Report
from ..store import Store, Transaction
from ..transport.broker import publisher
from . import stopping
from .advance import advance
from .announce import announce, message_started
from .children import read_letters
from .claim import Ask, Grant, claim
from .count import count_reports
from .turn import MAX_ADDRESSEES, Effects, Turn

T = TypeVar("T")


def publish(effects: Effects) -> None:
    if effects.groups or effects.revoked:
        publisher.publish(effects.groups, effects.revoked)


class Exchange(NamedTuple):
    counted: int  # successes
    grant: Grant | None


@dataclass(frozen=True)
class Engine:
    store: Store
    deliver: Callable[[Effects], None] = publish
    # Work is done in the caller's own thread and transaction: no broker, no pacing, no commit to wait for.
    inline: bool = False

    def transact(self, work: Callable[[Transaction, Effects], T], pending: deque[int] | None = None) -> T:
        def with_effects(tx: Transaction) -> tuple[T, Effects]:
            effects = Effects()
            return work(tx, effects), effects

        def after_commit(done: tuple[T, Effects]) -> None:
            self._carry_out(done[1], pending)

        done = self.store.write(with_effects, None if self.inline else after_commit)
        if self.inline:
            after_commit(done)
        return done[0]

    def turn(self, run_id: int, action: Callable[[Turn], T], *, wait: bool = True) -> T:
        """Bring the run up to date, apply `action`, and see to what follows from it.

        Without `wait`, a run that is locked raises `RunNotFound` like one that does not exist.
        """

        def up_to_date(turn: Turn) -> T:
            advance(turn)
            return action(turn)

        return self.transact(self._on_run(run_id, up_to_date, wait=wait))

    def tend(self, run_id: int, pending: deque[int] | None = None) -> None:
        """Act on the run's letters and timers."""
        self.transact(self._on_run(run_id, lambda turn: None), pending)

    def exchange(
        self,
        run_id: int,
        reports: Sequence[Report],
        ask: Ask | None,
        batch_size: Callable[[Call], int],
        *,
        message_id: str | None = None,
        missing: MissingHandler | None = None,
    ) -> Exchange:
        """A slot's one transaction: report what it has done, and take what is next. Safe to repeat."""
        # If an earlier try committed unknown to the slot, it left a claim under this token.
        all_reports = [*reports, Report(ask.token)] if ask else reports

        def action(turn: Turn) -> Exchange:
            turn.batch_size = batch_size
            if message_id:
                message_started(turn, message_id)
            counted = count_reports(turn, all_reports)
            if missing:
                stopping.handler_missing(turn, *missing)
            advance(turn)
            return Exchange(counted, claim(turn, ask) if ask else None)

        return self.transact(self._on_run(run_id, action, [report.token for report in all_reports]))

    def _on_run(
        self, run_id: int, action: Callable[[Turn], T], tokens: Sequence[str] = (), *, wait: bool = True
    ) -> Callable[[Transaction, Effects], T]:
        def work(tx: Transaction, effects: Effects) -> T:
            locked = tx.lock(run_id, tokens, wait=wait)
            if locked is None:
                raise RunNotFound(run_id)
            run, visit, now, claims = locked
            turn = Turn(
                tx=tx,
                run=run,
                definition=definition_of(run, tx),
                effects=effects,
                now=now,
                claims=claims,
                paced=not self.inline,
            )
            turn.visit = visit
            if self.inline:
                visit.messages = ()
            read_letters(turn)
            result = action(turn)
            advance(turn)
            announce(turn)
            return result

        return work

    def _carry_out(self, effects: Effects, pending: deque[int] | None) -> None:
        self.deliver(effects)
        for event in effects.events:
            get_backend().notify(event)
        if pending is not None:
            pending += effects.addressees
        elif effects.addressees:
            self._deliver_letters(deque(effects.addressees))

    def _deliver_letters(self, pending: deque[int]) -> None:
        """Spare the addressees the wait for a sweeper, within reason."""
        for _ in range(MAX_ADDRESSEES):
            if not pending:
                return
            try:
                self.tend(pending.popleft(), pending)
            except (RunNotFound, DatabaseUnavailable):
                return

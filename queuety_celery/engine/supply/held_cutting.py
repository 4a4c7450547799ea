"""The cutters for a step that is held. Each lets through only the one call that could end the hold."""

from ...records.branches import Attempt
from ...records.ranges import Range
from ..counting import outages, sources
from ..transaction import RunTransaction
from . import holds
from .budget import Budget
from .cutting import Cutter, next_attempt

# A source is read further ahead for each probe, to find items behind a stretch of bad ones.
_READ_AHEAD = (400, 1600, 6400)
# Every so many probes, one takes an item that has been tried or handed back.
_STORED_TURN = 4
_MAX_TAKEN_AHEAD = 1000
# Steps of this size around a circle spread out most evenly, however many are taken.
_GOLDEN = 0.618034


def held_cutter(txn: RunTransaction) -> Cutter | None:
    if holds.awaits_check(txn):
        return CheckCutter(txn)
    return ProbeCutter(txn) if outages.current(txn.step) else None


class CheckCutter(Cutter):
    """For a step whose `hold_while` has said to wait, or has not answered lately."""

    knows_range_size = True

    def cut(self, budget: Budget) -> None:
        self._add_check()

    def must_withdraw(self) -> bool:
        return not all(self._allows(range_) for range_ in self._txn.free_ranges())

    def _allows(self, range_: Range) -> bool:
        return range_.is_check

    def offers_wanted(self) -> int:
        return 1


class ProbeCutter(CheckCutter):
    """For a step in an outage: one item at a time, from far apart, since the next ones may only be bad."""

    def _allows(self, range_: Range) -> bool:
        return not range_.has_branches or outages.is_probe(self._step, range_)

    def cut(self, budget: Budget) -> None:
        txn, step, outage = self._txn, self._step, outages.current(self._step)
        assert outage
        self._add_check()
        # The range of a call that has timed out is empty.
        if any(self._allows(range_) and range_.size and not range_.is_check for range_ in txn.ranges(step)):
            return
        wanted = _READ_AHEAD[min(outage.probes, len(_READ_AHEAD) - 1)]
        if sources.is_read_due(txn, wanted):
            self._add_read(wanted)
        elif attempt := self._choose(outage.probes):
            outages.update(step, probes=outage.probes + 1)
            self._add_listed([attempt])

    def _choose(self, number: int) -> Attempt | None:
        txn, step = self._txn, self._step
        # Every other one takes the last item, which is good wherever a bad stretch in the middle ends.
        fraction = (number + 1) / 2 * _GOLDEN % 1 if number % 2 else 1
        is_their_turn = not step.uncut or (number + 1) % _STORED_TURN == 0
        if is_their_turn and txn.has_due_rows and (row := txn.db.due_branch_at(step, txn.now, fraction)):
            return self._dequeue([next_attempt(row)])[0]
        if not step.uncut:
            return None
        taken = set(step.taken_ahead or ())
        fraction = 0 if len(taken) >= _MAX_TAKEN_AHEAD else 1 if step.has_more_pages else fraction
        furthest = step.cursor + int(fraction * (step.end - step.cursor - 1))
        index = next(index for index in range(furthest, step.cursor - 1, -1) if index not in taken)
        step.take_ahead([index])
        return Attempt(index)

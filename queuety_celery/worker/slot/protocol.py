"""What a slot does between two pieces of work. This is pure: `run_client` carries out each action.

Reports are stored first, without the run's lock. Whoever reports last therefore sees that nothing is left, in its look
or in its decision, so two last slots cannot each leave the step to the other. Only a slot that has had the whole step
to itself brings its report to the decision instead, which saves a commit. A report that is too large for its range's
row is stored by a decision of its own, which spreads it over many rows, and the slot then decides again.
"""

from enum import Enum, auto
from typing import NamedTuple

from ...records.ranges import RangeState, RangeSummary

# The one retry policy: how long a slot waits before each further try at a lock or an offer.
PAUSES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032)


class Action(Enum):
    EXCHANGE = auto()  # store any reports, offer a ready range in the place of each, and take what is on offer
    REPORT = auto()  # only store the reports, since a decision follows
    LOOK = auto()  # read what the step's ranges are doing
    DECIDE = auto()  # under the run's lock: count the reports, move the run on and lease what is next
    DEFER = auto()  # leave that to the maintenance thread
    ANNOUNCE = auto()  # send a wake-up, for the offer that this slot has made and will not take
    RECOVER = auto()  # find what was leased by a try whose reply never came
    WORK = auto()
    LEAVE = auto()


class Reply(Enum):
    """How an action went. A look gives a `RangeSummary` instead."""

    DONE = auto()
    GOT_WORK = auto()
    BUSY = auto()  # another transaction has the run's lock
    REFUSED = auto()  # by the database, as at a statement timeout, or by the engine
    LOST = auto()  # it may have been done, or may yet be


class Need(Enum):
    """Why the slot should make a decision, which says what it does if the lock is busy."""

    NONE = auto()
    SEEN = auto()  # a look showed it; the lock's holder may see to it, so try for an offer again
    LIKELY = auto()  # there is a failure to count or a range to cut again; defer it, and go on working
    URGENT = auto()  # a report may end the step, or there is no other way to get work; try again


class Known(NamedTuple):
    """What a slot knows, and has left to do."""

    has_reports: bool = False
    is_alone: bool = False  # its one report is on the whole step
    is_too_large: bool = False  # its one report, to wait on its range
    wants_work: bool = False
    knows_step: bool = True  # without which it can take nothing but under the lock
    need: Need = Need.NONE
    generation: str | None = None  # of the wake-up that has brought it, until it has had work
    owes_wake_up: bool = False  # it is giving its slot back to Celery
    todo: Action | None = None  # what the last reply calls for
    waits: int = 0
    pause: float = 0  # before the next action
    has_exchanged: bool = False
    has_work: bool = False
    is_in_doubt: bool = False  # a try that was lost may commit at any time
    must_recover: bool = False


def next_action(known: Known) -> Action:
    if known.must_recover:
        return Action.RECOVER
    if known.has_work:
        return Action.WORK
    if known.has_reports and (known.is_alone or known.is_too_large):
        return Action.DECIDE
    if known.has_reports:
        return Action.EXCHANGE if known.need is Need.NONE else Action.REPORT
    if known.todo:
        return known.todo
    if known.need is not Need.NONE:
        return Action.DECIDE
    return Action.EXCHANGE if known.wants_work and known.knows_step else Action.LEAVE


def after(known: Known, action: Action, reply: Reply | RangeSummary) -> Known:
    """What the slot knows once it has that reply."""
    is_in_doubt = known.is_in_doubt or (reply is Reply.LOST and known.wants_work)
    is_recovered = action is Action.RECOVER and reply is not Reply.LOST
    known = known._replace(
        pause=0, is_alone=False, is_in_doubt=is_in_doubt, must_recover=is_in_doubt and not is_recovered
    )
    if reply is Reply.GOT_WORK:  # the reports went before it, or with it
        return known._replace(has_work=True, has_reports=False)
    if reply is Reply.LOST or action is Action.RECOVER:
        return known
    if isinstance(reply, RangeSummary):
        return _after_look(known, reply)
    if action is Action.REPORT:
        return known._replace(has_reports=False, owes_wake_up=False)
    if action is Action.EXCHANGE:
        return known._replace(has_reports=False, has_exchanged=True, todo=Action.LOOK)
    if action is Action.DEFER:
        return known._replace(need=Need.NONE, todo=None)
    if reply is Reply.DONE:
        return known._replace(has_reports=False, todo=Action.LEAVE)
    if known.is_too_large and reply is Reply.BUSY:
        return known._replace(pause=PAUSES[-1])
    if known.has_reports:  # they must not wait with the decision
        return known._replace(is_too_large=False)
    if reply is Reply.REFUSED:
        return known._replace(todo=Action.DEFER, waits=len(PAUSES) + 1)
    if known.need is Need.LIKELY or known.waits >= len(PAUSES):
        return known._replace(todo=Action.DEFER, waits=known.waits + 1)
    return _later(known, Action.EXCHANGE if known.need is Need.SEEN else Action.DECIDE)


def _later(known: Known, action: Action) -> Known:
    return known._replace(todo=action, pause=PAUSES[known.waits], waits=known.waits + 1)


def _after_look(known: Known, seen: RangeSummary) -> Known:
    if known.owes_wake_up and seen.has_offer:
        return known._replace(todo=Action.ANNOUNCE)
    if _needs_decision(seen, is_continuing=known.wants_work and known.generation is None) and known.waits <= len(
        PAUSES
    ):
        return known._replace(need=Need.SEEN, todo=None)
    # Offers are locked for a moment while they are cut again. The new ones still count on this slot's wake-up.
    if known.generation and known.generation == seen.generation and seen.has_offer and known.waits < len(PAUSES):
        return _later(known, Action.EXCHANGE)
    return known._replace(todo=Action.LEAVE)


def _needs_decision(seen: RangeSummary, *, is_continuing: bool) -> bool:
    """Whether a slot that has no work must ask for the run's lock, or can leave that to others."""
    is_idle = RangeState.LEASED not in seen.states
    if is_idle and RangeState.REPORTED in seen.states:
        return True
    if not seen.accepting:
        return False
    if seen.states.isdisjoint((RangeState.READY, RangeState.OFFERED)):
        return seen.has_uncut_work
    return is_idle or (is_continuing and RangeState.READY in seen.states)

"""What a slot does next, given what it knows. Each row is a dialogue: an action, and the reply that it gets."""

import itertools

import pytest

from queuety_celery.records.ranges import RangeState, RangeSummary
from queuety_celery.worker.slot.protocol import PAUSES, Action, Known, Need, Reply, after, next_action

EXCHANGE, REPORT, LOOK, DECIDE, DEFER, ANNOUNCE, RECOVER, WORK, LEAVE = Action
DONE, GOT_WORK, BUSY, REFUSED, LOST = Reply


def seen(*states, accepting=True, uncut=False, generation="g"):
    return RangeSummary(accepting, uncut, frozenset(map(RangeState, states)), generation)


WOKEN = Known(wants_work=True, generation="g")
WOKEN_FIRST = WOKEN._replace(knows_step=False, need=Need.URGENT)
SUCCEEDED = Known(has_reports=True, wants_work=True)
FAILED = SUCCEEDED._replace(need=Need.LIKELY)
LAST = SUCCEEDED._replace(need=Need.URGENT)
ALONE = LAST._replace(is_alone=True)
LEAVING = Known(has_reports=True, owes_wake_up=True)
ALL_TRIES = len(PAUSES) + 1
NOTHING_TO_TAKE = [(EXCHANGE, DONE), (LOOK, seen("reported"))]

DIALOGUES = {
    "the common path takes no lock": (SUCCEEDED, [(EXCHANGE, GOT_WORK)], WORK),
    "a wake-up takes its offer": (WOKEN, [(EXCHANGE, GOT_WORK)], WORK),
    "the first wake-up needs the lock": (WOKEN_FIRST, [(DECIDE, GOT_WORK)], WORK),
    "the last report is stored before the lock is asked for": (LAST, [(REPORT, DONE), (DECIDE, DONE)], LEAVE),
    "more is cut when none is ready": (
        SUCCEEDED,
        [(EXCHANGE, DONE), (LOOK, seen("leased", "reported", uncut=True)), (DECIDE, GOT_WORK)],
        WORK,
    ),
    "a paused step is left alone": (
        SUCCEEDED,
        [(EXCHANGE, DONE), (LOOK, seen("leased", accepting=False, uncut=True))],
        LEAVE,
    ),
    "a leaving slot announces its offer": (
        LEAVING,
        [(EXCHANGE, DONE), (LOOK, seen("offered")), (ANNOUNCE, DONE)],
        LEAVE,
    ),
    "a leaving slot that was last decides": (LEAVING, [*NOTHING_TO_TAKE, (DECIDE, DONE)], LEAVE),
    "a slot that has had the whole step brings its report along": (ALONE, [(DECIDE, GOT_WORK)], WORK),
    # A busy lock
    "a report that was brought along does not wait for the lock": (
        ALONE,
        [(DECIDE, BUSY), (REPORT, DONE), (DECIDE, DONE)],
        LEAVE,
    ),
    "a busy lock is tried again for a report that may end the step": (
        LAST,
        [(REPORT, DONE), (DECIDE, BUSY), (DECIDE, BUSY), (DECIDE, GOT_WORK)],
        WORK,
    ),
    "a busy lock does not keep a slot that has only a failure to count": (
        FAILED,
        [(REPORT, DONE), (DECIDE, BUSY), (DEFER, DONE), (EXCHANGE, GOT_WORK)],
        WORK,
    ),
    "a busy lock's holder may offer more": (
        SUCCEEDED,
        [(EXCHANGE, DONE), (LOOK, seen("leased", uncut=True)), (DECIDE, BUSY), (EXCHANGE, GOT_WORK)],
        WORK,
    ),
    "a lock that stays busy is left to the maintenance thread": (
        LAST,
        [(REPORT, DONE), *[(DECIDE, BUSY)] * ALL_TRIES, (DEFER, DONE), *NOTHING_TO_TAKE],
        LEAVE,
    ),
    "so is the first wake-up": (WOKEN_FIRST, [*[(DECIDE, BUSY)] * ALL_TRIES, (DEFER, DONE)], LEAVE),
    "so is a decision that the database refuses": (
        LAST,
        [(REPORT, DONE), (DECIDE, REFUSED), (DEFER, DONE), *NOTHING_TO_TAKE],
        LEAVE,
    ),
    "a report that is too large for a row waits for the lock, however long that takes": (
        Known(has_reports=True, is_too_large=True),
        [*[(DECIDE, BUSY)] * 3 * ALL_TRIES, (DECIDE, DONE)],
        LEAVE,
    ),
    # A lost reply
    "a lost exchange that had committed is not repeated": (SUCCEEDED, [(EXCHANGE, LOST), (RECOVER, GOT_WORK)], WORK),
    "a lost exchange that had not is repeated, and may still commit meanwhile": (
        SUCCEEDED,
        [(EXCHANGE, LOST), (RECOVER, LOST), (RECOVER, DONE), (EXCHANGE, GOT_WORK), (RECOVER, GOT_WORK)],
        WORK,
    ),
    "a lost decision is looked for too": (LAST, [(REPORT, DONE), (DECIDE, LOST), (RECOVER, GOT_WORK)], WORK),
    "a slot that asked for nothing only repeats its report": (
        LEAVING,
        [(EXCHANGE, LOST), (EXCHANGE, DONE), (LOOK, seen("leased"))],
        LEAVE,
    ),
    "a report that was lost with its decision is stored by itself": (
        ALONE,
        [(DECIDE, LOST), (RECOVER, DONE), (REPORT, DONE), (RECOVER, DONE), (DECIDE, DONE), (RECOVER, DONE)],
        LEAVE,
    ),
    # Two last finishers
    "the earlier of two finishers leaves the step to the other": (
        SUCCEEDED,
        [(EXCHANGE, DONE), (LOOK, seen("reported", "leased"))],
        LEAVE,
    ),
    "the later decides, even if the earlier has the lock and has not seen its report": (
        SUCCEEDED,
        [*NOTHING_TO_TAKE, (DECIDE, BUSY), *NOTHING_TO_TAKE, (DECIDE, DONE)],
        LEAVE,
    ),
    "unless the earlier has counted both": (
        SUCCEEDED,
        [*NOTHING_TO_TAKE, (DECIDE, BUSY), (EXCHANGE, DONE), (LOOK, seen(accepting=False))],
        LEAVE,
    ),
    # An offer that is being cut again
    "a wake-up waits for the offer that counts on it": (
        WOKEN,
        [(EXCHANGE, DONE), (LOOK, seen("leased", "offered")), (EXCHANGE, GOT_WORK)],
        WORK,
    ),
    "but not for ever": (WOKEN, [(EXCHANGE, DONE), (LOOK, seen("leased", "offered"))] * ALL_TRIES, LEAVE),
    "nor for one of a later generation": (
        WOKEN,
        [(EXCHANGE, DONE), (LOOK, seen("leased", "offered", generation="newer"))],
        LEAVE,
    ),
}


@pytest.mark.parametrize(("known", "dialogue", "end"), DIALOGUES.values(), ids=DIALOGUES)
def test_a_dialogue(known, dialogue, end):
    for action, reply in dialogue:
        assert next_action(known) is action
        known = after(known, action, reply)
    assert next_action(known) is end


def replies_to(action, known):
    if action is LOOK:
        subsets = (states for size in range(5) for states in itertools.combinations(RangeState, size))
        return [seen(*states, accepting=a, uncut=u) for states in subsets for a in (True, False) for u in (True, False)]
    may_lease = known.wants_work and action in (EXCHANGE, DECIDE, RECOVER)
    return [DONE, *[GOT_WORK] * may_lease, *[BUSY, REFUSED] * (action is DECIDE)]


@pytest.mark.parametrize("start", [WOKEN, WOKEN_FIRST, SUCCEEDED, FAILED, LAST, ALONE, LEAVING])
def test_whatever_the_replies_a_slot_stores_its_reports_and_comes_to_an_end(start):
    finished = set()

    def explore(known, path):
        assert known not in path, "it goes round without waiting or losing a reply"
        if known in finished:
            return
        if (action := next_action(known)) in (WORK, LEAVE):
            assert not known.has_reports and not known.must_recover
        else:
            for reply in replies_to(action, known):
                explore(after(known, action, reply), path | {known})
            if not known.is_in_doubt and known.wants_work:
                explore(after(known, action, LOST), path | {known})
        finished.add(known)

    explore(start, frozenset())
    assert len(finished) > 2

"""What a branch task does with the slot that Celery lends it: claim, run, report, and again."""

import logging
import math

from .. import threads
from ..errors import RunNotFound
from ..records import MissingHandler
from .batch import Batch
from .flock import Flock
from .hand import Hand
from .job import HandlerMissing, Job
from .line import Line
from .station import Station

logger = logging.getLogger("queuety")


def work(station: Station, run_id: int, route: str | None, task_id: str, time_limit: float = math.inf) -> bool:
    """Work on the run for one slice, and say whether there was anything to do."""
    line = Line(station, run_id, route, task_id, time_limit)
    job = None
    try:
        hand = line.open()
        found_work = hand is not None
        while hand:
            try:
                if job is None or not job.serves(hand.grant):
                    job = Job(station, hand.grant)
            except HandlerMissing as missing:
                _hand_back(line, hand, missing)
                break
            job.item_text(hand.grant.held[0].branch)
            if not station.still_wants(hand):
                hand = line.report([hand.final_report()])
            elif hand.grant.call.handler.is_async:
                hand = Flock(line, job, hand).run()
            else:
                hand = Batch(line, job, hand).run()
    except RunNotFound:  # pruned since the message was sent
        return False
    finally:
        line.hang_up()
    if job and job.fatal is not None:
        raise job.fatal
    if threads.is_exiting():  # a handler has caught the exception that was to end this process
        raise SystemExit(1)
    return found_work


def _hand_back(line: Line, hand: Hand, missing: HandlerMissing) -> None:
    run, visit = hand.grant.run, hand.grant.visit
    logger.warning("Run %s (%s), step %s: %s.", run.id, run.name, visit.name, missing, exc_info=missing.__cause__)
    line.closed = not line.station.inline
    line.exchange([hand.final_report()], ask=None, missing=MissingHandler(visit.number, str(missing)))

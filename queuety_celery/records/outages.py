"""What a step run remembers of its failures, to tell an outage from bad items."""

from dataclasses import dataclass
from typing import Final

CALLS_OF_AN_OUTAGE: Final = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Streak:
    """The failures since a step run's last success, and the probes of the outage that they may have shown.

    A probe is a call of the handler for one item, which is made while the step is held.
    """

    suspects: tuple[tuple[int, int], ...] = ()  # the items that first failed in it, as spans from a start to a stop
    began_at: float = 0
    error_types: tuple[str, ...] = ()  # of the step's latest failures that may have been an outage's, also before it
    is_after_probe: bool = False  # the step's last hold was ended by one
    has_relapsed: bool = False  # items that were given back then have failed again
    stretch_end: int = 0  # items below this were under way in a stretch of bad ones, so they are no evidence
    calls_needed: int = CALLS_OF_AN_OUTAGE
    first_range: int = 0  # ranges from this number were cut in the outage
    probes: int = 0  # that have been cut
    interval: float = 0  # before the next probe
    due_at: float = 0  # of the next probe
    was_outage: bool = False  # if so, every further failure is evidence
    has_timed_out: bool = False

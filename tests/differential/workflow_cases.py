"""Random workflows as plain data. Each has one right answer, however the workers order its items."""

import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache

MEMOS = ["plain", "Łódź", "東京 😀", 'a "quote", a; comma', "two\nlines", "\\u0041 %s {0}", "007"]


@dataclass
class Step:
    """A for_each that gives each of its accounts a visit, and pays another account."""

    number: int
    source: str  # list, paged, csv or rows
    handler: str = "function"  # or async, pending, task, child
    typed: bool = False  # its items are dataclasses
    chunk_size: int | None = None
    atomic: bool = False
    attempts: int = 1
    ordered: bool = False  # one call at a time, and its result depends on the calls before it
    is_slow: bool = False  # so calls overlap and overtake each other, where quick ones are batched
    claims: bool = False  # a call first makes its own rows stop matching
    reach: int | None = None  # how many rows further on the paid account is, or None for the till
    removals: dict = field(default_factory=dict)  # by key: its call will "close" or "delete" the paid account
    # By key. A call on it is refused for good, breaks until it is mended, or glitches or is deferred once.
    faults: dict = field(default_factory=dict)
    fails: str = "early"  # a fault is raised "early" or "late", which is after the writes, or is "returned"
    on_failure: str = "tolerate"  # or the run fails, and a person will "mend" or "skip" the item
    outage_from: int | None = None  # the service goes down at this key, until the step has been held for it
    held: bool = False  # by hold_while, until a person has seen that
    reduces: bool = False
    keeps_results: bool = True
    limits: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"pay{self.number}"


@dataclass
class Case:
    till: int  # the key of an account that no step visits. The case's own follow it.
    size: int
    dry_run: bool
    pause_after: int | None
    retries_failed: bool
    steps: list[Step] = field(default_factory=list)

    @property
    def keys(self):
        return range(self.till + 1, self.till + 1 + self.size)

    def payments(self, step):
        """The items of a step that is not over rows."""
        start = datetime(2026, 10, 25, 0, 30, 0, 123456, UTC if step.number % 2 else None)
        payments = [
            {"key": key, "amount": Decimal(key % 97) / 4, "at": start + timedelta(hours=n), "memo": MEMOS[n % 7]}
            for n, key in enumerate(self.keys)
        ]
        if step.source == "csv":
            return [{name: str(value) for name, value in payment.items()} for payment in payments]
        return payments


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability


@cache
def generate(seed, number, is_small=False):
    dice = Dice(f"{seed}-{number}")
    size = 4 if is_small else dice.choice([5, 8, 11, 14, 34])
    case = Case(
        till=1000 * number,
        size=size,
        dry_run=dice.chance(0.15),
        pause_after=dice.randint(1, size // 3) if dice.chance(0.3) else None,
        retries_failed=dice.chance(0.6),
    )
    for position in range(dice.randint(1, 2 if is_small or size > 30 else 3)):
        step = _shape(dice, case, position)
        _add_writes(dice, case, step)
        _add_faults(dice, case, step)
        _add_limits(dice, step)
        case.steps.append(step)
    return case


def _shape(dice, case, number):
    """Leaves out only the pairs of features that are refused, and slow handlers over many items."""
    step = Step(number, source=dice.choice(["list", "paged", "csv", "rows", "rows", "rows"]))
    handlers = ["function"] * 4 + ([] if case.dry_run else ["async", "pending"])
    if step.source != "csv" and case.size < 30:
        handlers += ["child"] if case.dry_run else ["child", "task", "task"]
    step.handler = dice.choice(handlers)
    step.typed = step.source in ("list", "paged") and dice.chance(0.5)
    step.atomic = case.dry_run or (step.handler in ("function", "child") and dice.chance(0.5))
    if step.handler not in ("task", "child") and dice.chance(0.45):
        step.chunk_size = dice.choice([1, 2, 3, 5, 50])
    if step.handler != "task":
        step.attempts = dice.choice([1, 2, 3])
    step.reduces, step.keeps_results = dice.chance(0.5), dice.chance(0.85)
    return step


def _add_writes(dice, case, step):
    step.ordered, step.claims = dice.chance(0.4), dice.chance(0.5)
    step.is_slow = not step.ordered and dice.chance(0.5)
    # Calls lock rows in the order of keys. Atomic chunks that paid into each other would deadlock.
    if step.ordered or not (step.atomic and step.chunk_size):
        step.reach = dice.choice([1, 1, 2, 4])
    if step.ordered:
        step.removals = {key: dice.choice(["close", "delete"]) for key in case.keys if dice.chance(0.25)}


def _add_faults(dice, case, step):
    """When another attempt comes is a matter of timing, so nothing that is compared may depend on it."""
    kinds = {"refused", "broken", "glitch", "deferred"}
    step.fails = dice.choice(["early", "late", "returned"] if step.chunk_size else ["early", "late", "late"])
    step.on_failure = dice.choice(["tolerate", "tolerate", "mend", "skip"])
    splits = step.chunk_size and step.attempts > 1 and step.fails != "returned"
    if step.ordered:  # each item has one call
        kinds = set() if splits else {"refused"} if step.attempts > 1 else kinds - {"deferred"}
    loses_claims = step.claims and step.source == "rows" and not step.atomic
    fails_whole_chunks = step.chunk_size and step.fails != "returned" and (step.attempts == 1 or loses_claims)
    if kinds and (step.ordered or fails_whole_chunks):  # a retry of the run regroups and reorders what is left
        step.on_failure = "tolerate"

    has_all_items = step.number == 0 or step.source != "rows"
    is_trial = step.number == 0 and case.pause_after
    if case.size > 30 and has_all_items and not (step.ordered or fails_whole_chunks or is_trial):
        step.outage_from, step.attempts = dice.choice(case.keys[:6]), 4
        step.chunk_size = step.chunk_size and min(step.chunk_size, 5)
        kinds.remove("broken")
    # A retry of the run also gives fresh attempts to an item that fails just then, before anyone has seen it.
    if step.on_failure != "tolerate" and step.attempts == 1:
        kinds.discard("glitch")
    counts_its_calls = step.on_failure == "tolerate" and not (step.chunk_size or step.outage_from)
    if step.fails == "late" and not (step.atomic or counts_its_calls):  # each failed call leaves its writes
        step.fails = "early"
    if kinds:
        step.faults = {key: dice.choice(sorted(kinds)) for key in dice.sample(case.keys, dice.randint(0, 4))}


def _add_limits(dice, step):
    if cap := 1 if step.ordered else dice.choice([None, None, 1, 2, 3]):
        step.limits["max_concurrency"] = cap
    if step.handler == "child":
        return
    step.held = dice.chance(0.2)
    if dice.chance(0.2):
        step.limits["rate_limit"] = "40/s"
    if step.handler != "task" and dice.chance(0.2):  # each item costs 1, and no chunk is cut short
        step.limits["cost_limit"] = f"{max(12, step.chunk_size or 0)}/s"
    if step.handler == "async" and not step.ordered:
        step.limits["per_slot"] = 3

"""When a fan-out has succeeded or failed: pure arithmetic on its counters."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from fractions import Fraction

from ..errors import DefinitionError
from .options import is_count, is_seconds


class ForEachMode(StrEnum):
    """When a for_each is over: once all have succeeded, one has, `quorum` have, or all have ended either way."""

    ALL = "all"
    FIRST_SUCCESS = "first_success"
    QUORUM = "quorum"
    ALL_SETTLED = "all_settled"


class Verdict(Enum):
    UNDECIDED = auto()
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How many successes a fan-out needs, and how many failures it tolerates."""

    mode: str = ForEachMode.ALL.value
    quorum: int | None = None
    max_failures: int | None = None
    max_failure_percent: float | None = None
    runs_all: bool = False  # a failure stops no other branch, as in Celery's chord

    @property
    def is_race(self) -> bool:
        """Whether a success may come too late to count."""
        return self.mode in (ForEachMode.FIRST_SUCCESS, ForEachMode.QUORUM)

    def check_tolerance(self) -> None:
        max_failures, percent = self.max_failures, self.max_failure_percent
        if self.mode != ForEachMode.ALL_SETTLED and (max_failures, percent) != (None, None):
            raise DefinitionError("max_failures and max_failure_percent apply only with mode=ForEachMode.ALL_SETTLED.")
        if max_failures is not None and not is_count(max_failures, 0):
            raise DefinitionError(f"max_failures must be a whole number, 0 or more, not {max_failures!r}.")
        if percent is not None and not (is_seconds(percent) and percent <= 100):
            raise DefinitionError(f"max_failure_percent must be a number from 0 to 100, not {percent!r}.")

    def enough(self, total: int) -> int:
        """The number of successes at which counting stops."""
        if self.mode == ForEachMode.FIRST_SUCCESS:
            return 1
        return self.quorum or total

    def tolerated(self, total: int, original_total: int | None = None) -> int:
        """The most failures with which the step can still succeed; negative if it never could.

        A step that runs only the failures of an earlier one takes its percentage of that one's total.
        """
        if self.mode != ForEachMode.ALL_SETTLED:
            return total - self.enough(total)
        limits = [total]
        if self.max_failures is not None:
            limits.append(self.max_failures)
        if self.max_failure_percent is not None:
            # Exact arithmetic: in floats, 0.29 % of 10,000 is just under 29.
            limits.append(Fraction(str(self.max_failure_percent)) * (original_total or total) // 100)
        return min(limits)

    def decide(self, total: int, succeeded: int, failed: int, original_total: int | None = None) -> Verdict:
        if failed > self.tolerated(total, original_total):
            return Verdict.UNDECIDED if self.runs_all and succeeded + failed < total else Verdict.FAILED
        if succeeded >= self.enough(total) or succeeded + failed == total:
            return Verdict.SUCCEEDED
        return Verdict.UNDECIDED

    def explain_failure(self, total: int, failed: int) -> str:
        if not total:
            return f"it has no items, and mode {self.mode} needs a success"
        if self.quorum and self.quorum > total:
            return f"a quorum of {self.quorum} cannot be reached with {total} item{'s' * (total != 1)}"
        counted = f"{failed:,} of {total:,} branches failed"
        if self.quorum:
            return f"{counted}, so a quorum of {self.quorum} cannot be reached"
        if self.mode == ForEachMode.ALL_SETTLED:
            by_count = self.max_failures is not None and failed > self.max_failures
            limit = "max_failures" if by_count else "max_failure_percent"
            return f"{counted}, more than {limit}={getattr(self, limit)}"
        return counted


def checked_rule(
    mode: object,
    quorum: int | None,
    max_failures: int | None = None,
    percent: float | None = None,
    keeps: object = True,
) -> Rule:
    if mode not in list(ForEachMode):
        raise DefinitionError(f"mode must be a ForEachMode ({', '.join(ForEachMode)}), not {mode!r}.")
    if mode == ForEachMode.QUORUM and not is_count(quorum):
        raise DefinitionError(f"mode=QUORUM needs quorum=, a whole number of 1 or more, not {quorum!r}.")
    if mode != ForEachMode.QUORUM and quorum is not None:
        raise DefinitionError("quorum applies only with mode=ForEachMode.QUORUM. Add that, or remove quorum.")
    rule = Rule(mode=str(mode), quorum=quorum, max_failures=max_failures, max_failure_percent=percent)
    rule.check_tolerance()
    if not isinstance(keeps, bool):
        raise DefinitionError(f"keep_results must be True or False, not {keeps!r}.")
    if rule.is_race and not keeps:
        raise DefinitionError(f"keep_results=False would drop the winners of mode {mode}. Use ALL or ALL_SETTLED.")
    return rule

"""How the admin writes numbers, times, statuses and progress. It must load in a project that has no admin."""

import math
from datetime import datetime, timedelta

from django import template
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from queuety_celery.records.branches import BranchStatus
from queuety_celery.records.runs import StepRun, StepStatus
from queuety_celery.status.progress import Progress, branch_counts
from queuety_celery.status.waits import unread
from queuety_celery.status.wording import counted

register = template.Library()
register.filter(counted)
register.filter(unread)

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
# In percent of the bar, so that one failure in a million can be seen.
_THINNEST_SEGMENT = 1.5


@register.filter
def number(count: int) -> str:
    return f"{count:,}"


@register.filter
def duration(span: timedelta | float, units: int = 2) -> str:
    seconds = max(span.total_seconds() if isinstance(span, timedelta) else span, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    parts: list[tuple[int, str]] = []
    for unit, size in _UNITS:
        amount, seconds = divmod(seconds, size)
        if amount or parts:
            parts.append((int(amount), unit))
    return " ".join(f"{amount} {unit}" for amount, unit in parts[:units] if amount)


def _rate(per_second: float) -> str:
    """In the unit that keeps it above one, where there is such a unit."""
    per_unit = {"s": per_second, "min": per_second * 60, "h": per_second * 3600}
    unit, amount = next((each for each in per_unit.items() if each[1] >= 1), ("h", per_unit["h"]))
    return f"{amount:,.{0 if amount >= 10 else 1}f}/{unit}"


@register.filter
def pace(progress: Progress | None) -> str:
    if progress is None or progress.rate is None:
        return ""
    if progress.eta is None:
        return _rate(progress.rate)
    return f"{_rate(progress.rate)}, {duration(max(math.ceil(progress.eta.total_seconds()), 1))} left"


@register.filter
def clock(moment: datetime) -> str:
    return timezone.localtime(moment).strftime("%Y-%m-%d %H:%M:%S %Z")


@register.filter
def relative(moment: datetime) -> SafeString:
    seconds = moment.timestamp() - timezone.now().timestamp()
    span = duration(int(abs(seconds)), units=2 if seconds > 0 else 1)
    words = "just now" if abs(seconds) < 1 else f"in {span}" if seconds > 0 else f"{span} ago"
    return format_html('<time datetime="{}" title="{}">{}</time>', moment.isoformat(), clock(moment), words)


@register.filter
def badge(status: str, label: str | None = None) -> SafeString:
    return format_html('<span class="q-badge q-{}">{}</span>', status, label or status)


@register.filter
def label(status: BranchStatus, step_run: StepRun) -> str:
    """A cancelled step's pending branches will never run."""
    return "not run" if status == BranchStatus.PENDING and step_run.status == StepStatus.CANCELLED else status


@register.filter
def segments(step_run: StepRun) -> list[tuple[BranchStatus, int]]:
    """How many branches have each status, for those that any has."""
    return [(status, count) for status, count in branch_counts(step_run).items() if count]


@register.filter
def progress_bar(step_run: StepRun) -> SafeString:
    """It leaves room for the items that are still unread."""
    parts = segments(step_run)
    whole = step_run.total + unread(step_run) or 1
    widths = [max(100 * count / whole, _THINNEST_SEGMENT) for _, count in parts]
    scale = sum(widths) + 100 * (whole - step_run.total) / whole
    rectangles = (
        (status, f"{sum(widths[:position]) / scale:.2%}", f"{widths[position] / scale:.2%}")
        for position, (status, _) in enumerate(parts)
    )
    # SVG, because a style attribute would need a looser Content-Security-Policy.
    return format_html(
        '<svg class="q-bar" role="img" aria-label="{0}"><title>{0}</title>{1}</svg>',
        ", ".join(f"{count:,} {label(status, step_run)}" for status, count in parts) or "no items",
        format_html_join("", '<rect class="q-{}" x="{}" width="{}" height="100%"/>', rectangles),
    )

"""What pending branches cost: handing them off, answering one, and other work while they wait."""

from functools import partial

from queuety_celery import api, cancel_workflow, complete_branch, workflow, workflow_status
from queuety_celery.records.tokens import Address
from queuety_celery.status.lookup import load_run

from . import work
from .contenders import Queuety
from .peers import fan_outs
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage, wait_for


def _measure_beside(count: int) -> None:
    run_id = workflow("pending").for_each("items", work.submit).dispatch({"items": range(count)})

    def is_handed_off() -> bool:
        status = workflow_status(run_id)
        return status.blocked is not None and status.progress.running == count

    handing_off = seconds(partial(wait_for, is_handed_off, 0.05)) if count else None
    secret = load_run(run_id).key
    tokens = (Address(run_id, 1, index).token(secret) for index in range(count))
    answer = count and median_of(21, partial(seconds, lambda: check(complete_branch(next(tokens)), True)))
    sweep = median_of(21, partial(seconds, api.sweep))
    other_run = median_of(21, partial(seconds, partial(fan_outs, Queuety(), runs=1, items=10)))
    cancel = seconds(partial(cancel_workflow, run_id))
    own = [shown(time) if count else "" for time in (answer, handing_off, cancel)]
    print_row(f"{count:,}", shown(sweep), shown(other_run), *own)


def measure(small: bool) -> None:
    columns = ("pending branches", "a sweep", "another run of 10 items", "one answer", "handing all off", "a cancel")
    print_heading("Pending branches", *columns)
    with stage():
        for count in (0, 100) if small else (0, 10_000, 100_000):
            _measure_beside(count)

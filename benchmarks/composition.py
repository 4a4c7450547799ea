"""Whether children cost the same each at any number, and whether waiting runs slow the sweeper."""

import argparse
import time
from uuid import uuid4

from celery import current_app
from django.core.management import call_command
from django.db import connection

from queuety_celery import cancel_workflow, workflow, workflow_status

from . import child_steps
from .database import scratch_database
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage

STATE_BYTES = 5_000_000
_SEEDS_PER_INSERT = 2000
_SWEEPS = 200


_order = workflow("order").then(child_steps.look_up).compensate_with(child_steps.forget).then(child_steps.double)
_completing = workflow("orders").for_each("items", _order, reducer=child_steps.add_up)


def _table() -> list[str]:
    return [f"{row:<1000}" for row in range(STATE_BYTES // 1000)]


def complete_children(count: int) -> float:
    table = _table()

    def job() -> None:
        run_id = _completing.dispatch({"items": range(count), "table": table})
        while not (run := workflow_status(run_id)).status.finished:
            time.sleep(0.05)
        check(run.state.get("sum"), 2 * sum(item % len(table) for item in range(count)))

    return seconds(job)


def measure_children(sizes: list[int], repeats: int) -> None:
    waiting = workflow("held orders").for_each("items", _order.wait_for_signal("never"))
    table = _table()

    def cancel(count: int) -> float:
        from django_queuety.models import WorkflowRun

        run_id = waiting.dispatch({"items": range(count), "table": table})
        children = WorkflowRun.objects.filter(parent=run_id)
        while children.filter(status="waiting").count() < count:
            time.sleep(0.5)

        def job() -> None:
            cancel_workflow(run_id)
            while not workflow_status(run_id).status.finished:
                time.sleep(0.05)

        duration = seconds(job)
        check(children.filter(status="cancelled").count(), count)
        return duration

    print_heading(
        "Two-step children that read a 5 MB parent state", "", "children", "time", "each", "against the first"
    )
    with stage():
        complete_children(20)
        for name, measure in {"run to the end": complete_children, "cancel and undo": cancel}.items():
            first = None
            for count in sizes:
                duration = median_of(repeats, lambda: measure(count))  # noqa: B023
                first = first or duration
                print_row(name, f"{count:,}", shown(duration), shown(duration / count), f"{duration / first:.1f}x")


def seed_waiting_runs(count: int) -> None:
    """Copy three real runs: one in a delay, and one that waits for a signal with and without a timeout."""
    from django_queuety.models import StepRun, WorkflowRun

    empty = workflow("waiting")
    flows = [empty.delay(days=7), empty.wait_for_signal("go"), empty.wait_for_signal("go", timeout=7 * 86400)]
    ids = [flow.dispatch() for flow in flows]
    models = [(WorkflowRun.objects.values().get(pk=pk), StepRun.objects.values().get(run=pk)) for pk in ids]
    for start in range(len(ids), count, _SEEDS_PER_INSERT):
        chosen = [models[number % len(models)] for number in range(start, min(start + _SEEDS_PER_INSERT, count))]
        runs = WorkflowRun.objects.bulk_create(
            WorkflowRun(**run | {"id": None, "task_id": str(uuid4())}) for run, _ in chosen
        )
        StepRun.objects.bulk_create(
            StepRun(**step | {"id": None, "run_id": run.pk}) for run, (_, step) in zip(runs, chosen, strict=True)
        )
    check(WorkflowRun.objects.filter(status="waiting").count(), count)


def measure_sweeps(count: int) -> None:
    def timed_sweep() -> float:
        started = time.perf_counter()
        current_app.tasks["queuety.sweep"].run()
        return time.perf_counter() - started

    print_heading(f"One sweep, the median of {_SWEEPS}", "waiting runs", "time")
    with stage(workers=0):
        print_row(0, shown(median_of(_SWEEPS, timed_sweep)))
        seed_waiting_runs(count)
        print_row(f"{count:,}", shown(median_of(_SWEEPS, timed_sweep)))
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")
        print_row(f"{count:,}, after ANALYZE", shown(median_of(_SWEEPS, timed_sweep)))


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Needs PostgreSQL and Redis.")
    parser.add_argument("--children", type=int, nargs="*", default=[1000, 10_000], metavar="N")
    parser.add_argument("--waiting", type=int, default=100_000, metavar="N", help="3 or more")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    if arguments.small:
        arguments.children, arguments.waiting = [10, 100], 1000
    with scratch_database():
        measure_children(arguments.children, arguments.repeats)
        call_command("flush", interactive=False)
        measure_sweeps(arguments.waiting)


if __name__ == "__main__":
    main()

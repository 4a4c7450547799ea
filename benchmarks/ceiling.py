"""How one run's rate grows with bare database clients in place of workers. Linux only.

A client is a process that works on the run as a slot does, with a pipe in place of Celery and its broker. The items
are no-ops with `max_batch=1`, so all that is measured is what the engine and the database do for each item.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from pathlib import Path
from uuid import uuid4

from celery import Celery
from django.db import connections

from queuety_celery import ResultTimeout, workflow, workflow_result
from testproject.rig import Rig

from . import work
from .database import scratch_database
from .distant import distant_servers
from .revision import CHECKOUT, run_module
from .stage import check, print_heading, print_row, seconds

SETTINGS = ("local", "distant")
_FORK = multiprocessing.get_context("fork")


def _send_through(wake_ups: Queue) -> None:
    """This and `_serve` are the benchmarks' only uses of internal names."""
    from queuety_celery.transport.publisher import publisher

    publisher.publish = lambda messages, revoked=(), wait=False: [wake_ups.put(message) for message in messages]


def _serve(app: Celery, wake_ups: Queue, hired: Event) -> None:
    from queuety_celery.transport.messages import WakeUp
    from queuety_celery.worker.process import this_process

    hired.wait()
    while message := wake_ups.get():
        wake_up = WakeUp(*message.args, message.group_id, message.kwargs["step"])
        this_process(app).serve(wake_up, str(uuid4()), None, math.inf)


class Client:
    """A forked process, which takes wake-ups once it is hired."""

    def __init__(self, app: Celery, wake_ups: Queue) -> None:
        self.hired = _FORK.Event()
        self.process = _FORK.Process(target=_serve, args=(app, wake_ups, self.hired), daemon=True)
        self.process.start()


@contextmanager
def _clients(app: Celery, count: int) -> Iterator[list[Client]]:
    connections.close_all()  # they are all forked now, while this process has no connection and no thread
    _send_through(wake_ups := _FORK.Queue())
    clients = [Client(app, wake_ups) for _ in range(count)]
    try:
        yield clients
    finally:
        wake_ups.cancel_join_thread()
        for client in clients:
            client.process.kill()
            client.process.join()


def _rate(clients: list[Client], items: int) -> float:
    flow = workflow("ceiling").for_each("items", work.noop, reducer=work.add_up, max_batch=1)

    def job() -> None:
        run_id = flow.dispatch({"items": range(items)})
        while all(client.process.is_alive() for client in clients):
            try:
                return check(workflow_result(run_id, 15)["sum"], sum(range(items)))
            except ResultTimeout:
                pass
        raise SystemExit("A client died.")

    for client in clients:
        client.hired.set()
    return items / seconds(job)


def _machine_ticks() -> tuple[int, int]:
    """The time that the cores have been idle, and all their time."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


def measure(setting: str, counts: list[int], duration: float) -> None:
    with ExitStack() as stack:
        stack.enter_context(scratch_database())
        distance = stack.enter_context(distant_servers()) if setting == "distant" else None
        rig = stack.enter_context(Rig("memory://", Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        clients = stack.enter_context(_clients(rig.app, max(counts)))
        print_heading(f"One run's ceiling, {setting}", "clients", "items", "rate", "against the first", "cores busy")
        first = None
        for count in sorted(counts):
            _rate(clients[:count], 10 * count)  # imports and connections
            items = max(round(_rate(clients[:count], 100 + 10 * count) * duration), 10 * count)
            idle_before, all_before = _machine_ticks()
            rate = _rate(clients[:count], items)
            idle_after, all_after = _machine_ticks()
            first = first or rate
            busy = 1 - (idle_after - idle_before) / (all_after - all_before)
            print_row(count, f"{items:,}", f"{rate:,.0f}/s", f"{rate / first:.2f}x", f"{busy:.0%}")
        if distance:
            print(f"\nDistant added, as measured: {distance.added}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=ceiling", description=__doc__)
    parser.add_argument("setting", nargs="?", choices=SETTINGS, help="by default, both")
    parser.add_argument("--clients", type=int, nargs="+", metavar="N", help="by default 1, 2, 4 and so on to 32")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_args()
    counts = arguments.clients or [2**power for power in range(3 if arguments.small else 6)]
    if min(counts) < 1:
        parser.error("--clients must be 1 or more")
    if arguments.setting:
        measure(arguments.setting, counts, 0.5 if arguments.small else 5)
    else:
        sys.exit(any([run_module(CHECKOUT, __spec__.name, one, *sys.argv[1:]).returncode for one in SETTINGS]))  # noqa: C419 (measure both)


if __name__ == "__main__":
    main()

"""Options, payloads, brokers and databases, each at two sizes."""

from functools import partial

from . import work
from .contenders import Queuety
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage


def _row(title: str, contender: Queuety, sizes: tuple[int, int] = (1000, 10_000), handler=work.noop, **state) -> None:
    def job(items: int) -> None:
        expected = 0 if handler is work.always_fail else sum(range(items))
        check(contender.start_fan_out(range(items), handler, **state)(), expected)

    job(20)
    cells = []
    for items in sizes:
        duration = median_of(3, partial(seconds, partial(job, items)))
        cells.append(f"{items:,} in {shown(duration)} ({items / duration:,.0f}/s)")
    print_row(title, *cells)


def measure() -> None:
    print_heading("Variants (medians of three)", "variant", "small", "ten times that")
    with stage():
        _row("defaults", Queuety())
        _row("max_batch=1", Queuety(max_batch=1), (500, 5000))
        _row("atomic=True", Queuety(atomic=True), (500, 5000))
        _row(
            "every item fails, with its traceback stored and logged",
            Queuety(mode="all_settled"),
            handler=work.always_fail,
        )
        _row("10 KB outputs", Queuety(), handler=work.ten_kilobytes)
        table = [f"{number:<1000}" for number in range(10_000)]
        _row("10 MB of state that every branch reads", Queuety(), handler=work.look_up, table=table)
    with stage(broker="rabbitmq"):
        _row("RabbitMQ", Queuety())


def measure_database(title: str) -> None:
    with stage():
        _row(title, Queuety())

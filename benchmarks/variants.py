"""Options, payloads, brokers and databases, each at two sizes."""

from functools import partial

from . import work
from .contenders import Queuety
from .stage import check, median_of, print_heading, print_row, seconds, shown, stage


def _row(title: str, contender: Queuety, size: int, handler=work.noop, **state) -> None:
    def job(items: int) -> None:
        expected = 0 if handler is work.always_fail else sum(range(items))
        check(contender.start_fan_out(range(items), handler, **state)(), expected)

    job(20)
    cells = []
    for items in (size, 10 * size):
        duration = median_of(3, partial(seconds, partial(job, items)))
        cells.append(f"{items:,} in {shown(duration)} ({items / duration:,.0f}/s)")
    print_row(title, *cells)


def _size(small: bool) -> int:
    return 20 if small else 1000


def measure(small: bool) -> None:
    size = _size(small)
    print_heading("Variants (medians of three)", "variant", "small", "ten times that")
    with stage():
        _row("defaults", Queuety(), size)
        _row("max_batch=1", Queuety(max_batch=1), size // 2)
        _row("atomic=True", Queuety(atomic=True), size // 2)
        _row(
            "every item fails, with its traceback stored and logged",
            Queuety(mode="all_settled"),
            size,
            handler=work.always_fail,
        )
        _row("10 KB outputs", Queuety(), size, handler=work.ten_kilobytes)
        table = [f"{number:<1000}" for number in range(10_000)]
        _row("10 MB of state that every branch reads", Queuety(), size, handler=work.look_up, table=table)
    with stage(broker="rabbitmq"):
        _row("RabbitMQ", Queuety(), size)


def measure_database(title: str, small: bool) -> None:
    with stage():
        _row(title, Queuety(), _size(small))

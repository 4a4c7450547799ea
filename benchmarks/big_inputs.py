"""Fan-outs over a big table in chunks of 1,000, on two prefork slots: speed, memory and bad items. Linux only."""

import argparse

from .database import scratch_database
from .stage import print_heading, print_row, shown

ROWS = (
    "bulk-update",
    "one-update",
    "ten-times",
    "first-chunk",
    "leftovers",
    "reducer",
    "one-bad",
    "scattered",
    "outage",
)
_FULL_SIZE = 1_000_000
_SIZE_STEP = 10_000  # so that a tenth of the table is whole chunks


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=big-inputs", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default, all: {', '.join(ROWS)}")
    parser.add_argument("--size", type=int, help="rows in the usual table, by default 1000000; the others follow it")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.size is None:
        arguments.size = _SIZE_STEP if arguments.small else _FULL_SIZE
    if arguments.size <= 0 or arguments.size % _SIZE_STEP:
        parser.error(f"--size must be a multiple of {_SIZE_STEP}, above 0")
    return arguments


def measure(names: list[str], size: int) -> None:
    from .big_inputs_rows import Rows, shown_bytes  # it defines a model, so Django must be set up first

    rows = Rows(size)
    title = "Big inputs (`rows` in chunks of 1,000 with `atomic=True`, on two slots; the loop is serial)"
    print_heading(title, "row", "work", "measured", "must reach", "reached")
    for name in names:
        for line in getattr(rows, name.replace("-", "_"))():
            verdict = "yes" if line.reached else "NO"
            print_row(name, line.work, line.measured, line.target, verdict if size == _FULL_SIZE else "not judged")
    if rows.trials:
        peaks = "peak MB of the worker's main process and slots", "of the caller"
        times = "time", "the worker's CPU", "calls", "first call"
        print_heading("The runs behind those rows", "run", *times, *peaks, "live rows left")
    for title, trial in rows.trials.items():
        times = shown(trial.seconds), shown(trial.worker_cpu), f"{trial.calls:,}", shown(trial.first_call)
        peaks = ", ".join(map(str, trial.worker_peaks)), trial.caller_peak
        print_row(title, *times, *peaks, shown_bytes(trial.live_bytes))


def main() -> None:
    arguments = _parse()
    with scratch_database():
        measure(arguments.rows or list(ROWS), arguments.size)


if __name__ == "__main__":
    main()

"""How well a run fills many slots, and the rates of the common jobs, beside Celery's chord and another revision."""

import argparse
import json
import math
import statistics
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from .cluster_rows import CHORD, OURS, Row, rows
from .distant import Added
from .revision import CHECKOUT, exported, run_module
from .stage import print_heading, print_row, shown
from .turns import run_in_turns

_HEADINGS = {OURS: "queuety-celery", CHORD: "Celery's chord"}


class Timing(NamedTuple):
    count: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.count / self.seconds


class Trials:
    """Runs each row in a process of its own, and keeps its timings, the measured distances and what failed."""

    def __init__(self, sizes: dict[str, object]) -> None:
        self._sizes = sizes
        self.timings: dict[tuple[str, str], Timing | None] = {}  # by row and column; None if it failed
        self.added: list[Added] = []

    def run(self, row: str, sides: list[tuple[Path, dict[str, str]]], *, in_turns: bool) -> None:
        """Each side is a tree, and the column for each of its contenders."""
        orders = [json.dumps({"row": row, "contenders": list(columns), "sizes": self._sizes}) for _, columns in sides]
        commands = [
            (tree, [f"{__package__}.cluster_trial", order]) for (tree, _), order in zip(sides, orders, strict=True)
        ]
        if in_turns and len(commands) == 2:
            ended = run_in_turns(*commands)
        else:
            ended = [run_module(tree, *command, stdout=subprocess.PIPE) for tree, command in commands]
        for (_, columns), trial in zip(sides, ended, strict=True):
            self._keep(row, columns, trial)

    def _keep(self, row: str, columns: dict[str, str], trial: subprocess.CompletedProcess) -> None:
        if trial.returncode:
            self.timings |= {(row, column): None for column in columns.values()}
            return
        result = json.loads(trial.stdout.splitlines()[-1])
        self.timings |= {(row, columns[name]): Timing(*timing) for name, timing in result["timings"].items()}
        if result["added"]:
            self.added.append(Added(*result["added"]))

    def cell(self, name: str, row: Row, column: str) -> str:
        if (name, column) not in self.timings:
            return ""
        if not (timing := self.timings[name, column]):
            return "failed"
        text = f"{timing.count:,} in {shown(timing.seconds)}"
        if row.is_latency:
            text = f"{shown(timing.seconds)} beside {timing.count:,}"
        elif row.item_seconds:
            text = f"{timing.rate / row.ideal_rate:.1%} of ideal, {text}"
        else:
            text = f"{timing.rate:,.0f}/s, {text}"
        ours = self.timings.get((name, OURS))
        return f"{text} ({ours.rate / timing.rate:.2f}x)" if ours and column != OURS else text


def _parse() -> argparse.Namespace:
    names = list(rows(small=False, ideal_seconds=1))
    parser = argparse.ArgumentParser(prog="make bench ARGS=cluster", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default, all: {', '.join(names)}")
    parser.add_argument("--only", metavar="A,B", help=f"which contenders; by default {','.join(_HEADINGS)}")
    parser.add_argument("--against", metavar="REV", help="also measure the packages of this git revision")
    parser.add_argument("--seconds", type=float, help="the ideal time of a row of slow items: 10, doubled for gevent")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_intermixed_args()
    arguments.rows = arguments.rows or names
    arguments.only = arguments.only.split(",") if arguments.only else list(_HEADINGS)
    for kind, given, known in (("row", arguments.rows, names), ("contender", arguments.only, _HEADINGS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if arguments.seconds is None:
        arguments.seconds = 1 if arguments.small else 10
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be above 0")
    return arguments


def main() -> None:
    arguments = _parse()
    sizes = {"small": arguments.small, "ideal_seconds": arguments.seconds}
    table, trials = rows(**sizes), Trials(sizes)
    headings = {name: heading for name, heading in _HEADINGS.items() if name in arguments.only}
    if arguments.against:
        headings["against"] = arguments.against
    with exported(arguments.against) if arguments.against else nullcontext() as other_tree:
        print_heading(
            "Filling a cluster (in brackets, how many times faster we are)", "row", "work", *headings.values()
        )
        for name in arguments.rows:
            row, sides = table[name], []
            if contenders := {who: who for who in (OURS, *row.peers) if who in arguments.only}:
                sides.append((CHECKOUT, contenders))
            if other_tree and not row.is_drop_in:
                sides.append((other_tree, {OURS: "against"}))
            # Two large clusters at once would need more connections than PostgreSQL allows by default.
            trials.run(name, sides, in_turns=row.workers == 1)
            title = f"{row.title}, {'distant' if row.distant else 'local'}"
            print_row(name, title, *(trials.cell(name, row, column) for column in headings))
    if trials.added:
        print(f"\nDistant added, as measured: {Added(*map(statistics.median, zip(*trials.added, strict=True)))}.")
    sys.exit(None in trials.timings.values())


if __name__ == "__main__":
    main()

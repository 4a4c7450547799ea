"""One `save()` for each row beside django-maintenance-tasks, and a CSV import beside django-import-export."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from importlib.util import find_spec

from .revision import CHECKOUT, run_module
from .stage import print_heading, print_row

ROWS = {
    "distant": "a fresh instance for each row, 8 slots, distant",
    "atomic": "the same with `atomic=True`",
    "local": "a fresh instance for each row, 2 slots, local",
    "csv": "a CSV into a table, 2 slots, local",
    "csv-growth": "a CSV of ten times the size",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=backfills", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default, all: {', '.join(ROWS)}")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if not find_spec("maintenance_tasks"):
        print("\ndjango-maintenance-tasks needs Python 3.12: make bench ARGS=backfills PYTHON=python3.12 VENV=.venv312")
        return
    os.environ["DJANGO_SETTINGS_MODULE"] = f"{__package__}.backfills_settings"
    print_heading("Backfills and imports", "row", "work", "queuety-celery", "peer", "times the peer (least to most)")
    for name in arguments.rows or ROWS:
        trial = run_module(
            CHECKOUT, f"{__package__}.backfills_trial", name, *["small"] * arguments.small, stdout=subprocess.PIPE
        )
        if trial.returncode:
            sys.exit(trial.returncode)
        result = json.loads(trial.stdout.splitlines()[-1])
        if isinstance(result, str):
            print_row(name, ROWS[name], result, "", "")
            continue
        ratios = sorted(ours / theirs for ours, theirs in zip(*result, strict=True))
        rates = (f"{statistics.median(own):,.0f}/s" for own in result)
        print_row(name, ROWS[name], *rates, f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()

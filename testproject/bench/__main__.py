import argparse
import subprocess
import sys
from pathlib import Path

from .database import scratch_database

PARTS = ("peers", "shapes", "scale", "variants", "interfaces")
# These set up a database for themselves.
MODULES = ("controls", "composition", "admin")
DATABASES = {"mariadb": "MariaDB", "sqlite": "SQLite"}


def run_here(part: str, chart_path: Path | None) -> None:
    from . import chart, interfaces, peers, scale, shapes, variants

    if part == "headline":
        peers.compare((peers.LARGE,), slow_peers=False)
    elif part == "redis":
        peers.compare(slow_peers=False)
    elif part == "peers":
        medians = peers.compare()
        if chart_path:
            chart_path.write_text(chart.chart(medians))
    elif part in DATABASES:
        variants.measure_database(DATABASES[part])
    else:
        {"shapes": shapes, "scale": scale, "variants": variants, "interfaces": interfaces}[part].measure()


def main() -> None:
    everything = (*PARTS, *DATABASES, *MODULES)
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Needs PostgreSQL and Redis.")
    parser.add_argument("part", nargs="?", choices=("headline", "redis", *everything), help="by default, all")
    parser.add_argument("--chart", type=Path, help="where to draw the peers' table, as SVG")
    arguments = parser.parse_args()
    if arguments.part in MODULES:
        sys.exit(subprocess.call([sys.executable, "-m", f"{__package__}.{arguments.part}"]))
    if arguments.part:
        with scratch_database(arguments.part if arguments.part in DATABASES else "postgres"):
            run_here(arguments.part, arguments.chart)
    else:
        # A process and a database each, so that no part inherits another's memory or rows.
        sys.exit(
            max([subprocess.call([sys.executable, "-m", __package__, part, *sys.argv[1:]]) for part in everything])
        )


main()

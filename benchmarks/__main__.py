import argparse
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from .database import scratch_database
from .revision import CHECKOUT, exported, run_module
from .turns import run_in_turns

PARTS = ("peers", "shapes", "scale", "variants", "interfaces", "snapshot", "soak", "pending", "members", "holds")
# These set up a database for themselves, and take options of their own.
MODULES = ("controls", "composition", "admin", "cluster", "big-inputs", "backfills", "steering")
DATABASES = {"mariadb": "MariaDB", "sqlite": "SQLite"}
# These know this checkout's tables or internal names, so they cannot measure another revision.
THIS_REVISION_ONLY = ("admin", "backfills", "holds", "pending", "steering")


def run_here(part: str, chart_path: Path | None, small: bool) -> None:
    from . import chart, peers, variants

    if part == "headline":
        peers.compare(peers.jobs(small)[:1], other_peers=False)
    elif part == "redis":
        peers.compare(peers.jobs(small), other_peers=False)
    elif part == "peers":
        medians = peers.compare(peers.jobs(small))
        if chart_path:
            chart_path.write_text(chart.chart(medians))
    elif part in DATABASES:
        variants.measure_database(DATABASES[part], small)
    else:
        import_module(f"{__package__}.{part}").measure(small)


def run_part(part: str, options: list[str], revision: str | None, other_tree: Path | None) -> bool:
    """A process and a database for each part, so that none inherits another's memory or rows."""
    is_compared = revision and part not in THIS_REVISION_ONLY
    part = "redis" if is_compared and part == "peers" else part  # the other peers do not depend on our revision
    command = (
        [f"{__package__}.{part.replace('-', '_')}", *options] if part in MODULES else [__package__, part, *options]
    )
    if part == "cluster" and revision:  # which gives the revision a column
        command += ["--against", revision]
    if part == "cluster" or not is_compared:
        return run_module(CHECKOUT, *command).returncode == 0
    both = run_in_turns((CHECKOUT, command), (other_tree, command))
    for title, ended in zip(("this checkout", revision), both, strict=True):
        print(f"\n## {part}: {title}\n{ended.stdout}", flush=True)
    return not any(ended.returncode for ended in both)


def main() -> None:
    everything = (*PARTS, *DATABASES, *MODULES)
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description="Needs PostgreSQL and Redis.",
        epilog=f"These parts have more options, which `PART --help` lists: {', '.join(MODULES)}.",
        add_help=not set(sys.argv[1:2]) & set(MODULES),
        allow_abbrev=False,
    )
    parser.add_argument("part", nargs="?", choices=("headline", "redis", *everything), help="by default, all")
    parser.add_argument("--chart", type=Path, help="where to draw the peers' table, as SVG")
    parser.add_argument("--against", metavar="REV", help="also measure the packages of this git revision")
    parser.add_argument("--small", action="store_true", help="a quick check, not a measurement")
    arguments, options = parser.parse_known_args()
    if options and arguments.part not in MODULES:
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    if arguments.against and arguments.part in THIS_REVISION_ONLY:
        parser.error(f"{arguments.part} depends on this checkout's internals, so it cannot take --against")
    if arguments.chart and (arguments.against or arguments.part not in (None, "peers")):
        parser.error("--chart needs the whole of the peers' table: the part `peers`, without --against")

    if arguments.part and arguments.part not in MODULES and not arguments.against:
        with scratch_database(arguments.part if arguments.part in DATABASES else "postgres"):
            run_here(arguments.part, arguments.chart, arguments.small)
        return
    if arguments.small:
        options.append("--small")
    passed = True
    with exported(arguments.against) if arguments.against else nullcontext() as other_tree:
        for part in [arguments.part] if arguments.part else everything:
            chart = ["--chart", str(arguments.chart.resolve())] if arguments.chart and part == "peers" else []
            passed &= run_part(part, [*options, *chart], arguments.against, other_tree)
    sys.exit(not passed)


main()

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import django
from django.core.management import call_command

from ..support.ledger import DIRECTORY_VARIABLE
from ..support.servers import MariaDB, NotInstalled, Postgres, RabbitMQ, Redis

CANNOT_RUN = 77
_DATABASES = {"postgres": Postgres, "mariadb": MariaDB}
_BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=sys.modules[__package__].__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the runs and the order of faults, not their timing")
    parser.add_argument("--database", choices=_DATABASES, default="postgres")
    parser.add_argument("--broker", choices=_BROKERS, default="redis")
    parser.add_argument("--runs", type=int, default=1000, help="at least this many runs")
    parser.add_argument("--faults", type=int, default=500, help="at least this many faults")
    parser.add_argument("--time-limit", type=int, default=1800, help="fail after this many seconds")
    parser.add_argument("--old-worker", action="store_true", help="one of the three workers is of the last release")
    parser.add_argument("--without-token-check", action="store_true", help="break the workers, to see the checks fail")
    parser.add_argument("--measure", action="store_true", help="only measure recovery, connections and threads")
    options = parser.parse_args()
    if options.measure and options.database != "postgres":
        parser.error("--measure needs PostgreSQL")
    return options


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # unwinding stops the servers and workers
    try:
        with _BROKERS[options.broker]() as broker, _DATABASES[options.database]() as database:
            directory = Path(tempfile.mkdtemp(prefix="queuety-chaos-"))
            os.environ.pop("EXTRA_SETTINGS", None)
            os.environ.update(
                {
                    "DJANGO_SETTINGS_MODULE": "testproject.settings",
                    "DATABASE_URL": database.url,
                    "MEDIA_ROOT": str(directory),
                    DIRECTORY_VARIABLE: str(directory),
                }
            )
            django.setup()
            call_command("migrate", verbosity=0)
            from . import drive, measure  # they import the models

            if options.measure:
                measure.print_figures(broker, directory)
            problems = [] if options.measure else drive.Chaos(options, directory).run(broker, database)
    except NotInstalled as problem:
        print(f"Cannot run: {problem}.", file=sys.stderr)
        return CANNOT_RUN
    if problems:
        print(*problems[:20], f"The ledger and the workers' logs are in {directory}", sep="\n", file=sys.stderr)
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())

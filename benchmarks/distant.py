"""The "distant" setting: PostgreSQL and Redis a network hop away, and a disk that takes time to flush."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import redis
from django.db import connection

from testproject.environment import service_url

ROUND_TRIP_SECONDS = 0.001
FLUSH_MICROSECONDS = 1000
# About what the relay's own reading, writing and waking add, so it holds a request for that much less.
_RELAY_SECONDS = 0.00007
_SAMPLES = 100


class Added(NamedTuple):
    """How much longer each has become, in seconds."""

    postgres: float
    redis: float
    flush: float

    def __str__(self) -> str:
        return (
            f"{self.postgres * 1000:.2f} ms a round trip to PostgreSQL, {self.redis * 1000:.2f} ms to Redis, "
            f"and {self.flush * 1000:.2f} ms a flush"
        )


class Distance(NamedTuple):
    redis_url: str
    added: Added


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def _time_query(sql: str) -> float:
    with connection.cursor() as cursor:
        return statistics.median(_seconds(cursor.execute, sql) for _ in range(_SAMPLES))


def _time_ping(url: str) -> float:
    with redis.Redis.from_url(url) as client:
        return statistics.median(_seconds(client.ping) for _ in range(_SAMPLES))


def _slow_down_flushes() -> float:
    """For new sessions of this database only. Gives the time that it adds."""
    write = "INSERT INTO bench_flushes DEFAULT VALUES"
    database = connection.ops.quote_name(connection.settings_dict["NAME"])
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE bench_flushes ()")
        cursor.execute(f"ALTER DATABASE {database} SET commit_delay = {FLUSH_MICROSECONDS}")
        cursor.execute(f"ALTER DATABASE {database} SET commit_siblings = 0")
    connection.close()
    added = []
    with connection.cursor() as cursor:
        for _ in range(_SAMPLES):  # in turns, since a disk's own time drifts
            cursor.execute("SET commit_delay = 0")
            quick = _seconds(cursor.execute, write)
            cursor.execute("RESET commit_delay")
            added.append(_seconds(cursor.execute, write) - quick)
    return statistics.median(added)


class Relayed(NamedTuple):
    ports: list[int]
    set_delay: Callable[[float], None]


@contextmanager
def relayed(*addresses: str) -> Iterator[Relayed]:
    """A loopback port for each HOST:PORT, on which round trips take longer."""
    delay = str(ROUND_TRIP_SECONDS - _RELAY_SECONDS)
    command = [sys.executable, "-I", Path(__file__).with_name("relay.py"), delay, *addresses]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as relay:
        try:
            if not (ports := relay.stdout.readline().split()):
                raise SystemExit("The relay did not start.")
            yield Relayed(list(map(int, ports)), lambda seconds: print(seconds, file=relay.stdin, flush=True))
        finally:
            relay.kill()


@contextmanager
def distant_servers() -> Iterator[Distance]:
    """Moves the scratch database away, for this process and the workers that it starts, and gives a distant Redis.

    Enter it before the first workflow call, which opens connections that would stay near.
    """
    database, near_redis = connection.settings_dict, urlsplit(service_url("redis"))
    near = {"HOST": database["HOST"], "PORT": database["PORT"]}
    flush = _slow_down_flushes()
    query, ping = _time_query("SELECT 1"), _time_ping(near_redis.geturl())
    addresses = f"{near['HOST']}:{near['PORT'] or 5432}", f"{near_redis.hostname}:{near_redis.port or 6379}"
    with relayed(*addresses) as ((postgres_port, redis_port), _):
        login, at, _ = near_redis.netloc.rpartition("@")
        redis_url = near_redis._replace(netloc=f"{login}{at}127.0.0.1:{redis_port}").geturl()
        connection.close()
        database.update(HOST="127.0.0.1", PORT=postgres_port)
        try:
            yield Distance(redis_url, Added(_time_query("SELECT 1") - query, _time_ping(redis_url) - ping, flush))
        finally:
            connection.close()
            database.update(near)

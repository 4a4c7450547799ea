"""The settings that projects have, and a sample of them in which every two values meet.

DIFFERENTIAL_SEED chooses the sample and its cases. Each of DIFFERENTIAL_ROUNDS adds the sample of the next seed, and
DIFFERENTIAL_SCALE multiplies the number of cases that a test gives each combination.
"""

import os
import random
from itertools import combinations, product
from typing import NamedTuple

import pytest

FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
ROUNDS = int(os.environ.get("DIFFERENTIAL_ROUNDS", 1))
SCALE = int(os.environ.get("DIFFERENTIAL_SCALE", 1))


class Combination(NamedTuple):
    database: str
    broker: str
    backend: str
    worker_pool: str
    replica: bool = False  # a router reads from a database that never catches up
    pooled: bool = False  # Django's pool of connections
    latin1: bool = False
    distant: bool = False  # the database is 30 ms away
    routed: bool = False  # no worker consumes the default queue
    pickle: bool = False
    naive: bool = False  # USE_TZ=False, away from UTC

    def __str__(self):
        return "-".join(name if value is True else value for name, value in self._asdict().items() if value)

    @property
    def is_possible(self):
        return not (
            (self.pooled and self.database != "postgres")
            or (self.latin1 and self.database != "mariadb")
            or (self.distant and self.database == "sqlite")
        )

    @property
    def pairs(self):
        return set(combinations(enumerate(self), 2))


AXES = {
    "database": ["postgres", "mariadb", "sqlite"],
    "broker": ["redis", "rabbitmq"],
    "backend": ["nobackend", "redisbackend", "rpc", "djangodb"],
    "worker_pool": ["prefork", "threads"],
    **{switch: [False, True] for switch in Combination._field_defaults},
}
POSSIBLE = [combination for combination in map(Combination._make, product(*AXES.values())) if combination.is_possible]


def pairwise(seed):
    """Takes the combination with the most pairs that are still missing, until none is."""
    candidates = {one: one.pairs for one in random.Random(seed).sample(POSSIBLE, len(POSSIBLE))}
    missing = set().union(*candidates.values())
    while missing:
        best = max(candidates, key=lambda combination: len(candidates[combination] & missing))
        missing -= candidates[best]
        yield best


def across_the_matrix(test):
    """Gives a test each `combination` of the sample, in its database's pass, and a `seed` of its own for its cases."""
    sample = [
        pytest.param(one, f"{seed}-{one}", id=f"{seed}-{one}", marks=pytest.mark.on_databases(one.database))
        for seed in range(FIRST_SEED, FIRST_SEED + ROUNDS)
        for one in pairwise(seed)
    ]
    test = pytest.mark.django_db(transaction=True, databases=["default", "second"])(test)
    return pytest.mark.timeout(300 * SCALE)(pytest.mark.parametrize(("combination", "seed"), sample)(test))

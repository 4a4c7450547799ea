"""The sample of settings is small, and must still cross them all."""

from itertools import combinations, product

import pytest

from .matrix import AXES, pairwise

IMPOSSIBLE = {
    (("database", database), (switch, True))
    for switch, databases in {"pooled": ["mariadb", "sqlite"], "latin1": ["postgres", "sqlite"]}.items()
    for database in databases
} | {(("database", "sqlite"), ("distant", True)), (("pooled", True), ("latin1", True))}


@pytest.mark.parametrize("seed", range(3))
def test_every_two_settings_that_can_meet_do(seed):
    values = [[(axis, value) for value in AXES[axis]] for axis in AXES]
    wanted = {pair for two_axes in combinations(values, 2) for pair in product(*two_axes)}
    met = {pair for combination in pairwise(seed) for pair in combinations(combination._asdict().items(), 2)}
    assert met == wanted - IMPOSSIBLE

"""Random workflows on real workers end as a plain serial loop does: the same rows, outputs, failures and skips."""

import traceback
from concurrent.futures import ThreadPoolExecutor

from django.db import connections

from ..support.invariants import check_invariants
from . import workflow_handlers
from .attended_run import AttendedRun
from .matrix import SCALE, across_the_matrix
from .serial_loop import run_serially
from .workflow_cases import generate

AT_ONCE = 6


def differences(found, expected, path=""):
    if isinstance(found, list) and isinstance(expected, list):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in {**found, **expected}:
            yield from differences(found.get(key, "nothing"), expected.get(key, "nothing"), f"{path}/{key}")
    elif found != expected:
        yield f"{path}: the workers have {found!r}, and the loop {expected!r}"


def disagreement(recipe):
    case = generate(**recipe)
    try:
        # The loop's copy is in the database that is the replica, where it makes a read give a wrong answer.
        expected = run_serially(case)
        problems = list(differences(AttendedRun(recipe).run(), expected))
    except Exception:
        problems = [traceback.format_exc()]
    finally:
        connections.close_all()
    return problems and "\n".join([f"{recipe}: {case}", *problems[:12]])


@across_the_matrix
def test_workflows_end_as_the_serial_loop_does(start_site, combination, seed, ledger):
    settings = {"MEDIA_ROOT": str(ledger.directory), "QUEUETY": {"SWEEP_SECONDS": 0.2}}
    start_site(workflow_handlers.__name__, slots=6 if combination.distant else 3, **settings)
    count = 3 * SCALE if combination.distant else 18 * SCALE
    # At a distance an item takes up to a second, so only a longer run has cases of full size there.
    recipes = [{"seed": seed, "number": n, "is_small": combination.distant and n < 3} for n in range(count)]
    with ThreadPoolExecutor(AT_ONCE) as threads:
        found = list(filter(None, threads.map(disagreement, recipes)))
    assert not found, f"{len(found)} of {count} cases differ:\n\n" + "\n\n".join(found)
    check_invariants()

import contextlib
import os
from collections import Counter
from pathlib import Path

import pytest
from django.conf import settings
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

pytest.register_assert_rewrite("tests.support")

from queuety_celery.backend import get_backend  # noqa: E402
from queuety_celery.definition import registry  # noqa: E402
from testproject.environment import service_url, why_unavailable  # noqa: E402
from testproject.rig import Rig  # noqa: E402

from .support.ledger import DIRECTORY_VARIABLE, Ledger  # noqa: E402

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def _belongs_in_this_pass(item):
    """`make test` makes a pass for each database."""
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    if marker := item.get_closest_marker("on_databases"):
        return settings.TEST_DATABASE in marker.args
    if folder == "behaviour" or item.get_closest_marker("every_database"):
        return True
    return ("postgres" if folder == "workers" else "sqlite") == settings.TEST_DATABASE


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _belongs_in_this_pass(item)])
    items[:] = filter(_belongs_in_this_pass, items)
    if settings.DATABASE_PROBLEM:
        for item in items:
            item.add_marker(pytest.mark.skip(reason=settings.DATABASE_PROBLEM))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("SKIPS_FAIL"):
        report.outcome = "failed"
    if report.failed:
        for process in getattr(item, "worker_processes", []):
            report.sections.append((f"log of process {process.pid}", process.log[-6000:]))
    return report


def pytest_terminal_summary(terminalreporter):
    """`make test` collects these lines from its passes, and prints them again at its end."""
    if hasattr(terminalreporter.config, "workerinput"):  # the controller of xdist has the same reports
        return
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", [])
    )
    lines = [f"{count} skipped in the {settings.TEST_DATABASE} pass: {why}\n" for why, count in reasons.most_common()]
    terminalreporter.write("".join(lines))
    if path := os.environ.get("SKIPS_FILE"):
        with open(path, "a") as skips:
            skips.writelines(lines)


@pytest.fixture(autouse=True)
def _close_private_connections():
    yield
    get_backend().close_idle(0)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """The handlers' own record of what they did, in this process and in workers started later."""
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path))
    return Ledger(tmp_path)


@pytest.fixture
def a_worker(db):
    """For a test that plays the slots itself. Without it, a run's status would say that it has no worker."""
    get_backend().shared_store.write_unlocked(lambda writes: writes.note_worker("worker", ["celery"], 3600))


@pytest.fixture
def startable(monkeypatch):
    """The name of the one workflow that is registered with a form, while the test lasts."""
    from .support.start_form import BONUS, BonusForm  # it imports models

    monkeypatch.setattr(registry, "_definitions", registry.registered())
    monkeypatch.setattr(registry, "_forms", {})
    return BONUS.register(form=BonusForm).name


@pytest.fixture
def make_rig(request, transactional_db, ledger, tmp_path):
    """make_rig("redis" | "rabbitmq" | a broker URL, **settings) gives a `Rig` that ends with the test."""
    request.node.worker_processes = processes = []
    with contextlib.ExitStack() as stack:

        def make(broker="redis", **extra):
            if "://" not in broker:
                if problem := why_unavailable(broker):
                    pytest.skip(problem)
                broker = service_url(broker)
            rig = stack.enter_context(Rig(broker, tmp_path, **extra))
            rig.processes = processes
            return rig

        yield make


@pytest.fixture
def rig(make_rig):
    return make_rig("redis")


@pytest.fixture(params=["redis", "rabbitmq"])
def rig_on_each_broker(request, make_rig):
    return make_rig(request.param)

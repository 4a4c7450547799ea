"""A user's own project: Django's runner, its in-memory SQLite database, no broker and no result backend."""

import os
import subprocess
import sys

SETTINGS = """
SECRET_KEY = "test"
INSTALLED_APPS = ["django_queuety"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "unused.sqlite3"}}
"""
TESTS = """
from celery import current_app
from django.test import TestCase

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import workflow, workflow_result


def double(state, item, index):
    return item * 2


async def count(state, for_each):
    return {"total": sum(entry["output"] for entry in for_each["results"]), "runs": await WorkflowRun.objects.acount()}


class Doubling(TestCase):
    def test_drain(self):
        flow = workflow("doubling").for_each("items", double, reducer=count, timeout=60)
        run_id = flow.dispatch({"items": range(500)})
        drain()
        state = workflow_result(run_id)
        self.assertEqual((state["total"], state["runs"]), (249500, 1))

    def test_tasks_are_registered_without_autodiscovery(self):
        self.assertLessEqual({"queuety.start", "queuety.sweep", "queuety.prune"}, set(current_app.tasks))
"""


def test_drain_needs_nothing_but_the_app(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "test_doubling.py").write_text(TESTS)
    environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}
    command = [sys.executable, "-m", "django", "test", "--verbosity=2"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Ran 2 tests" in done.stderr and "mode=memory" in done.stderr
    assert "queuety.W001" in done.stderr  # it has no Celery app, and is told so

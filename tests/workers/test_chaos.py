import subprocess
import sys
from pathlib import Path

import pytest

from ..chaos.__main__ import CANNOT_RUN


@pytest.mark.timeout(600)
@pytest.mark.on_databases("postgres", "mariadb")
def test_a_short_chaos_run_ends_every_run_with_the_right_result(settings):
    broker = "redis" if settings.TEST_DATABASE == "postgres" else "rabbitmq"
    command = [sys.executable, "-m", "tests.chaos", "--runs=45", "--faults=24", "--time-limit=480"]
    command += [f"--database={settings.TEST_DATABASE}", f"--broker={broker}"]
    chaos = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if chaos.returncode == CANNOT_RUN:
        pytest.skip(chaos.stderr)
    assert chaos.returncode == 0, chaos.stdout + chaos.stderr
    figures = dict(line.split(": ", 1) for line in chaos.stdout.splitlines() if ": " in line)
    assert int(figures["faults"].split()[0]) >= 24 and int(figures["runs"].split()[0]) >= 45
    assert int(figures["attempts lost with a worker"]) > 0

import os
import subprocess
import sys

from ..support.docs import CHECKOUT
from ..support.servers import LOOPBACK, free_port


def test_the_tests_that_a_missing_server_skips_are_counted(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SKIPS_", "PYTEST_"))} | {
        "TEST_DATABASE": "postgres",
        "TEST_POSTGRES_URL": f"postgres://{LOOPBACK}:{free_port()}/postgres",
        "SKIPS_FILE": str(tmp_path / "skips"),
    }
    command = [sys.executable, "-m", "pytest", "-q", "tests/workers/test_deployments.py"]
    printed = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True).stdout
    (line,) = (tmp_path / "skips").read_text().splitlines()
    assert line.startswith("2 skipped in the postgres pass: no postgres server") and line in printed

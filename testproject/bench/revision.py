"""Running this checkout's benchmarks on the packages of another git revision."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_PACKAGES = ("queuety_celery", "django_queuety")


@contextmanager
def exported(revision: str) -> Iterator[Path]:
    """A temporary folder with the revision's two packages and this checkout's `testproject`."""
    command = ["git", "archive", "--end-of-options", revision, *_PACKAGES]
    archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"Could not export {revision!r}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        shutil.copytree(CHECKOUT / "testproject", Path(directory, "testproject"))
        yield Path(directory)


def run_module(tree: Path, module: str, *arguments: str, **options) -> subprocess.CompletedProcess:
    """Runs `python -m module` on the packages in `tree`, and not on installed ones. So do the workers it starts."""
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return subprocess.run([sys.executable, "-m", module, *arguments], cwd=tree, env=environment, **options)

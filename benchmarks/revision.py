"""Running this checkout's benchmarks on the packages of another git revision."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
# The examples come from the revision too: Django imports them all, and this checkout's may need newer features.
_FOLDERS = ("queuety_celery", "django_queuety", "testproject")
_BENCHMARK_SUPPORT = ("testproject/rig.py", "testproject/environment.py")


@contextmanager
def exported(revision: str) -> Iterator[Path]:
    """A temporary folder with the revision's two packages and examples, and this checkout's benchmarks."""
    command = ["git", "archive", "--end-of-options", revision, *_FOLDERS]
    archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"Could not export {revision!r}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        shutil.copytree(CHECKOUT / "benchmarks", Path(directory, "benchmarks"))
        for name in _BENCHMARK_SUPPORT:
            shutil.copy(CHECKOUT / name, Path(directory, name))
        yield Path(directory)


def start_module(tree: Path, module: str, *arguments: str, environment=None, **options) -> subprocess.Popen:
    """Starts `python -m module` on the packages in `tree`, and not on installed ones. So do the workers it starts."""
    environment = os.environ | {"PYTHONPATH": str(tree)} | (environment or {})
    return subprocess.Popen([sys.executable, "-m", module, *arguments], cwd=tree, env=environment, **options)


def run_module(tree: Path, module: str, *arguments: str, **options) -> subprocess.CompletedProcess:
    with start_module(tree, module, *arguments, **options) as process:
        output, _ = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, output)

"""Pretend mirrors for the index, each with a latency and perhaps an outage: races, quorums and retries."""

import time
from pathlib import Path

from queuety_celery import ForEachMode, current, workflow


def upload(state, mirror, index):
    """Leaves a line in the mirror's file for every call, so that the demo can show what really ran."""
    folder = Path(state["mirror_folder"])
    with (folder / f"{mirror['name']}.calls").open("a") as calls:
        calls.write(f"{current().run_id}\n")
    if (folder / f"{mirror['name']}.down").exists():
        raise ConnectionError(f"{mirror['name']} is down")
    answers_at = time.monotonic() + mirror["latency"]
    while time.monotonic() < answers_at and not current().cancelled:
        time.sleep(0.01)
    return mirror["name"]


_uploads = workflow("upload", max_attempts=1)
to_any_mirror = _uploads.for_each("mirrors", upload, "uploads", mode=ForEachMode.FIRST_SUCCESS)
to_three_mirrors = _uploads.for_each("mirrors", upload, "uploads", mode=ForEachMode.QUORUM, quorum=3)
to_all_mirrors = _uploads.for_each("mirrors", upload, "uploads")

"""A record of what handlers did that is kept outside the product: lines appended to a file, by any process."""

import json
import os
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from queuety_celery import current

DIRECTORY_VARIABLE = "TEST_LEDGER_DIRECTORY"


def wait_until(condition, timeout=60, what=None):
    """Poll until `condition()` is true, and return its value. The timeout is a backstop, not a measurement."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or 'a condition'}"
        time.sleep(0.01)
    return value


class Ledger:
    def __init__(self, directory=None):
        self.directory = Path(directory or os.environ[DIRECTORY_VARIABLE])
        self._path = self.directory / "ledger.jsonl"

    def note(self, event, **facts):
        """Record an event of the running attempt."""
        attempt = current()
        entry = {
            "event": event,
            "run": attempt.run_id,
            "step": attempt.step,
            "index": attempt.index,
            "attempt": attempt.attempt,
            "deferrals": attempt.deferrals,
            "key": attempt.key,
            **({"keys": attempt.keys} if len(attempt.indexes) > 1 else {}),  # of a chunk
            "pid": os.getpid(),
            "time": time.time(),
            **facts,
        }
        self.append(entry)

    def append(self, entry):
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(descriptor, json.dumps(entry).encode() + b"\n")  # one write, so lines never interleave
        finally:
            os.close(descriptor)

    def entries(self, event=None, **wanted):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        if event:
            wanted["event"] = event
        return [SimpleNamespace(**entry) for entry in map(json.loads, lines) if wanted.items() <= entry.items()]

    def starts(self, **wanted):
        """How often each index was started."""
        return Counter(entry.index for entry in self.entries("start", **wanted))

    def wait_for(self, event, count=1, timeout=60, **wanted):
        wait_until(lambda: len(self.entries(event, **wanted)) >= count, timeout, f"{count} x {event} {wanted}")
        return self.entries(event, **wanted)

    def open_gate(self, name):
        (self.directory / f"gate-{name}").touch()

    def is_open(self, name):
        return (self.directory / f"gate-{name}").exists()

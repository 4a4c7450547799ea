"""Measures one row of the cluster benchmark on a database and workers of its own, and prints the result as JSON."""

import json
import re
import statistics
import sys
from contextlib import ExitStack

from queuety_celery import chord
from testproject.rig import Rig

from .cluster_rows import CHORD, OURS, Row, rows
from .contenders import Chord, Queuety
from .database import scratch_database
from .distant import distant_servers
from .stage import rounds, stage

# A contender gets fewer items if it would take longer than this, and no more repeats once it has.
_MOST_SECONDS = 40
_LONG_ENOUGH_TO_JUDGE = 3


def _warm_up(row: Row, contender: object) -> int:
    """Gives how many items the contender should get."""
    count = min(row.all_slots * (1 if row.item_seconds >= 1 else 4), row.count)
    row.job(contender, count)  # imports, connections and threads
    if row.is_latency:
        return row.count
    # A short run overstates the time for each item, so a contender that seems too slow gets a longer one.
    while (duration := row.job(contender, count)) / count * row.count > _MOST_SECONDS:
        if duration > _LONG_ENOUGH_TO_JUDGE + 4 * row.item_seconds or count == row.count:
            waves = int(count / duration * _MOST_SECONDS / row.all_slots)
            return max(waves, 1) * row.all_slots
        count = min(3 * count, row.count)
    return row.count


def _take_turns(row: Row, contenders: dict[str, object]) -> dict[str, tuple[int, float]]:
    counts = {name: _warm_up(row, contender) for name, contender in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in rounds(row.repeats):
        for name, contender in contenders.items():
            if sum(times[name]) + max(times[name], default=0) < _MOST_SECONDS:
                times[name].append(row.job(contender, counts[name]))
    return {name: (counts[name], statistics.median(times[name])) for name in contenders}


def _show_complaints(rig: Rig) -> None:
    """A figure means little if the workers were in trouble, as when the database refused connections."""
    for process in rig.processes:
        if lines := re.findall(r"^\[.*: (?:WARNING|ERROR|CRITICAL)/.*", process.log, re.MULTILINE):
            print(f"A worker logged {len(lines)} warnings or errors. The last: {lines[-1][:300]}", file=sys.stderr)


def measure(row: Row, names: list[str]) -> dict[str, object]:
    with ExitStack() as stack:
        stack.enter_context(scratch_database())
        distance = stack.enter_context(distant_servers()) if row.distant else None
        settings = row.backend
        if distance:
            settings = settings | dict.fromkeys(("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"), distance.redis_url)
        rig = stack.enter_context(stage(settings, workers=row.workers, slots=row.slots, pool=row.pool))
        stack.callback(_show_complaints, rig)
        contenders = {OURS: Chord(chord) if row.is_drop_in else Queuety(**row.options), CHORD: Chord()}
        timings = _take_turns(row, {name: contenders[name] for name in names})
        return {"timings": timings, "added": distance and distance.added}


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    print(json.dumps(measure(rows(**order["sizes"])[order["row"]], order["contenders"])))

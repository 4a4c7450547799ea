"""A source of the alphabet, ten letters to a page, for tests of what operators see."""

from string import ascii_lowercase as LETTERS

from django_queuety.testing import drain
from queuety_celery import PermanentError, paged, workflow
from queuety_celery.values.aggregate import AggregateBuilder

broken = set()  # the letters that fail, and the cursors at which reading does


def read(state, cursor):
    if cursor in broken:
        raise ConnectionError(f"no letters after {cursor}")
    start = cursor or 0
    return list(LETTERS[start : start + 10]), start + 10 if start < 20 else None


def shout(state, letter, index):
    if letter in broken:
        raise PermanentError(f"cannot shout {letter}")
    return letter.upper()


def shout_all(state, letters):
    return [PermanentError(f"cannot shout {one}") if one in broken else one.upper() for one in letters]


def over_letters(*, run=True, **options):
    handler = shout_all if options.get("chunk_size") else shout
    flow = workflow("letters", max_attempts=2).for_each(paged(read), handler, "done", name="work", **options)
    run_id = flow.dispatch()
    if run:
        drain()
    return run_id


def watch_loads(monkeypatch):
    """Has lazy results read two at a time, and gives a list that gains the index of each one that is read."""
    loaded, load = [], AggregateBuilder._results

    def watched(builder, start, stop):
        results = load(builder, start, stop)
        loaded.extend(result["index"] for result in results)
        return results

    monkeypatch.setattr("queuety_celery.values.aggregate._LAZY_OUTPUTS_PER_READ", 2)
    monkeypatch.setattr(AggregateBuilder, "_results", watched)
    return loaded

"""Random canvases on a real worker, with our `chord` and `group` and with Celery's.

Where Celery's own loses a task or a result, or has no chords on the result backend, a model says what is right.
"""

from collections import Counter, defaultdict
from itertools import product

import pytest

from queuety_celery import retry_workflow, workflow_status

from ..support.recovery import PATIENCE
from . import canvas_tasks
from .canvas_model import FAILED, Model
from .canvas_runs import HANGS, NOT_KEPT, Observed, send, wait_for_rest
from .canvas_shapes import CELERY, MIXED, OURS, described, random_call
from .matrix import SCALE, across_the_matrix

pytestmark = pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
SLOTS = 4


def _is_as(observed, other):
    return observed.calls == other.calls and observed.result in (other.result, NOT_KEPT)


def _has_lost_only_its_reply(ours, model):
    """On rpc://, Celery addresses the result of a task's replacement to the worker, in a chord or not."""
    return (ours.backend, ours.result, ours.calls) == ("rpc", HANGS, model.calls) and model.has_replacement


def _differences_in_errbacks(ours, theirs, model):
    """Celery loses or repeats errbacks when a nested chord fails, or one whose body is a canvas. Ours may add those."""
    called = {label for label, _ in ours.errbacks}
    needed = model.needed_errbacks | {label for label, _ in theirs.errbacks if theirs.calls == ours.calls}
    if not needed <= called <= model.possible_errbacks | needed:
        yield f"errbacks {called} are not between {needed} and {model.possible_errbacks}"
    if model.fails_simply and _is_as(ours, theirs) and ours.errbacks != theirs.errbacks:
        yield f"errbacks {ours.errbacks} are not Celery's {theirs.errbacks}"


def _differences_from_celery(ours, theirs, model):
    # Documented: each task of a body that is a group fails with ChordError, where Celery 5.7 gives the member's error.
    is_excused = ours.result == FAILED and ours.exact_result == "ChordError" and not model.fails_simply
    if ours.exact_result != theirs.exact_result and not is_excused:
        yield f"the result {ours.exact_result} is not Celery's {theirs.exact_result}"
    if ours.earlier_results != theirs.earlier_results:
        yield f"the result's parents {ours.earlier_results} are not Celery's {theirs.earlier_results}"
    expected = theirs.seen_by_tasks()
    for key, value in ours.seen_by_tasks().items():
        # Documented: the members of a nested group are numbered among the outer one's.
        if value != expected[key] and not (key[0] == "group_index" and model.has_nested_group):
            yield f"{key} is {value}, and not Celery's {expected[key]}"


def differences(library, canvas, ours, theirs, model):
    if _is_as(ours, theirs):
        yield from _differences_from_celery(ours, theirs, model)
    elif _is_as(theirs, model) or not (_is_as(ours, model) or _has_lost_only_its_reply(ours, model)):
        extra, missing = ([call for call in a.calls if call not in b.calls] for a, b in ((ours, model), (model, ours)))
        yield f"it gives {ours.result} ({ours.exact_result}) for {model.result}, with {extra} and without {missing}"
        return
    yield from _differences_in_errbacks(ours, theirs, model)
    if ours.tenants - {canvas}:
        yield f"its tasks had the tenants {ours.tenants}"
    members = [call for call in ours.requests if call.group and not call.label.startswith("link")]
    if library == OURS and (unrecorded := [call.label for call in members if not call.is_branch]):
        yield f"{unrecorded} ran in no run"
    if library == OURS and (counted := [call.label for call in ours.requests if call.chord]):
        yield f"{counted} were counted in the result backend"


def differences_after_retry(ours, before, after):
    """Only the tasks that raised have run again, and then all that was waiting for them."""
    expected, done = (Counter(map(repr, calls)) for calls in (after.calls, ours.calls))
    repeated = {label for label, *rest in ours.calls if done[repr((label, *rest))] > 1}
    if done.keys() != expected.keys() or repeated != before.failed_tasks:
        yield f"Retry has repeated {repeated}, added {done.keys() - expected} and left {expected.keys() - done}"


def _entries_by_canvas(ledger):
    wait_for_rest(ledger, SLOTS)
    entries = defaultdict(list)
    for entry in ledger.entries():
        entries[getattr(entry, "canvas", None)].append(entry)
    return entries


@across_the_matrix
def test_random_canvases_do_what_celerys_do(combination, seed, start_site, ledger):
    start_site(canvas_tasks.__name__, slots=SLOTS, CELERY_RESULT_CHORD_JOIN_TIMEOUT=PATIENCE)
    # In a pool of threads, Celery's chords race for a global flag, `task_join_will_block`, and one may fail.
    has_sound_chords = combination.backend in ("redisbackend", "djangodb") and combination.worker_pool == "prefork"
    libraries = [OURS, MIXED] if has_sound_chords else [OURS]
    names = [f"{seed} {number}" for number in range((3 if combination.distant else 12) * SCALE)]
    calls, faults, totals = {name: random_call(name) for name in names}, [], Counter()

    def note(name, library, found):
        if found := list(found):
            shown = f"{name} {library}: {described(calls[name]['shape'])} {calls[name]['options']}"
            faults.append("\n    ".join([shown, *found]))

    results = {
        (name, library): send(calls[name], library, f"{name} {library}")
        for name, library in product(names, [CELERY, *libraries])
    }
    entries = _entries_by_canvas(ledger)
    observed = {key: Observed(result, entries[" ".join(key)], combination.backend) for key, result in results.items()}
    for name, library in product(names, libraries):
        ours, theirs = observed[name, library], observed[name, CELERY]
        totals["as Celery" if _is_as(ours, theirs) else "as the model"] += 1
        note(name, library, differences(library, f"{name} {library}", ours, theirs, Model(calls[name])))

    ledger.open_gate("mended")
    run_ids = {name: getattr(results[name, OURS], "run_id", None) for name in names}
    failed = [name for name in names if run_ids[name] and workflow_status(run_ids[name]).status == "failed"]
    for name in failed:
        retry_workflow(run_ids[name])
    entries = _entries_by_canvas(ledger)
    for name in failed:
        ours, totals["retried"] = Observed(None, entries[f"{name} {OURS}"], "nobackend"), totals["retried"] + 1
        note(name, OURS, differences_after_retry(ours, Model(calls[name]), Model(calls[name], is_mended=True)))

    print(f"Canvases: {dict(totals)}, of which {len(faults)} differ.")
    assert not faults, "\n".join(faults)

"""Random canvases on a real worker, with our `chord` and `group` and with Celery's.

Where Celery's own loses a task or a result, or has no chords on the result backend, a model says what is right.
"""

from collections import Counter, defaultdict
from itertools import product

import pytest

from queuety_celery import retry_workflow, workflow_status

from ..support.recovery import PATIENCE, got
from . import canvas_tasks
from .canvas_model import FAILED, Model
from .canvas_runs import HANGS, NOT_KEPT, REFUSED, Observed, send, wait_for_rest
from .canvas_shapes import CELERY, MIXED, OURS, described, random_call
from .matrix import SCALE, across_the_matrix

pytestmark = pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
SLOTS = 4


def _is_as(observed, other):
    is_unsupported = observed.result == REFUSED and "NotImplementedError" in observed.exact_result
    return observed.calls == other.calls and observed.result in (other.result, NOT_KEPT) and not is_unsupported


def _hangs_as_celery_would(ours, model):
    """All has run, and `get()` waits. On rpc://, Celery addresses the result of a task's replacement to the worker."""
    has_reason = model.leaves_group_pending or (ours.backend == "rpc" and model.has_replacement)
    return (ours.result, ours.calls) == (HANGS, model.calls) and has_reason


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
    elif model.abstains and ours.backend in ("rpc", "nobackend"):
        return
    elif _is_as(theirs, model) or not (_is_as(ours, model) or _hangs_as_celery_would(ours, model)):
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
    if not after.abstains and (done.keys() != expected.keys() or repeated != before.failed_tasks):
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
    names = [f"{seed} {number}" for number in range((2 if combination.distant else 12) * SCALE)]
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
    if combination.backend == "rpc":  # all results come through one queue, and this reads it to its end
        got(canvas_tasks.item.delay(None, "the last result"))
    observed = {key: Observed(result, entries[" ".join(key)], combination.backend) for key, result in results.items()}
    for name, library in product(names, libraries):
        ours, theirs, model = observed[name, library], observed[name, CELERY], Model(calls[name])
        totals["by Celery" if _is_as(ours, theirs) else "by neither" if model.abstains else "by the model"] += 1
        note(name, library, differences(library, f"{name} {library}", ours, theirs, model))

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

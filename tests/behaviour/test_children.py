import pytest
from django.db import connection
from django.db.models import Sum
from django.db.models.functions import Length

from django_queuety.models import Branch, RunEvent, StepRun, Value, WorkflowRun
from django_queuety.pruning import prune
from django_queuety.testing import drain
from queuety_celery import (
    END,
    DefinitionError,
    ForEachMode,
    cancel_workflow,
    current,
    pause_workflow,
    resume_workflow,
    retry_failed,
    retry_workflow,
    signal_workflow,
    workflow,
    workflow_branches,
    workflow_result,
    workflow_status,
)
from queuety_celery.builder import MAX_NESTING

from ..support import handlers
from ..support.invariants import check_invariants
from ..support.sagas import act, children_of, history, over, runs_named, saga, statuses

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("ledger")]

BROKEN = {"broken_until": "fixed"}


def describe(state):
    return {"seen": [state["item"], state["index"], state["site"], current().context["tenant"]]}


def overwrite_site(state):
    return {"site": "the child's"}


def keys_of(ledger, what):
    return [entry.key for entry in ledger.entries("did", what=what)]


def test_a_child_gets_its_item_the_state_and_the_context_and_gives_back_only_what_it_wrote():
    child = workflow("child").then(describe).then(overwrite_site)
    run_id = over(child).dispatch({"items": ["x", {"long": "y" * 500}], "site": 7}, context={"tenant": "acme"})
    drain()
    state = workflow_result(run_id)
    assert [result["output"] for result in state["items_results"]["results"]] == [
        {"seen": ["x", 0, 7, "acme"], "site": "the child's"},
        {"seen": [{"long": "y" * 500}, 1, 7, "acme"], "site": "the child's"},
    ]
    assert state.keys() == {"items", "site", "items_results"}
    assert state["site"] == 7
    assert [workflow_status(child).parent_id for child in children_of(run_id)] == [run_id, run_id]
    check_invariants()


def test_then_merges_what_one_child_wrote_its_aggregates_included():
    child = workflow("child").then(overwrite_site).for_each("items", handlers.echo)
    run_id = workflow("parent").then(child).then(act, name="after").dispatch({"items": [4, 5], "site": 7})
    drain()
    state = workflow_result(run_id)
    assert state["site"] == "the child's"
    assert [result["output"] for result in state["items_results"]["results"]] == [4, 5]
    assert state["after"]
    assert "item" not in state


def test_a_childs_jump_to_the_end_does_not_end_its_parent():
    flow = workflow("parent").then(saga("a", "b")).then(act, name="after")
    flow.dispatch({"scripts": {"a": {"output": {"_next_step": END}}}})
    drain()
    assert history() == ["a", "after"]


def test_children_share_their_parents_large_values():
    run_id = over(saga("a", "b")).dispatch({"items": range(10), "catalogue": "x" * 100_000})
    drain()
    assert len(workflow_status(children_of(run_id)[-1]).state["catalogue"]) == 100_000
    columns = [(Value, "text"), (WorkflowRun, "state"), (StepRun, "state"), (Branch, "output")]
    assert sum(model.objects.aggregate(size=Sum(Length(name)))["size"] for model, name in columns) < 150_000


@pytest.mark.parametrize(
    ("options", "failing", "status", "succeeded"),
    [
        ({"mode": ForEachMode.ALL}, [], "completed", 3),
        ({"mode": ForEachMode.ALL}, [1], "failed", 1),
        ({"mode": ForEachMode.FIRST_SUCCESS}, [0, 1], "completed", 1),
        ({"mode": ForEachMode.FIRST_SUCCESS}, [0, 1, 2], "failed", 0),
        ({"mode": ForEachMode.QUORUM, "quorum": 2}, [0], "completed", 2),
        ({"mode": ForEachMode.QUORUM, "quorum": 2}, [0, 1], "failed", 0),
        ({"mode": ForEachMode.ALL_SETTLED}, [0, 2], "completed", 1),
        ({"mode": ForEachMode.ALL_SETTLED, "max_failures": 1}, [0, 1], "failed", 0),
    ],
)
def test_every_mode_counts_children(options, failing, status, succeeded):
    items = [{"b": BROKEN} if index in failing else {} for index in range(3)]
    run_id = over(saga("a", "b"), max_concurrency=1, **options).dispatch({"items": items})
    drain()
    run = workflow_status(run_id)
    aggregate = run.state["items_results"]
    assert (run.status, aggregate["succeeded"]) == (status, succeeded)
    assert [failure["index"] for failure in aggregate["failures"]] == failing
    for failure in aggregate["failures"]:
        assert failure["error_type"] == "WorkflowFailed"
        assert "Step 'b' failed: ValueError: boom" in failure["error_message"]
    check_invariants()


def test_no_items_start_no_children():
    run_id = over(saga("a")).dispatch({"items": []})
    drain()
    assert workflow_result(run_id)["items_results"]["total"] == 0
    assert not runs_named("saga")


def test_ten_times_the_children_take_ten_times_the_statements():
    def statements_for(count):
        executed = []

        def note(execute, sql, *arguments):
            executed.append(sql)
            return execute(sql, *arguments)

        with connection.execute_wrapper(note):
            run_id = over(workflow("child").then(act)).dispatch({"items": range(count)})
            drain()
        assert workflow_result(run_id)["items_results"]["succeeded"] == count
        return len(executed)

    few, many = statements_for(15), statements_for(150)  # more than one turn starts
    assert 5 * few < many <= 10 * few
    assert len(history()) == 165


def test_max_concurrency_counts_children_that_wait():
    run_id = over(saga("go?"), max_concurrency=2).dispatch({"items": range(5)})
    drain()
    assert len(runs_named("saga")) == 2
    signal_workflow(children_of(run_id)[1], "go")
    drain()
    assert statuses(runs_named("saga")) == ["waiting", "completed", "waiting"]


@pytest.mark.parametrize("options", [{"mode": "first_success"}, {"mode": "quorum", "quorum": 2}])
def test_losers_are_cancelled_and_undo_their_work(options):
    run_id = over(saga("a", "go?"), **options).then(act, name="after").dispatch({"items": range(4)})
    drain()
    children, needed = children_of(run_id), options.get("quorum", 1)
    for child in children[-needed:]:
        signal_workflow(child, "go")
    drain()
    assert workflow_result(run_id)["after"]
    assert statuses(children) == ["cancelled"] * (4 - needed) + ["completed"] * needed
    assert [history(child) for child in children] == [["a", "undo a"]] * (4 - needed) + [["a"]] * needed
    assert [b.status for b in workflow_branches(run_id)] == ["superseded"] * (4 - needed) + ["succeeded"] * needed
    check_invariants()


@pytest.mark.parametrize("then_cancel", [False, True])
def test_a_loser_that_completes_before_it_hears_is_still_undone(then_cancel):
    run_id = over(saga("a", "b", "go?"), mode="first_success").dispatch({"items": range(2)})
    drain()
    children = children_of(run_id)
    if then_cancel:
        pause_workflow(run_id)
        drain()
        for child in children:
            resume_workflow(child)
    for child in children:  # in the test's transaction, so the parent hears of both together
        signal_workflow(child, "go")
    assert statuses(children) == ["completed", "completed"]
    if then_cancel:
        cancel_workflow(run_id)
    drain()
    winner = children.pop(workflow_status(run_id).state["items_results"]["winner"]["index"])
    assert statuses([winner, *children]) == ["completed", "cancelled"]
    assert (history(winner), history(children[0])) == (["a", "b"], ["a", "b", "undo b", "undo a"])
    check_invariants()


def test_a_failed_child_that_loses_before_a_retry_has_resumed_it_is_undone(ledger):
    run_id = over(saga("a", "b"), mode="first_success", max_concurrency=1).dispatch({"items": [{"b": BROKEN}] * 2})
    drain()
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert [history(child) for child in children_of(run_id)] == [["a", "b"], ["a", "undo a"]]


def test_retrying_the_parent_resumes_only_the_failed_child_where_it_stopped(ledger):
    run_id = over(saga("a", "b", "c")).dispatch({"items": [{}, {"b": BROKEN}, {}]})
    drain()
    children = children_of(run_id)
    assert f"Run {children[1]} failed. Step 'b' failed" in workflow_status(run_id).error
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert workflow_result(run_id)["items_results"]["results"][1]["output"].keys() == {"a", "b", "c", "latest"}
    assert children_of(run_id) == children
    assert [history(child) for child in children] == [["a", "b", "c"]] * 3
    assert len({entry.key for entry in ledger.entries("start", run=children[1], step="b")}) == 1
    check_invariants(ledger, retries=1)


def test_a_retry_reaches_a_failed_grandchild(ledger):
    middle = saga("m", name="middle").then(saga("a", "b"))
    run_id = over(middle).dispatch({"items": [{"b": BROKEN}]})
    drain()
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "failed"
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"
    assert history() == ["m", "a", "b"]


def test_a_child_that_was_retried_by_itself_counts_once_its_parent_is_retried(ledger):
    run_id = over(saga("a", "b")).dispatch({"items": [{"b": BROKEN}]})
    drain()
    ledger.open_gate("fixed")
    retry_workflow(*children_of(run_id))
    drain()
    assert statuses([run_id, *children_of(run_id)]) == ["failed", "completed"]
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"
    assert history() == ["a", "b"]
    (branch,) = workflow_branches(run_id)
    assert branch.started_at and branch.duration.total_seconds() > 0


def test_children_that_were_running_when_their_parent_failed_finish_and_count(ledger):
    run_id = over(saga("a", "go?")).dispatch({"items": [{}, {"a": BROKEN}]})
    drain()
    waiting, failed = children_of(run_id)
    assert statuses([run_id, waiting]) == ["failed", "waiting"]
    signal_workflow(waiting, "go")
    drain()
    assert workflow_status(run_id).progress.succeeded == 1
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    signal_workflow(failed, "go")
    drain()
    assert workflow_status(run_id).status == "completed"


@pytest.mark.parametrize("nested", [False, True])
def test_a_compensated_child_starts_afresh_with_new_keys(ledger, nested):
    child = saga("a", "b").compensate_on_failure()
    if nested:
        child = workflow("middle").then(saga("a", "b")).compensate_on_failure()
    run_id = over(child).dispatch({"items": [{"b": BROKEN}]})
    drain()
    ledger.open_gate("fixed")
    if nested:
        cancel_workflow(*children_of(run_id))
    retry_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"
    assert history() == ["a", "undo a", "a", "b"]
    assert len(set(keys_of(ledger, "a"))) == 2


def test_one_retry_finishes_a_childs_failed_compensation_and_then_starts_it_afresh(ledger):
    run_id = over(saga("a", "b").compensate_on_failure()).dispatch({"items": [{"b": BROKEN, "undo a": BROKEN}]})
    drain()
    retry_workflow(run_id)
    drain()
    assert "Compensation 'undo' failed" in workflow_status(run_id).error
    ledger.open_gate("fixed")
    retry_workflow(run_id)
    drain()
    assert (workflow_status(run_id).status, history()) == ("completed", ["a", "undo a", "a", "b"])
    check_invariants()


def test_a_cancelled_child_fails_its_branch_and_starts_afresh_with_its_keys_if_nothing_was_undone(ledger):
    run_id = over(workflow("child").then(act, name="a").wait_for_signal("go")).dispatch({"items": [0]})
    drain()
    (first,) = children_of(run_id)
    cancel_workflow(first)
    drain()
    assert f"WorkflowCancelled: Run {first} was cancelled." in workflow_status(run_id).error
    retry_workflow(run_id)
    drain()
    assert statuses(runs_named("child")) == ["cancelled", "waiting"]
    first_key, second_key = keys_of(ledger, "a")
    assert first_key == second_key


def test_retry_failed_runs_a_new_child_for_each_failure_with_its_index_and_keys(ledger):
    run_id = over(saga("a", "b"), mode="all_settled").dispatch({"items": [{}, {"b": BROKEN}, {}]})
    drain()
    ledger.open_gate("fixed")
    linked = retry_failed(run_id)
    drain()
    (result,) = workflow_result(linked)["items_results"]["results"]
    (child,) = children_of(linked)
    assert result["index"] == workflow_status(child).state["index"] == 1
    assert statuses(children_of(run_id)) == ["completed", "failed", "completed"]
    assert keys_of(ledger, "a")[3] == keys_of(ledger, "a")[1]


def test_retry_failed_gives_new_keys_where_a_grandchild_was_undone(ledger):
    middle = workflow("middle").then(saga("a", "b").compensate_on_failure())
    run_id = over(middle, mode="all_settled").dispatch({"items": [{"b": BROKEN}]})
    drain()
    ledger.open_gate("fixed")
    retry_failed(run_id)
    drain()
    assert history() == ["a", "undo a", "a", "b"]
    assert len(set(keys_of(ledger, "a"))) == 2


def test_cancelling_a_linked_run_leaves_the_children_of_its_source_alone():
    run_id = over(saga("a", "b"), mode="all_settled").dispatch({"items": [{"b": BROKEN}]})
    drain()
    cancel_workflow(retry_failed(run_id))
    drain()
    assert statuses(runs_named("saga")) == ["failed"]
    assert history() == ["a"]


def nest(flow, depth):
    for level in range(depth):
        flow = workflow(f"level{level}").then(flow) if level % 2 else over(flow, f"level{level}")
    return flow


def test_workflows_nest_to_the_stated_depth_and_no_deeper():
    deepest = nest(saga("a", "go?"), MAX_NESTING)
    with pytest.raises(DefinitionError, match=f"at most {MAX_NESTING} deep"):
        workflow("one too many").then(deepest)
    finished, cancelled = (deepest.dispatch({"items": [0]}) for _ in range(2))
    drain()
    leaves = runs_named("saga")
    signal_workflow(leaves[0], "go")
    cancel_workflow(cancelled)
    drain()
    assert statuses([finished, cancelled]) == ["completed", "cancelled"]
    assert [history(leaf) for leaf in leaves] == [["a"], ["a", "undo a"]]
    assert WorkflowRun.objects.filter(status="cancelled").count() == MAX_NESTING + 1
    check_invariants()


@pytest.fixture
def family():
    """A root whose four grandchildren wait for "go"."""
    run_id = over(over(saga("a", "go?", "b"), "middle")).dispatch({"items": [0, 1]})
    drain()
    return run_id, runs_named("middle"), runs_named("saga")


def test_pause_and_resume_reach_grandchildren(family):
    run_id, children, grandchildren = family
    pause_workflow(run_id)
    drain()
    assert statuses(children + grandchildren) == ["paused"] * 6
    for grandchild in grandchildren:
        assert signal_workflow(grandchild, "go")
    drain()
    assert history() == ["a"] * 4
    resume_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "completed"
    assert history() == ["a"] * 4 + ["b"] * 4


@pytest.mark.parametrize("paused", [False, True])
def test_cancel_reaches_grandchildren(family, paused):
    run_id, children, grandchildren = family
    if paused:
        pause_workflow(run_id)
    cancel_workflow(run_id)
    drain()
    assert statuses([run_id, *children, *grandchildren]) == ["cancelled"] * 7
    assert history() == ["a"] * 4 + ["undo a"] * 4
    check_invariants()


def test_cancel_reaches_a_child_that_was_paused_while_it_undid_its_work():
    run_id = over(saga("a", "go?")).dispatch({"items": [0]})
    drain()
    cancel_workflow(*children_of(run_id))
    pause_workflow(run_id)
    drain()
    assert statuses(children_of(run_id)) == ["paused"]
    cancel_workflow(run_id)
    drain()
    assert workflow_status(run_id).status == "cancelled"
    assert history() == ["a", "undo a"]


def test_descendants_are_pruned_with_their_root_and_not_before(family):
    run_id, _, grandchildren = family
    for grandchild in grandchildren[:-1]:
        signal_workflow(grandchild, "go")
    drain()
    assert prune(0).runs == 0
    signal_workflow(grandchildren[-1], "go")
    drain()
    assert workflow_status(run_id).status == "completed"
    assert prune(0).runs == 7
    assert [model.objects.count() for model in (WorkflowRun, StepRun, Branch, Value, RunEvent)] == [0] * 5


def test_a_failed_root_is_not_pruned_while_a_child_still_needs_its_values():
    run_id = over(saga("a", "go?")).dispatch({"items": [{}, {"a": BROKEN}]})
    drain()
    assert prune(0, include_failed=True).runs == 0
    cancel_workflow(run_id)
    drain()
    assert prune(0).runs == 3


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: over(workflow("empty")), "'empty' has no steps"),
        (lambda: over(saga("a"), max_attempts=2), "max_attempts does not apply to the child workflow 'saga'"),
        (lambda: over(saga("a"), rate_limit="5/s"), "rate_limit does not apply"),
        (lambda: workflow("w").parallel([saga("a")]), r"only in then\(\) or for_each\(\)"),
        (lambda: saga("a").on_cancel(saga("b")), r"only in then\(\) or for_each\(\)"),
        (lambda: over(workflow("c").wait_for_signal("go", timeout=1, on_timeout="x")), "'x' is not a step of 'c'"),
    ],
)
def test_a_mistake_with_a_child_is_refused_where_it_is_made(define, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        define()

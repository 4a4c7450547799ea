"""Each call of `workflow.s()` or `chord` in a canvas makes one run, which sends what follows it once."""

import celery
import pytest
from celery import chain, group, signals
from celery.exceptions import ChordError

from django_queuety.models import WorkflowRun
from queuety_celery import WorkflowFailed, cancel_workflow, chord, retry_workflow
from testproject.environment import service_url

from ..support import celery_tasks as tasks
from ..support.canvas_tasks import CANVAS_TASKS, order, rounds
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, got, let_workers_catch_up, wait_for_end
from ..support.servers import Redis, private


@pytest.fixture
def site(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"))
    rig.worker(*CANVAS_TASKS)
    return rig


def run_ids(name, count=1):
    runs = WorkflowRun.objects.filter(name__startswith=name).values_list("pk", flat=True)
    return wait_until(lambda: len(found := list(runs.all())) >= count and found, PATIENCE)


def test_a_chain_that_is_sent_five_times_makes_five_runs(site, ledger):
    pipeline = chain(tasks.same.s(), order.s(), tasks.echo.s())
    pipeline.freeze()
    for number in range(5):
        pipeline.delay({"number": number})
    assert sorted(entry.args[0]["number"] for entry in ledger.wait_for("echo", 5)) == list(range(5))


def test_a_task_can_replace_itself_with_a_chord_again_and_again(site):
    assert got(rounds.delay([0], 3)) == 3


def test_a_chord_can_be_the_body_of_a_chord(site):
    inner = chord([tasks.same.s()], tasks.same.s())
    assert got(chain(tasks.same.s(1), chord([tasks.same.s()], inner)).delay()) == [[1]]


def test_a_second_delivery_starts_no_second_run(site):
    sent = []

    def remember(body, headers, **_):
        sent.append((body, headers))

    signals.before_task_publish.connect(remember)
    result = order.s().delay()
    signals.before_task_publish.disconnect(remember)
    got(result)
    ((body, headers),) = sent
    with site.app.producer_or_acquire() as producer:
        producer.publish(body, headers=headers, routing_key=site.queue(), serializer="json")
    let_workers_catch_up()
    assert len(run_ids("order")) == 1


def test_a_next_workflow_that_is_sent_twice_runs_once(site, ledger):
    ledger.open_gate("lose a reply")
    chain(order.s(), tasks.approved.s()).delay()
    assert wait_for_end(*run_ids("order")).status == "completed"
    let_workers_catch_up()
    assert ledger.is_open("lost") and len(run_ids("approved")) == 1


def test_the_state_stays_out_of_the_result_backend_where_a_chain_goes_on(site, ledger):
    result = chain(order.s({"with_grace": True}), group(tasks.same.si("shipped"), tasks.same.si("billed"))).delay()
    assert (got(result), got(result.parent)) == (["shipped", "billed"], None)
    assert wait_for_end(*run_ids("order")).status == "completed"
    assert not ledger.entries("refund")


@pytest.mark.parametrize("following", [[], [tasks.same.s()]], ids=["to the backend", "to the next task"])
def test_nothing_is_sent_if_the_state_cannot_be_passed_on(site, ledger, following):
    signature = order.s({"with_grace": True})
    signature.link(tasks.same.si("shipped"))
    with pytest.raises(WorkflowFailed, match="cannot be given the result"):
        got(chain(signature, *following).delay())
    let_workers_catch_up()
    assert (len(ledger.entries("refund")), ledger.entries("same")) == (1, [])


@pytest.mark.parametrize("is_link", [True, False])
def test_the_next_task_runs_once_through_an_outage_of_the_result_backend(make_rig, ledger, is_link):
    with private(Redis) as backend:
        rig = make_rig(CELERY_RESULT_BACKEND=backend.url)
        rig.worker(*CANVAS_TASKS, CELERY_RESULT_BACKEND_TRANSPORT_OPTIONS={"retry_policy": {"max_retries": 0}})
        ledger.open_gate("hold")
        following = tasks.same.s().set(ignore_result=True)
        order.s().apply_async(link=following) if is_link else chain(order.s(), following).delay()
        ledger.wait_for("charge")
        backend.stop()
        ledger.open_gate("go")
        (run_id,) = run_ids("order")
        run = WorkflowRun.objects.filter(pk=run_id)
        wait_until(lambda: run.exclude(finished_at=None) or run.filter(steps__retrying=1), PATIENCE)
        backend.start()
        assert wait_for_end(run_id).status == "completed"
        let_workers_catch_up()
        assert len(ledger.entries("same")) == 1


def test_no_worker_need_have_the_default_queue(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"))
    rig.worker(*CANVAS_TASKS, "-Q", queue := rig.queue("other"))
    same = tasks.same.s().set(queue=queue)
    assert got(chain(same.clone((1,)), chord([same.clone()], same.clone())).delay()) == [1]
    assert got(chord([same.clone((2,))], same.clone()).apply_async(countdown=0.1)) == [2]


def test_a_workflow_goes_where_its_first_step_does_if_the_default_queue_has_no_worker(make_rig):
    rig = make_rig(CELERY_RESULT_BACKEND=service_url("redis"))
    routes = {"queuety.branch": {"queue": rig.queue("other")}}
    rig.app.conf.task_routes = rig.app.conf.CELERY_TASK_ROUTES = routes
    rig.worker(*CANVAS_TASKS, "-Q", rig.queue("other"), CELERY_TASK_ROUTES=routes)
    assert got(order.s({"kept": 1}).delay()) == {"kept": 1}


@pytest.mark.parametrize("backend", [service_url("redis"), "django-db"], ids=["redis", "django-db"])
def test_a_retried_workflow_still_completes_celerys_own_chord(make_rig, ledger, backend):
    make_rig(CELERY_RESULT_BACKEND=backend).worker(*CANVAS_TASKS)
    header = [tasks.doubling.s({"numbers": numbers}) for numbers in (["broken"], [1], ["broken"])]
    with pytest.raises((ChordError, WorkflowFailed), match="broken"):  # Celery raises whichever it sees first
        got(celery.chord(header)(tasks.same.s().on_error(tasks.errback.s())))
    failed = [run_id for run_id in run_ids("doubling", 3) if wait_for_end(run_id).status == "failed"]
    ledger.open_gate("fixed")
    for run_id in failed:
        retry_workflow(run_id)
    assert [state["numbers"] for state in ledger.wait_for("same")[0].value] == [["broken"], [1], ["broken"]]
    assert ledger.entries("errback")


def test_cancelling_a_failed_chord_calls_no_errback_again(site, ledger):
    run_id = chord([tasks.failing.s()])(tasks.same.s().on_error(tasks.errback.s())).run_id
    assert wait_for_end(run_id).status == "failed"
    cancel_workflow(run_id)
    assert wait_for_end(run_id).status == "cancelled"
    assert len(ledger.entries("errback")) == 1


def test_the_task_that_starts_a_run_has_the_projects_base_class(rig):
    sent = []

    class Noting(celery.Task):
        def apply_async(self, *args, **options):
            sent.append(self.name)
            return super().apply_async(*args, **options)

    with celery.Celery(task_cls=Noting, broker="memory://", set_as_current=False) as app:
        app.signature(dict(order.s())).delay()
    assert sent == ["queuety.run"]

"""Real workers send to a mock of Sentry on loopback. These run on sentry-sdk 2 as well as 3."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sentry_sdk.envelope import Envelope

from queuety_celery import ForEachMode, workflow, workflow_result

from ..support import odd_errors, sentry_project
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, SHORT_LEASE, wait_for_end


class Ingest(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "br":
            import brotli  # the SDK prefers it where it is installed

            body = brotli.decompress(body)
        else:
            body = gzip.decompress(body)
        self.server.events += filter(None, [Envelope.deserialize(body).get_event()])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Project:
    def __init__(self, make_rig, server):
        self._make_rig = make_rig
        self._server = server

    def start(self, pool, *middleware, log_events=False):
        # One process, so that `events` can rely on the order of sending.
        self.worker = self._make_rig(
            SENTRY_DSN=f"http://key@127.0.0.1:{self._server.server_port}/1",
            SENTRY_LOG_EVENTS=log_events,
            CELERY_IMPORTS=[sentry_project.__name__],
            QUEUETY={**SHORT_LEASE, "MIDDLEWARE": [f"tests.support.sentry.{name}" for name in middleware]},
        ).worker(pool=pool, slots=1 if pool == "prefork" else 3)

    def run(self, handler, items, **options):
        flow = workflow("watched").for_each(
            "items", handler, mode=ForEachMode.ALL_SETTLED, backoff=[0], **{"max_attempts": 2, **options}
        )
        run_id = flow.dispatch({"items": items, "state": private("state")})
        workflow_result(run_id, timeout=PATIENCE)
        return run_id

    def wait_for(self, text):
        wait_until(lambda: text in json.dumps(self._server.events), what=f"an event with {text!r}")

    def events(self):
        """Those since the last call, by branch. Celery logs a dead process itself."""
        workflow("mark").then(sentry_project.mark).dispatch()
        self.wait_for('"message": "mark"')
        events, self._server.events = self._server.events, []
        events = [
            event
            for event in events
            if event.get("message") != "mark" and not event.get("logger", "").startswith(("celery", "multiprocessing"))
        ]
        return sorted(events, key=branch_of)


@pytest.fixture
def project(make_rig):
    with ThreadingHTTPServer(("127.0.0.1", 0), Ingest) as server:
        server.events = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield Project(make_rig, server)
        server.shutdown()


def private(what):
    return f"private-{what}"


def doing(*actions):
    return [{"action": action, "secret": private("item")} for action in actions]


def branch_of(event):
    branch = event["contexts"].get("branch", {})
    return branch.get("index", -1), branch.get("attempt")


def error_of(event):
    values = event["exception"]["values"]
    return next((value for value in values if value["mechanism"].get("exception_id") == 0), values[-1])


@pytest.mark.parametrize("log_events", [False, True], ids=["defaults", "log events"])
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_branchs_last_failure_is_one_clean_event(project, pool, log_events):
    project.start(pool, log_events=log_events)
    items = doing(*["succeed"] * 30, "fail", "fail", "fail once", "decline", "succeed", "unstorable", "fail")
    for handler, options in [
        (sentry_project.handle, {}),
        (sentry_project.handle, {"atomic": True, "timeout": 60}),
        (sentry_project.handle_async, {"per_slot": 10}),
    ]:
        run_id = project.run(handler, items, **options)
        events = project.events()
        assert list(map(branch_of, events)) == [(30, 2), (31, 2), (36, 2)]
        for event in events:
            index, _ = branch_of(event)
            error = error_of(event)
            assert (error["type"], error["value"]) == ("ValueError", f"boom {index}")
            assert error["stacktrace"]["frames"][-1]["vars"] == {"message": repr(f"boom {index}")}
            assert event.get("user", {}).get("id") == (None if index % 2 else f"user-{index}")
            tags = {name: str(value) for name, value in event["tags"].items() if name != "celery_task_id"}
            assert tags == {
                "workflow": "watched",
                "step": handler.__name__,
                "run_id": str(run_id),
                f"item-{index}": "yes",
            }
            # An attempt that has to read the state may open a connection.
            assert [one["message"] for one in event["breadcrumbs"]["values"] if one["message"] != "connect"] == [
                str(index)
            ]
        assert private("") not in json.dumps(events)


@pytest.mark.parametrize("handler", [sentry_project.handle, sentry_project.handle_async])
def test_an_output_that_cannot_be_stored_stays_out_of_the_event(project, handler):
    project.start("prefork")
    workflow("watched").for_each("items", handler).dispatch({"items": doing("unstorable")})
    project.wait_for("UnstorableValue")
    (event,) = project.events()
    assert private("") not in json.dumps(event)


def test_a_handler_that_only_raises_sends_no_value_of_the_state_the_items_or_the_context(project):
    project.start("prefork", log_events=True)
    start = workflow("watched", max_attempts=1)
    for flow in (
        start.for_each("items", sentry_project.only_raises),
        start.for_each("items", sentry_project.only_raises_async),
        start.for_each("items", sentry_project.only_raises_for_a_chunk, chunk_size=2),
        start.for_each("items", sentry_project.handle, reducer=sentry_project.only_raises_in_a_reducer),
        start.for_each("items", sentry_project.only_raises_as_a_task),
        start.for_each("items", sentry_project.passes_them_on),
    ):
        state = {"items": doing("succeed"), "token": private("state")}
        wait_for_end(flow.dispatch(state, context={"tenant": private("context")}))
        events = project.events()
        assert events and private("") not in json.dumps(events)


@pytest.mark.parametrize("middleware", ["report_to_sentry", "report_every_attempt"])
def test_a_middleware_that_reports_brings_no_duplicate(project, middleware):
    project.start("prefork", middleware, log_events=True)
    for handler in (sentry_project.handle, sentry_project.handle_async):
        project.run(handler, doing("fail", "fail once", "succeed"))
        events = project.events()
        assert list(map(branch_of, events)) == [(0, 1), (0, 2), (1, 1)]
        assert private("") not in json.dumps(events)
    project.run(odd_errors.raising, ["frozen"])
    assert [(branch_of(event), error_of(event)["type"]) for event in project.events()] == [
        ((0, 1), "Frozen"),
        ((0, 2), "Frozen"),
    ]


def test_an_odd_exception_is_one_event(project):
    project.start("prefork", log_events=True)
    project.run(odd_errors.raising, odd_errors.ITEMS)
    assert [(branch_of(event)[0], error_of(event)["type"]) for event in project.events()] == [
        (index, error_type) for index, (error_type, attempts) in enumerate(odd_errors.EXPECTED) if attempts == 2
    ]


def test_a_last_attempt_that_is_lost_with_its_worker_is_one_event(project):
    project.start("prefork", log_events=True)
    run_id = project.run(sentry_project.handle, doing("die"))
    project.wait_for("in its last attempt")
    (event,) = project.events()
    assert event["message"].startswith(f"Run {run_id} (watched), step handle, branch 0: worker lost")
    assert branch_of(event) == (0, 2)


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_a_timeout_is_one_event_even_if_the_handler_cannot_be_stopped(project, ledger, pool):
    project.start(pool, log_events=True)
    project.run(sentry_project.handle, doing("hang"), timeout=0.2, max_attempts=1)
    project.wait_for("AttemptTimeout")
    ledger.open_gate("end")
    (event,) = project.events()
    assert (branch_of(event), error_of(event)["type"]) == ((0, 1), "AttemptTimeout")
    assert private("") not in json.dumps(event)

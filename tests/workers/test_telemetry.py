"""Spans and metrics, through OpenTelemetry's own SDK and its Prometheus exporter."""

import json
import re
import shutil
import socket
import subprocess
import sys
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from queuety_celery import workflow, workflow_result, workflow_status

from ..support import otel_project
from ..support.docs import CHECKOUT
from ..support.ledger import wait_until
from ..support.recovery import PATIENCE, fan_out, wait_for_end
from ..support.servers import free_port

ITEMS = ["secret fine", "secret flaky", "secret bad"]


@pytest.fixture
def scrape(rig):
    port = free_port()
    rig.worker("--include", otel_project.__name__, slots=1, METRICS_PORT=port)

    def page():
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
            return response.read().decode()

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening, PATIENCE)  # the worker can be ready before its pool process is
    return page


def sample(page, name, **labels):
    samples = [one for family in text_string_to_metric_families(page) for one in family.samples if one.name == name]
    return next((one.value for one in samples if labels.items() <= one.labels.items()), None)


def test_each_attempt_is_a_span_in_the_dispatchers_trace_and_holds_no_data(scrape, ledger):
    dispatcher = workflow("view").then(otel_project.dispatch_in_a_span).dispatch({"items": ITEMS})
    run_id = workflow_result(dispatcher, PATIENCE)["run"]
    workflow_result(run_id, PATIENCE)
    text = (ledger.directory / "spans.jsonl").read_text()
    spans = list(map(json.loads, text.splitlines()))
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    (checkout,) = [span for span in spans if span["name"] == "checkout"]
    traced = [span for span in spans if span["context"]["trace_id"] == checkout["context"]["trace_id"]]
    assert Counter((names.get(span["parent_id"]), span["name"]) for span in traced) == {
        (None, "checkout"): 1,
        ("checkout", "billing.charge"): 4,
        ("billing.charge", "call the bank"): 4,
        ("checkout", "mail.notify"): 1,
        ("mail.notify", "send the mail"): 1,
    }
    charges = [(span["attributes"], span["status"]["status_code"]) for span in traced if "charge" in span["name"]]
    assert {(one["queuety.index"], one["queuety.attempt"], one.get("error.type"), code) for one, code in charges} == {
        (0, 1, None, "UNSET"),
        (1, 1, "ConnectionError", "ERROR"),
        (1, 2, None, "UNSET"),
        (2, 1, "PermanentError", "ERROR"),
    }
    assert {one["queuety.run_id"] for one, _ in charges} == {run_id} and "secret" not in text


def test_prometheus_gets_attempts_durations_finished_runs_and_the_backlog(scrape, rig, ledger):
    workflow_result(otel_project.billing.dispatch({"items": ITEMS}), PATIENCE)
    waiting = otel_project.billing.dispatch({"items": ["secret later"]})
    fan_out(range(5), queue=rig.queue("dead"))
    wait_until(lambda: workflow_status(waiting).progress.retrying, PATIENCE)
    wait_until(lambda: sample(scrape(), "queuety_runs_finished_total", workflow="billing"), PATIENCE)
    wait_until(lambda: sample(scrape(), "queuety_backlog", state="due") is not None, PATIENCE)
    page, step = scrape(), {"workflow": "billing", "step": "charge"}
    outcomes = ("succeeded", "failed", "deferred")
    assert [sample(page, "queuety_attempts_total", outcome=outcome, **step) for outcome in outcomes] == [2, 2, 1]
    assert sample(page, "queuety_attempt_duration_seconds_count", **step) == 5
    assert sample(page, "queuety_runs_finished_total", workflow="billing", status="completed") == 1
    assert sample(page, "queuety_backlog", queue=rig.queue("dead"), state="due") == 5
    assert sample(page, "queuety_backlog", queue=rig.queue(), state="waiting") == 1
    assert sample(page, "queuety_backlog_age_seconds", queue=rig.queue("dead")) > 0
    assert "secret" not in page


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus's promtool is not on the path")
def test_the_manuals_alert_fires_at_a_processs_first_failure_and_ends_ten_minutes_later(scrape, tmp_path):
    rule = re.search(r"\| A run has failed[^|]*\| `(.*)`", (CHECKOUT / "docs/how-to/monitoring.md").read_text())[1]
    wait_until(lambda: sample(scrape(), "queuety_backlog") is not None, PATIENCE)
    wait_for_end(workflow("doomed").for_each("items", otel_project.charge).dispatch({"items": ["secret bad"]}))
    wait_until(lambda: sample(scrape(), "queuety_runs_finished_total", status="failed"), PATIENCE)
    samples = [one for family in text_string_to_metric_families(scrape()) for one in family.samples]
    # What Prometheus would hold: nothing for five minutes, and then this page once a minute, with time passing.
    series = [
        {
            "series": one.name + "{" + ",".join(f'{name}="{value}"' for name, value in one.labels.items()) + "}",
            "values": f"_x5 {one.value:f}+{60 if one.name.endswith('age_seconds') else 0}x20",
        }
        for one in samples
        if one.labels.get("workflow") == "doomed"
    ]
    firing = [{"exp_labels": {"workflow": "doomed"}}]
    checks = [
        {"eval_time": time, "alertname": "Failed", "exp_alerts": alerts}
        for time, alerts in [("4m", []), ("5m", firing), ("10m", firing), ("16m", [])]
    ]
    rules = {"groups": [{"name": "queuety", "rules": [{"alert": "Failed", "expr": rule}]}]}
    test = {"interval": "1m", "input_series": series, "alert_rule_test": checks}
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", "test.yml"], cwd=tmp_path, check=True)


def test_the_api_without_a_provider_counts_as_none():
    code = (
        "import sys; from queuety_celery import telemetry as ours; assert 'opentelemetry' not in sys.modules; "
        "from opentelemetry import metrics, trace; print(ours.has_tracing(), ours.has_metrics(), ours.current_trace())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False", "None"]

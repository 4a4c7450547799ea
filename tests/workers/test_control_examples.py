"""The invoicing, providers and linkcheck apps of the test site, on real workers."""

from collections import Counter

import pytest
from celery.schedules import crontab
from django.urls import reverse

from django_queuety.models import WorkflowRun
from queuety_celery import update_workflow, workflow_branches, workflow_result, workflow_status
from testproject.invoicing.mock_api import MockPaymentApi
from testproject.invoicing.models import Invoice, Report
from testproject.invoicing.schedule import NIGHTLY_INVOICING
from testproject.invoicing.workflows import nightly_invoicing
from testproject.linkcheck.mock_site import MockSite
from testproject.linkcheck.workflows import check_links
from testproject.providers.mock_providers import MockProviders
from testproject.providers.workflows import best_quote, best_quote_async

from ..support.invariants import check_invariants
from ..support.ledger import wait_until


def make_invoices(region, count):
    return [Invoice.objects.create(region=region, card=f"{region}-{number}", cents=100) for number in range(count)]


def report_of(run_id):
    return Report.objects.get(pk=workflow_result(run_id, timeout=120)["report_id"])


def test_invoicing_from_beat_stays_under_the_limit_and_the_admin_retries_only_the_declines(rig, admin_client):
    invoices = {region: make_invoices(region, 80) for region in ("eu", "us")}
    declined = {region: own[3::25] for region, own in invoices.items()}
    with MockPaymentApi(25, [invoice.card for own in declined.values() for invoice in own]) as api:
        for _ in range(2):
            rig.worker(PAYMENT_API_URL=api.url)
        assert all(isinstance(entry["schedule"], crontab) for entry in NIGHTLY_INVOICING.values())
        beat = rig.start(
            *("celery", "-A", "testproject", "beat", "--schedule", str(rig.directory / "beat")),
            CELERY_BEAT_SCHEDULE={name: {**entry, "schedule": 3} for name, entry in NIGHTLY_INVOICING.items()},
        )
        wait_until(lambda: WorkflowRun.objects.count() == 2, 90)
        beat.kill()
        runs = {workflow_status(run.id).state["region"]: run.id for run in WorkflowRun.objects.all()}
        for region, run_id in runs.items():
            report = report_of(run_id)
            assert report.charged == 76
            assert report.declines == [{"invoice": one.pk, "reason": "insufficient_funds"} for one in declined[region]]
        first_night = list(api.calls)
        assert Counter(call.status for call in first_night) == {200: 152, 402: 8}
        assert {call.card[:2] for call in first_night[:80]} == {"eu", "us"}, "the runs overlapped"

        api.declined_cards.clear()
        for _ in range(2):
            button = reverse("admin:django_queuety_workflowrun_retry_failed", args=[runs["eu"]])
            assert admin_client.post(button).status_code == 302
        report = report_of(WorkflowRun.objects.exclude(pk__in=runs.values()).get().id)

    assert (report.charged, report.declines) == (4, [])
    refused = [(call.card, call.key) for call in first_night if call.status == 402 and call.card.startswith("eu")]
    assert sorted((call.card, call.key) for call in api.calls[len(first_night) :]) == sorted(refused)
    assert set(Invoice.objects.filter(charge_id="")) == set(declined["us"])
    assert len(api.charges) == 156
    check_invariants()


def test_an_invoice_whose_charge_timed_out_is_not_charged_again_the_next_night(rig):
    unanswered, _ = invoices = make_invoices("eu", 2)
    with MockPaymentApi(25) as api:
        api.unanswered_cards.add(unanswered.card)
        first_night = nightly_invoicing.dispatch({"region": "eu"})
        update_workflow(first_night, "charge", backoff=[0])
        rig.worker(PAYMENT_API_URL=api.url)
        assert report_of(first_night).declines == [{"invoice": unanswered.pk, "reason": "ConnectionError"}]
        api.unanswered_cards.clear()
        assert report_of(nightly_invoicing.dispatch({"region": "eu"})).charged == 1
    assert sorted(charge["card"] for charge in api.charges.values()) == [invoice.card for invoice in invoices]
    assert set(Invoice.objects.values_list("charge_id", flat=True)) == {"ch_1", "ch_2"}


def test_invoicing_backs_off_when_the_api_is_stricter_than_expected(rig):
    make_invoices("eu", 10)
    with MockPaymentApi(per_second=2) as api:
        rig.worker(PAYMENT_API_URL=api.url)
        run_id = nightly_invoicing.dispatch({"region": "eu"})
        assert report_of(run_id).charged == len(api.charges) == 10
    assert 429 in {call.status for call in api.calls}
    assert {branch.attempts for branch in workflow_branches(run_id)} == {1}


@pytest.mark.parametrize(("flow", "slots"), [(best_quote, 5), (best_quote_async, 1)], ids=["interrupt", "async"])
def test_five_providers_are_asked_together_and_the_losers_stop_and_clean_up(rig, flow, slots):
    rig.worker(slots=slots)
    with MockProviders() as providers:
        run_id = flow.dispatch({"providers": providers.urls("abcde")})
        wait_until(lambda: len(providers.asked) == 5)
        providers.answer("a", None)
        wait_until(lambda: workflow_status(run_id).progress.failed)
        providers.answer("b", 900)
        providers.answer("d", 700)
        state = workflow_result(run_id, timeout=60)
        # The losers are never answered, and their timeout is further off than this.
        wait_until(lambda: len(providers.closed_at) == 5, timeout=20)
    assert (state["provider"], state["cents"]) == (f"{providers.url}/d", 700)
    statuses = [branch.status for branch in workflow_branches(run_id)]
    assert statuses == ["failed", "succeeded", "superseded", "succeeded", "superseded"]
    check_invariants()


def test_the_link_checker_keeps_two_hundred_requests_open_on_two_slots(rig):
    rig.worker(slots=2)
    paths = [f"/page/{number}" for number in range(1998)] + ["/gone/1", "/drop/1"]
    with MockSite(hold_until=200) as site:
        run_id = check_links.dispatch({"urls": [site.url + path for path in paths] + ["mailto:someone"]})
        assert workflow_result(run_id, timeout=120)["broken"] == {
            f"{site.url}/gone/1": "HTTP 404",
            f"{site.url}/drop/1": "IncompleteReadError",
            "mailto:someone": "ValueError",
        }
    assert site.most_at_once == 200
    assert site.hits == Counter([*paths, "/drop/1"])
    check_invariants()

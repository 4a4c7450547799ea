"""In a browser: a typed payload outlives the session, and Back posts nothing again."""

import pytest
from django.contrib.sessions.models import Session

from queuety_celery import signal_workflow, workflow, workflow_status

from ..support.admin import url
from ..support.handlers import echo
from ..support.runs import Slots, statuses
from .test_admin_in_a_browser import expect, page, pytestmark

__all__ = ["page", "pytestmark"]
PAYLOAD = '{"approved": true}'


@pytest.fixture
def run_id(rig):
    return workflow("twice").wait_for_signal("ok", name="first").wait_for_signal("ok", name="second").dispatch()


def send_after_the_session_has_expired(page, run_id):
    page.goto(url("change", run_id))
    page.get_by_label("Payload").fill(PAYLOAD)
    Session.objects.all().delete()
    page.get_by_role("button", name="Send signal").click()
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill("password")


def kept(page):
    page.wait_for_load_state()
    return page.evaluate("Object.keys(sessionStorage).filter((key) => key.startsWith('queuety'))")


def test_a_payload_is_there_after_a_login_and_forgotten_once_it_is_sent(page, run_id):
    send_after_the_session_has_expired(page, run_id)
    page.get_by_role("button", name="Log in").click()
    expect(page.get_by_label("Payload")).to_have_value(PAYLOAD)
    page.get_by_role("button", name="Send signal").click()
    expect(page.get_by_text("Sent the signal ok.")).to_be_visible()
    assert kept(page) == [] and workflow_status(run_id).state["ok"] == {"approved": True}
    expect(page.get_by_label("Payload")).to_have_value("")
    expect(page.locator("#q-unsent")).to_be_hidden()


def test_a_payload_for_a_wait_that_ended_during_the_login_is_shown_but_not_offered_to_the_next(page, run_id):
    send_after_the_session_has_expired(page, run_id)
    signal_workflow(run_id, "ok", "someone else")
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("#q-unsent")).to_be_visible()
    expect(page.locator("#q-unsent")).to_contain_text(PAYLOAD)
    expect(page.get_by_label("Payload")).to_have_value("")
    assert kept(page) == []


def test_back_after_a_skip_shows_a_page(rig, page):
    slots = Slots(workflow("w").for_each("items", echo, mode="all_settled").dispatch({"items": [1, 2]}))
    slots.fail(slots.claim(), permanent=True)
    page.goto(url("change", slots.run_id))
    page.get_by_role("button", name="Skip this one").click()
    page.get_by_role("button", name="Skip 1 branch").click()
    expect(page.get_by_text("Skipped 1 branch of step echo.")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("heading", name="Nothing to skip")).to_be_visible()
    assert statuses(slots.run_id)[0] == "skipped"


def test_back_after_a_bulk_cancel_shows_the_list(page, run_id):
    page.reload()
    page.locator("[name=_selected_action]").check()
    page.locator("select[name=action]").select_option("cancel")
    page.locator("button[name=index]").click()
    page.wait_for_selector("text=Cancel them")
    page.wait_for_load_state()
    page.get_by_role("button", name="Cancel them").click()
    expect(page.get_by_text(f"Cancelled run #{run_id}.")).to_be_visible()
    page.go_back()
    expect(page.locator("#result_list")).to_be_visible()

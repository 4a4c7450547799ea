import re
import shutil

import pytest
from django.db import connection

from django_queuety.pruning import delete_runs
from queuety_celery import WorkflowFailed, retry_workflow, signal_workflow, workflow, workflow_result, workflow_status
from testproject.backfill.models import Account

from ..support import handlers
from ..support.admin import BROKEN, fan_out, url
from ..support.controlled import points
from ..support.ledger import wait_until
from ..support.recovery import SHORT_LEASE, wait_for_end
from ..support.servers import Redis, private

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need the playwright package")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the browser tests need chromium on PATH")
PATIENCE_MS = 90_000


def only_own_files(get_response):
    """Middleware: the browser refuses, and reports, any inline script or style and any other origin."""

    def respond(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return respond


@pytest.fixture
def page(live_server, admin_user, settings, monkeypatch):
    """Chromium, logged in through the form. Any error in its console fails the test."""
    settings.MIDDLEWARE = [f"{__name__}.only_own_files", *settings.MIDDLEWARE]
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # playwright keeps an event loop in this thread
    expect.set_options(timeout=PATIENCE_MS)
    errors = []
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page(base_url=live_server.url)
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(url("changelist"))
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill("password")
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(url("changelist"))
        yield page
        connection.close()  # Django gives a thread another connection while it has an event loop
    assert not errors


def test_an_operator_retries_a_failed_run_and_watches_it_complete(rig, ledger, page):
    rig.worker()
    state = {"scripts": {"publish": {"wait": "publish"}}}
    run_id = fan_out([0, 1, 2, BROKEN], name="nightly", run=False, state=state)
    with pytest.raises(WorkflowFailed):
        workflow_result(run_id, timeout=90)
    ledger.wait_for("end", 3, step="work")
    wait_until(lambda: workflow_status(run_id).progress.succeeded == 3)

    page.reload()
    page.get_by_role("link", name="nightly").first.click()
    expect(page.locator("#q-status")).to_have_text("failed")
    page.locator("summary", has_text="boom 3").click()
    expect(page.get_by_text("Traceback (most recent call last)")).to_be_visible()
    expect(page.get_by_text("Re-runs 1 failed branch; keeps 3 results.")).to_be_visible()

    ledger.open_gate("fixed")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#q-status")).to_have_text("running")
    page.evaluate("window.neverReloaded = true")
    expect(page.get_by_role("link", name="4 succeeded")).to_be_visible()
    ledger.open_gate("publish")
    expect(page.locator("#q-status")).to_have_text("completed")
    expect(page.get_by_role("button", name="Pause")).to_have_count(0)
    assert page.evaluate("window.neverReloaded")
    assert ledger.starts(step="work") == {0: 1, 1: 1, 2: 1, 3: 2}


def test_a_refresh_does_not_turn_a_half_written_answer_into_one_for_the_next_wait(rig, page):
    run_id = workflow("twice").wait_for_signal("ok", name="first").wait_for_signal("ok", name="second").dispatch()
    page.goto(url("change", run_id))
    page.get_by_label("Payload").fill('"for the first"')
    signal_workflow(run_id, "ok", "someone else")
    expect(page.locator(".q-step.q-waiting")).to_contain_text("second")
    expect(page.locator("#q-unsent")).to_contain_text('"for the first"')
    expect(page.locator("#q-unsent")).to_be_visible()
    expect(page.get_by_label("Payload")).to_have_value("")

    page.get_by_label("Payload").fill('"for the second"')
    page.get_by_role("button", name="Send signal").click()
    expect(page.locator("#q-status")).to_have_text("completed")
    assert workflow_status(run_id).state["ok"] == "for the second"


def test_a_live_page_keeps_tracebacks_open_asks_before_cancelling_and_admits_to_being_stale(rig, ledger, page):
    rig.worker()
    flow = workflow("slow", max_attempts=1).for_each("items", handlers.scripted, mode="all_settled")
    run_id = flow.wait_for_signal("never").dispatch({"items": [BROKEN, {"wait": "go"}]})
    page.goto(url("change", run_id))
    page.locator("summary", has_text="boom 0").click()
    ledger.open_gate("go")
    expect(page.locator("#q-status")).to_have_text("waiting")
    expect(page.get_by_role("link", name="1 succeeded")).to_be_visible()
    expect(page.get_by_text("Traceback (most recent call last)")).to_be_visible()

    with page.expect_event("dialog") as asked:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Cancel").click()
    assert re.match(r"Cancel slow #\d+\?", asked.value.message)

    page.context.clear_cookies()
    expect(page.get_by_text("may be out of date")).to_be_visible()
    assert workflow_status(run_id).status == "waiting"


def test_an_operator_finds_a_stuck_run_and_moves_it_to_a_live_queue(rig, ledger, page):
    rig.worker()
    run_id = workflow("lonely").then(handlers.step, queue=rig.queue("typo")).dispatch()
    page.reload()
    page.get_by_role("link", name="1 stuck").click()
    page.locator("#result_list").get_by_role("link", name="lonely").click()
    expect(page.get_by_text("which no running worker consumes")).to_be_visible()
    page.get_by_role("link", name="Change limits").click()
    page.get_by_label("queue", exact=True).fill("")
    page.get_by_role("button", name="Change step").click()
    expect(page.locator("#q-status")).to_have_text("completed")
    assert workflow_status(run_id).state["step"]


def test_an_operator_finds_an_item_runs_it_now_and_skips_another_while_the_page_refreshes(rig, ledger, page):
    rig.worker()
    items = [{"fail": 1, "name": "flaky"}, {"fail": 9, "name": "hopeless"}, {"wait": "go"}]
    run_id = workflow("w").for_each("items", handlers.scripted, backoff=[3600]).dispatch({"items": items})
    wait_until(lambda: workflow_status(run_id).progress.retrying == 2)
    page.goto(url("step", run_id, 1))
    page.get_by_label("Item", exact=True).fill("flaky")
    page.get_by_role("button", name="Find").click()
    page.wait_for_url(re.compile("item=flaky"))
    page.get_by_label("Choose branch 0").check()
    page.get_by_role("button", name="Run the ticked now").click()
    expect(page.get_by_text("Made 1 branch of step scripted due now.")).to_be_visible()

    page.goto(url("step", run_id, 1))
    page.get_by_label("Choose branch 1").check()
    ledger.open_gate("go")
    expect(page.get_by_role("link", name="2 succeeded")).to_be_visible()
    page.get_by_role("button", name="Skip the ticked").click()
    page.get_by_label("Reason").fill("It can never work.")
    page.get_by_role("button", name="Skip 1 branch").click()
    expect(page.get_by_role("link", name="1 skipped")).to_be_visible()
    assert wait_for_end(run_id).status == "completed"


def test_a_refresh_keeps_the_focus_and_the_selection_and_follows_a_colleagues_retry_and_delete(rig, ledger, page):
    rig.worker()
    run_id = fan_out([BROKEN, {"wait": "go"}], run=False, state={"scripts": {"publish": {"wait": "publish"}}})
    wait_for_end(run_id)
    page.goto(url("change", run_id))
    page.get_by_role("button", name="Cancel").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#step-1 .q-does'))")
    for gate in ("fixed", "go"):
        ledger.open_gate(gate)
    retry_workflow(run_id)
    expect(page.get_by_role("link", name="2 succeeded")).to_be_visible()
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "tests.support.handlers.step"

    ledger.open_gate("publish")
    expect(page.get_by_role("link", name="Delete")).to_be_visible()
    wait_until(lambda: delete_runs([run_id]).deleted)
    expect(page.get_by_text("This run has been deleted.")).to_be_visible()
    expect(page.get_by_role("link", name="Delete")).to_have_count(0)


def test_a_double_click_on_retry_works_while_the_broker_is_down(make_rig, ledger, page):
    with private(Redis) as broker:
        make_rig(broker.url, QUEUETY=SHORT_LEASE).worker()
        run_id = fan_out([0, BROKEN], run=False)
        wait_for_end(run_id)
        ledger.open_gate("fixed")
        broker.stop()
        page.goto(url("change", run_id))
        page.get_by_role("button", name="Retry").dblclick()
        expect(page.locator(".messagelist")).to_have_text(f"Retried run #{run_id}.")
        broker.start()
        expect(page.locator("#q-status")).to_have_text("completed")
    assert ledger.starts(step="work")[1] == 2


@pytest.mark.parametrize("width", [1280, 390])
def test_a_long_name_hides_neither_the_status_nor_the_error(page, ledger, width):
    run_id = fan_out([{"permanent": None, "url": "x" * 150}], name="long" * 45)
    page.set_viewport_size({"width": width, "height": 900})
    for address, error in [(url("changelist"), ".q-remark"), (url("step", run_id, 2), ".q-result summary")]:
        page.goto(address)
        for selector in ("table .q-badge", error):
            box = page.locator(selector).bounding_box()
            assert box["x"] + box["width"] <= width
        assert box["width"] >= 200
        assert page.evaluate(
            "[...document.querySelectorAll('.results')].every(e => e.scrollWidth <= e.clientWidth + 1)"
        )


def test_an_operator_goes_from_start_through_a_dry_run_and_a_trial_to_the_end(rig, startable, page):
    rig.worker()
    Account.objects.bulk_create(Account(points=Account.MAX_POINTS * (number == 1)) for number in range(6))
    page.reload()
    page.get_by_role("link", name="Start a workflow").click()
    page.get_by_role("link", name=startable).click()
    page.get_by_label("Points").fill("2")
    page.get_by_label("Dry run").check()
    page.get_by_role("button", name=f"Start {startable}").click()
    expect(page.get_by_text("This is a dry run")).to_be_visible()
    expect(page.locator("#q-status")).to_have_text("completed")
    assert points() == [*[0] * 5, Account.MAX_POINTS]

    page.get_by_label("pause after").fill("3")
    page.get_by_role("button", name="Start for real").click()
    expect(page.get_by_text("The run has ended its trial")).to_be_visible()
    expect(page.locator("#q-trial")).to_contain_text("none 2")
    expect(page.locator("summary", has_text="The account is full.")).to_be_visible()
    assert points() == [0, 0, 0, 2, 2, Account.MAX_POINTS]

    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#q-status")).to_have_text("completed")
    assert points() == [*[2] * 5, Account.MAX_POINTS]

from datetime import date
from decimal import Decimal

import pytest
from django.urls import reverse
from django.views.debug import SafeExceptionReporterFilter

from django_queuety.admin.run_page import key_handle
from django_queuety.testing import drain
from queuety_celery import PermanentError, workflow, workflow_branches
from queuety_celery.values import codec

from ..support import handlers
from ..support.admin import download, fan_out, staff_client, text, url

pytestmark = pytest.mark.usefixtures("db", "ledger")
STARS = SafeExceptionReporterFilter.cleansed_substitute
MARKUP = "<img src=x onerror=alert(1)>"


def refuse(state, item, index):
    if index:
        raise type(MARKUP, (PermanentError,), {})(MARKUP, details=item)
    return item


def length(state, item, index):
    return len(item)


def everything_served(client, run_id, step):
    addresses = [url(view, run_id) for view in ("change", "live", "download_state", "download_context")]
    addresses += [url("step", run_id, step), url("download_step", run_id, step), url("changelist")]
    addresses += [url(view, run_id, step, index) for view in ("branch", "download_branch") for index in (0, 1)]
    addresses += [url("download_value", run_id, key_handle(key)) for key in download(client, addresses[2])]
    for address in [*addresses, reverse("admin:django_queuety_branch_changelist")]:
        response = client.get(address)
        assert response.status_code == 200, address
        yield address, response, response.getvalue().decode()


def test_users_text_is_never_markup(admin_client):
    flow = workflow(MARKUP).for_each(MARKUP, refuse, name=MARKUP, queue=MARKUP)
    run_id = flow.dispatch({MARKUP: [MARKUP, {MARKUP: MARKUP}], "\0\ud800": "\0\ud800"}, context={MARKUP: MARKUP})
    assert "<img src=x" not in admin_client.get(url("changelist")).content.decode()
    drain()
    for address, response, body in everything_served(admin_client, run_id, 1):
        if response.streaming:
            assert response["Content-Type"] == "application/json"
            assert response["Content-Disposition"].startswith("attachment")
        else:
            assert "<img src=x" not in body and "&lt;img src=x" in body, address


@pytest.mark.parametrize("padding", [0, 500, 5000])
def test_secrets_are_masked_at_any_depth_on_pages_and_in_downloads(admin_client, padding):
    value = {"user": "ada", "deep": [{"Password": "hunter2" * (1 + padding // 7)}], "rest": "x" * padding}
    flow = workflow("secrets").for_each("items", refuse, mode="all_settled", reducer=handlers.summarise)
    run_id = flow.dispatch({"items": [value, value], "one": value, "api_key": "hunter2"}, context=value)
    drain()
    for address, _, body in everything_served(admin_client, run_id, 1):
        assert "hunter" not in body, address
    assert "hunter" not in text(admin_client, url("branch", run_id, 2, 0))
    page = text(admin_client, url("branch", run_id, 1, 1))
    assert page.count("'user': 'ada'") == page.count(f"'Password': '{STARS}'") == 2
    assert download(admin_client, url("download_state", run_id))["one"] == value | {"deep": [{"Password": STARS}]}


def test_the_items_of_a_secret_list_are_secret_in_branches_and_children(admin_client):
    child = workflow("child").then(workflow("grandchild").then(handlers.step))
    flow = workflow("rotate").for_each("tokens", length, "lengths", mode="quorum", quorum=2).for_each("tokens", child)
    run_id = flow.dispatch({"tokens": ["hunter2", "hunter3"]})
    drain()
    for address, _, body in everything_served(admin_client, run_id, 1):
        assert "hunter" not in body, address
    child_id = next(workflow_branches(run_id)).child_id
    for descendant in (child_id, next(workflow_branches(child_id, "grandchild")).child_id):
        assert f"item {STARS}" in text(admin_client, url("change", descendant))
        assert download(admin_client, url("download_state", descendant))["item"] == STARS


@pytest.mark.parametrize("depth", [1, 2])
def test_the_items_of_a_secret_list_are_secret_in_the_results_that_a_child_gives_its_parent(admin_client, depth):
    flow = workflow("inner").for_each("tokens", length, "lengths", mode="first_success")
    for _ in range(depth):
        flow = workflow("outer").for_each("items", flow, "done")
    run_id = flow.dispatch({"items": [1, 2], "tokens": ["hunter2"]})
    drain()
    for address, _, body in everything_served(admin_client, run_id, 1):
        assert "hunter" not in body, address


def test_a_number_too_long_to_write_breaks_no_page_or_download(admin_client):
    run_id = workflow("w").for_each("items", refuse, mode="all_settled").dispatch({"items": [10**5000, [10**5000]]})
    drain()
    assert list(everything_served(admin_client, run_id, 1))
    assert admin_client.get(url("download_all_failures")).getvalue().count(b"\r\n") == 2


def test_filters_cannot_probe_masked_values(admin_client):
    fan_out([1], state={"api_key": "hunter2"})
    for lookup in ("state__contains", "context__regex", "steps__state__contains", "parent__state__contains"):
        assert admin_client.get(url("changelist"), {lookup: "hunter"}).status_code == 400
    assert admin_client.get(reverse("admin:django_queuety_branch_changelist"), {"output__gt": "h"}).status_code == 400


def test_large_values_are_cut_short_and_download_whole(admin_client):
    state = {"text": "é" * 500_000, "rows": [{"n": n} for n in range(30_000)], "blob": b"\1" * 100_000}
    run_id = fan_out(["y" * 400_000], state=state | {"price": Decimal("1.50"), "day": date(2030, 1, 31)})
    for address in (url("change", run_id), url("step", run_id, 2), url("branch", run_id, 2, 0)):
        assert len(admin_client.get(address).content) < 60_000
    page = text(admin_client, url("change", run_id))
    assert "rows 30,000 items" in page and "[{'n': 0}, {'n': 1}" in page and "text 2.9 MB (too large to show)" in page
    assert "Decimal('1.50')" in page and "datetime.date(2030, 1, 31)" in page
    assert page.count("Cut short.") == 4
    for key, value in state.items():
        body = admin_client.get(url("download_value", run_id, key_handle(key))).getvalue().decode()
        assert codec.decode(body) == value
    assert download(admin_client, url("download_branch", run_id, 2, 0))["output"] == "y" * 400_000


def test_a_state_of_very_many_keys_is_cut_short_too(admin_client):
    written = {f"k{number}": f"{number}" * 250 for number in range(300)}
    run_id = fan_out([], state={"scripts": {"plan": {"output": written}}})
    assert "The download also has the 204 other keys" in text(admin_client, url("change", run_id))
    assert "Cut short." in text(admin_client, url("branch", run_id, 1, 0))
    assert download(admin_client, url("download_branch", run_id, 1, 0))["output"] == written


def test_branches_download_by_status(admin_client):
    run_id = fan_out(["a", {"permanent": [1]}], mode="all_settled")
    (failed,) = download(admin_client, url("download_step", run_id, 2), status="failed")
    assert (failed["index"], failed["error_message"], failed["details"]) == (1, "declined", [1])
    results = download(admin_client, url("download_state", run_id))["items_results"]
    assert [(branch["status"], branch["output"]) for branch in results] == [("succeeded", "a"), ("failed", None)]


def test_pages_and_downloads_need_the_view_permission():
    run_id = fan_out([0, 1])
    viewer, outsider = staff_client("view_workflowrun", "view_branch"), staff_client("retry_workflowrun")
    for address, _, _ in everything_served(viewer, run_id, 2):
        assert outsider.get(address).status_code == 403, address

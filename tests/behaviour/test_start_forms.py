"""Starting a workflow with its form, in the admin and on the command line."""

from datetime import date, datetime
from urllib.parse import quote

import pytest
from django import forms
from django.contrib.auth.models import Group
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from django_queuety.models import WorkflowRun
from django_queuety.testing import drain
from queuety_celery import DefinitionError, cancel_workflow, workflow, workflow_status
from testproject.backfill.models import Account

from ..support import handlers
from ..support.admin import field, press, staff_client, text, url
from ..support.command import queuety
from ..support.controlled import points
from ..support.start_form import BONUS, BonusForm

pytestmark = pytest.mark.django_db

MARKUP = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def media(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path / "media"
    return settings.MEDIA_ROOT


@pytest.fixture
def page(startable):
    return f"{url('start')}?workflow={quote(startable)}"


def filled(client, page, **values):
    shown = client.get(page).context["care"]["press"].value()
    return {"queuety-press": shown, **{name.replace("care_", "queuety-"): value for name, value in values.items()}}


def only_run():
    return workflow_status(WorkflowRun.objects.get().pk)


def files_in(media):
    return [path for path in media.rglob("*") if path.is_file()]


def test_the_cleaned_data_is_the_state_and_pressing_twice_starts_one_run_in_the_name_of_its_user(
    admin_client, page, media
):
    first, second = (Group.objects.create(name=name) for name in "ab")
    assert "Start a workflow" in text(admin_client, url("changelist"))
    data = filled(
        admin_client, page, points=2, note="hello", day="2030-01-31", group=first.pk, others=[first.pk, second.pk]
    )
    for _ in range(2):
        response = admin_client.post(page, data | {"file": SimpleUploadedFile("../my list.csv", b"a,b")})
        assert response.url == url("change", only_run().id)
    state = dict(only_run().state)
    assert default_storage.open(name := state.pop("file")).read() == b"a,b" and name.endswith("/my_list.csv")
    assert state == {
        "points": 2,
        "note": "hello",
        "notify": False,
        "day": date(2030, 1, 31),
        "group": first.pk,
        "others": [first.pk, second.pk],
    }
    assert len(files_in(media)) == 1
    assert text(admin_client, url("history", only_run().id)).count("admin Started the run.") == 1

    admin_client.post(page, data | {"points": 3})
    admin_client.post(page, filled(admin_client, page, points=3))
    assert WorkflowRun.objects.count() == 3, "other values, or another visit, start another"


def test_a_mended_file_of_the_same_name_and_size_starts_another(admin_client, page):
    data = filled(admin_client, page, points=1)
    for content in (b"a;b", b"a,b"):
        admin_client.post(page, data | {"file": SimpleUploadedFile("list.csv", content)})
    names = [workflow_status(run.pk).state["file"] for run in WorkflowRun.objects.order_by("pk")]
    assert [default_storage.open(name).read() for name in names] == [b"a;b", b"a,b"]


def test_errors_are_shown_and_values_stay_text(admin_client, page):
    response = admin_client.post(page, filled(admin_client, page, points=0, note=MARKUP, care_pause_after=0))
    assert response.text.count("greater than or equal to 1") == 2 and MARKUP not in response.text
    assert not WorkflowRun.objects.exists()


def test_from_a_dry_run_through_a_trial_to_the_end(admin_client, page):
    Account.objects.bulk_create(Account(points=Account.MAX_POINTS * (number == 1)) for number in range(5))
    untouched, data = points(), filled(admin_client, page, points=2, note=MARKUP, care_dry_run="on")
    assert [press(admin_client, page, **data) for _ in range(2)] == [
        ["Started a dry run."],
        ["This run had already been started."],
    ]
    dry = only_run().id
    assert "Start for real" not in text(admin_client, url("change", dry))
    assert "no finished dry run" in press(admin_client, url("start_for_real", dry))[0]
    drain()
    assert points() == untouched

    data = {"queuety-press": field(admin_client, url("change", dry), "queuety-press"), "queuety-pause_after": 3}
    assert press(admin_client, url("start_for_real", dry), **data) == ["Started the run, with a trial of 3 items."]
    assert press(admin_client, url("start_for_real", dry), **data) == ["This run had already been started."]
    drain()
    trial = WorkflowRun.objects.exclude(pk=dry).get().pk
    shown = text(admin_client, url("change", trial))
    assert all(words in shown for words in ("has ended its trial", f"{MARKUP} 2", "The account is full.", "Resume"))
    assert MARKUP not in admin_client.get(url("change", trial)).text
    assert points() == [0, 0, 2, 2, Account.MAX_POINTS]
    press(admin_client, url("resume", trial))
    drain()
    assert points() == [2, 2, 2, 2, Account.MAX_POINTS]


def test_a_dry_run_needs_nobody_and_can_be_started_for_real_again_after_a_cancel(admin_client, startable):
    Account.objects.create(points=Account.MAX_POINTS)
    queuety("start", startable, "--param", "points=1", "--dry-run")
    dry = WorkflowRun.objects.get().pk
    drain()
    ending = queuety("resume", dry, "--wait").out
    assert ending.endswith(f"Dry run {dry} completed. 1 item(s) failed: see `queuety status {dry} --failures`.\n")
    assert workflow_status(dry).needs is None
    assert "The account is full." in text(admin_client, url("change", dry))

    for count in (2, 3):
        for said in ("Started the run.", "This run had already been started."):
            assert press(admin_client, url("start_for_real", dry), **{"queuety-press": "1"}) == [said]
        assert WorkflowRun.objects.count() == count
        cancel_workflow(WorkflowRun.objects.latest("pk").pk)
        drain()


def test_the_command_says_when_a_key_has_found_an_earlier_run(startable):
    first, second = (queuety("start", startable, "--param", "points=1", "--idempotency-key", "k").out for _ in range(2))
    assert first.startswith("Started run") and second.endswith("already has this key, so nothing was started.\n")


def test_a_dry_run_is_offered_only_where_it_is_possible_and_never_becomes_a_real_one(admin_client, startable, media):
    workflow("plain").then(handlers.step).register(form=BonusForm)
    page = f"{url('start')}?workflow=plain"
    assert list(admin_client.get(page).context["care"].fields) == ["press"]
    data = filled(admin_client, page, points=1, care_dry_run="on", file=SimpleUploadedFile("a.csv", b"a"))
    assert "Nothing was started. A dry run needs atomic=True" in admin_client.post(page, data).text
    assert not WorkflowRun.objects.exists() and not files_in(media)


def test_it_takes_the_permission_and_a_form(admin_client, page):
    dry = BONUS.dispatch({"points": 1}, dry_run=True)
    drain()
    viewer = staff_client("view_workflowrun", "retry_workflowrun")
    assert "Start a workflow" not in text(viewer, url("changelist"))
    assert "Start for real" not in text(viewer, url("change", dry))
    data = {"points": 1, "queuety-press": "x"}
    assert [viewer.post(address, data).status_code for address in (page, url("start_for_real", dry))] == [403, 403]
    assert admin_client.post(f"{url('start')}?workflow=grant_bonus", data).status_code == 404
    assert WorkflowRun.objects.count() == 1
    assert staff_client("view_workflowrun", "start_workflowrun").post(page, data).status_code == 302


def test_the_command_takes_the_same_fields(startable, tmp_path):
    groups = [Group.objects.create(name=name).pk for name in "ab"]
    (tmp_path / "list.csv").write_text("a,b")
    params = ["points=2", "notify=no", f"others={groups[0]}", f"others={groups[1]}", f"file={tmp_path / 'list.csv'}"]
    assert queuety("start", startable, *(f"--param={param}" for param in params)).code == 0
    state = dict(only_run().state)
    assert default_storage.open(state.pop("file")).read() == b"a,b"
    assert state == {"points": 2, "note": "none", "notify": False, "day": None, "group": None, "others": groups}


@pytest.mark.parametrize("once", ["--idempotency-key=import", "--overlap=skip"])
def test_the_command_starts_once_for_the_same_file(startable, tmp_path, media, once):
    (tmp_path / "list.csv").write_text("a,b")
    arguments = "start", startable, "--param=points=1", f"--param=file={tmp_path / 'list.csv'}", once
    assert [queuety(*arguments).code for _ in range(2)] == [0, 0]
    assert default_storage.open(only_run().state["file"]).read() == b"a,b" and len(files_in(media)) == 1

    (tmp_path / "list.csv").write_text("c,d")
    queuety(*arguments)
    assert WorkflowRun.objects.count() == len(files_in(media)) == (1 if "key" in once else 2)


class OddForm(forms.Form):
    prefix = "odd"

    limit = forms.IntegerField(required=False)
    since = forms.SplitDateTimeField(required=False)
    until = forms.SplitDateTimeField(initial=datetime(2031, 1, 1, 12))
    kinds = forms.MultipleChoiceField(choices=[("a", "a"), ("b", "b")], initial=("a", "b"))
    fixed = forms.IntegerField(disabled=True, initial=1)


def test_the_command_never_drops_a_value_that_the_form_would_not_read(startable):
    workflow("odd").then(handlers.step).register(form=OddForm)
    for ignored in ("since=2030-01-31 10:00", "fixed=2"):
        assert "It has: limit, since_0, since_1, until_0," in queuety("start", "odd", f"--param={ignored}").error
    assert queuety("start", "odd", "--param=limit=5", "--param=since_0=2030-01-31", "--param=since_1=10:00").code == 0
    since, until = map(timezone.make_aware, (datetime(2030, 1, 31, 10), datetime(2031, 1, 1, 12)))
    assert only_run().state == {"limit": 5, "since": since, "until": until, "kinds": ["a", "b"], "fixed": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "points: This field is required."),
        (["--param=points=1", "--param=dryrun=true"], "'dryrun' is no name of the form. It has: points, note,"),
        (["--param=points"], "--param takes NAME=VALUE"),
        (["--param=points=many"], "points: Enter a whole number."),
        (["--param=points=1", "--param=points=2"], "is given twice"),
        (["--param=points=1", "--param=notify=maybe"], "is true or false"),
        (["--param=points=1", "--param=file=absent.csv"], "absent.csv cannot be read"),
        (["--param=points=1", "--state={}"], "either --param or --state"),
    ],
)
def test_the_command_refuses_an_unknown_or_invalid_one(startable, arguments, message):
    assert message in queuety("start", startable, *arguments).error
    assert not WorkflowRun.objects.exists()


def test_a_param_needs_a_form_and_a_form_is_a_class(startable):
    assert "has none. Use --state." in queuety("start", "grant_bonus", "--param=points=1").error
    with pytest.raises(DefinitionError, match="a Django form's class"):
        BONUS.register(form=BonusForm())

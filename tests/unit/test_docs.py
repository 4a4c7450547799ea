import dataclasses
import importlib
import re
import sys

import pytest

import queuety_celery
from django_queuety.testing import drain
from queuety_celery.definition import registry
from queuety_celery.settings import Settings
from testproject.backfill.models import Account

from ..support.docs import CHECKOUT, PAGES, blocks


def pages_with(how):
    return [str(page.relative_to(CHECKOUT)) for page in PAGES if any(block.how == how for block in blocks(page))]


@pytest.fixture
def import_examples(db, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_definitions", registry.registered())

    def import_examples(page):
        code = "\n".join(block.code for block in blocks(CHECKOUT / page) if not block.how)
        (tmp_path / "manual_examples.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("manual_examples")

    yield import_examples
    sys.modules.pop("manual_examples", None)


@pytest.mark.parametrize("page", pages_with(""))
def test_a_pages_examples_run(page, import_examples, tmp_path):
    assert import_examples(page).__file__.startswith(str(tmp_path))


def test_the_readmes_backfill_adds_one_point_to_each_account(import_examples):
    Account.objects.bulk_create(Account(points=points) for points in (0, 5, 9))
    import_examples("README.md").bonus.dispatch()
    drain()
    assert sorted(Account.objects.values_list("points", flat=True)) == [1, 6, 10]


def _without_indentation(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


@pytest.mark.parametrize("page", pages_with("from"))
def test_excerpts_match_the_files_that_they_come_from(page):
    for block in blocks(CHECKOUT / page):
        if block.how == "from":
            assert _without_indentation(block.code) in _without_indentation((CHECKOUT / block.path).read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_option_and_setting():
    reference = "".join(page.read_text() for page in CHECKOUT.glob("docs/reference/*.md"))
    classes = (queuety_celery.Workflow, queuety_celery.Current)
    records = (queuety_celery.WorkflowStatus, queuety_celery.BranchInfo, queuety_celery.Progress)
    names = [
        *queuety_celery.__all__,
        *queuety_celery.StepOptions.__annotations__,
        *(name for kind in classes for name in vars(kind)),
        *(field.name for kind in records for field in dataclasses.fields(kind)),
        *(field.name.upper() for field in dataclasses.fields(Settings)),
    ]
    assert [name for name in names if name[0] != "_" and not re.search(rf"`\.?{name}\b", reference)] == []


def test_the_page_on_stuck_runs_has_every_reason():
    listed = re.findall(r"^\| `(\w+)` \|", (CHECKOUT / "docs/how-to/stuck-run.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(reason.value for reason in queuety_celery.BlockReason)

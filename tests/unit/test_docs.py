import dataclasses
import importlib
import re
import sys

import pytest

import queuety_celery
from queuety_celery.definition import registry
from queuety_celery.settings import Settings

from ..support.docs import CHECKOUT, PAGES, blocks


def pages_with(how):
    return [str(page.relative_to(CHECKOUT)) for page in PAGES if any(block.how == how for block in blocks(page))]


@pytest.mark.django_db
@pytest.mark.parametrize("page", pages_with(""))
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    name = re.sub(r"\W", "_", page)
    (tmp_path / f"{name}.py").write_text("\n".join(block.code for block in blocks(CHECKOUT / page) if not block.how))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_definitions", registry.registered())
    try:
        module = importlib.import_module(name)
        assert module.__file__.startswith(str(tmp_path))
    finally:
        sys.modules.pop(name, None)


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

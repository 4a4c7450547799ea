"""Uploading a file, watching its import, and reading the report of its bad lines."""

import json
from itertools import islice

from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import Http404, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from queuety_celery import RunNotFound, workflow_branches, workflow_status

from .forms import UploadForm
from .lines import BadLine
from .models import Upload
from .workflows import MAX_BAD_LINES, import_contacts

LINES_ON_THE_PAGE = 100


@login_required
def start(request):
    form = UploadForm(request.POST, request.FILES) if request.method == "POST" else UploadForm()
    if not form.is_valid():
        return render(request, "contacts/start.html", {"form": form})
    form.instance.owner = request.user
    with transaction.atomic():
        upload = form.save()
        upload.run_id = import_contacts.dispatch({"upload_id": upload.pk})
        upload.save(update_fields=["run_id"])
    return redirect("contacts:progress", upload.pk)


def own_import(request, upload_id):
    upload = get_object_or_404(Upload, pk=upload_id, owner=request.user)
    try:
        return workflow_status(upload.run_id)
    except RunNotFound:
        raise Http404("The record of this import has been pruned.") from None


def bad_lines(run_id):
    for branch in workflow_branches(run_id, status="failed"):
        # Any other error is ours, and its message is not for users.
        is_theirs = branch.error_type == BadLine.__name__
        yield {
            "line": branch.item["number"],
            "problem": branch.error_message if is_theirs else "The line could not be saved.",
            "text": branch.item["data"].decode("utf-8-sig", "backslashreplace").strip()[:200],
        }


@login_required
def progress(request, upload_id):
    run = own_import(request, upload_id)
    context = {
        "upload_id": upload_id,
        "run": run,
        "expected": max(run.progress.total, run.progress.estimated_total or 0),
        "bad_lines": list(islice(bad_lines(run.id), LINES_ON_THE_PAGE)),
        "max_bad_lines": MAX_BAD_LINES,
    }
    return render(request, "contacts/progress.html", context)


@login_required
def report(request, upload_id):
    lines = (json.dumps(line) + "\n" for line in bad_lines(own_import(request, upload_id).id))
    headers = {"Content-Disposition": 'attachment; filename="bad-lines.jsonl"'}
    return StreamingHttpResponse(lines, content_type="application/jsonl", headers=headers)

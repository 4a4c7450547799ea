"""Uploading a file, watching or cancelling its import, and downloading its bad rows."""

from itertools import islice

from django.contrib.auth.decorators import login_required
from django.db import transaction
from django.http import Http404, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from django_queuety.exports import failures_csv
from django_queuety.models import FailedAttempt
from queuety_celery import RunNotFound, cancel_workflow, workflow_branches, workflow_status

from .forms import UploadForm
from .models import Upload
from .workflows import import_contacts

ROWS_ON_THE_PAGE = 20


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


@login_required
def status(request, upload_id):
    return JsonResponse(own_import(request, upload_id).as_dict())


@login_required
@require_POST
def cancel(request, upload_id):
    cancel_workflow(own_import(request, upload_id).id)
    return redirect("contacts:progress", upload_id)


def reason(error_type, error_message):
    # The message of any other error is not for users.
    return error_message if error_type in ("BadRow", "InvalidItem") else "The row could not be saved."


@login_required
def bad_rows(request, upload_id):
    return failures_csv([own_import(request, upload_id).id], reason=reason, filename="bad-rows.csv")


def problem_of_file(run):
    attempts = FailedAttempt.objects.filter(run=run.id, error_type="InvalidCsv")
    return attempts.values_list("error_message", flat=True).last()


@login_required
def progress(request, upload_id):
    run = own_import(request, upload_id)
    failed = islice(workflow_branches(run.id, status="failed"), ROWS_ON_THE_PAGE) if run.status.finished else ()
    context = {
        "upload_id": upload_id,
        "run": run,
        "problem": problem_of_file(run),
        "bad_rows": [
            (branch.item.line, branch.item, reason(branch.error_type, branch.error_message)) for branch in failed
        ],
    }
    return render(request, "contacts/progress.html", context)

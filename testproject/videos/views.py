import json

from django.http import Http404, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from queuety_celery import UsageError, complete_branch, fail_branch


@csrf_exempt
@require_POST
def transcoded(request, token):
    report = json.loads(request.body)
    try:
        if "error" in report:
            counted = fail_branch(token, report["error"], retry=report["is_temporary"])
        else:
            counted = complete_branch(token, {"url": report["url"]})
    except UsageError:
        raise Http404 from None
    return JsonResponse({"counted": counted})

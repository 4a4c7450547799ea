"""Transcode videos at a provider that takes its time, and calls a webhook when each is done."""

from django.urls import reverse

from queuety_celery import ForEachMode, Pending, current, workflow
from testproject import web


def transcode(state, video, index):
    hook = state["site"] + reverse("transcoded", args=[current().token])
    job, key = {"video": video, "callback_url": hook}, f"{current().run_id}-{current().key}"
    response = web.request("POST", f"{state['provider']}/jobs", job, {"Idempotency-Key": key})
    if response.status != 202:
        raise ConnectionError(f"The provider answered {response.status}.")
    return Pending(timeout=state["patience"])


transcode_videos = (
    workflow("transcode_videos")
    .for_each("videos", transcode, mode=ForEachMode.ALL_SETTLED, max_concurrency=50, max_attempts=2)
    .register()
)

"""Serve the admin on loopback, with example runs and a real worker in this process. It needs no other server."""

import argparse
import contextlib
import logging
import secrets
import signal
import threading
import time

from django.contrib.auth import get_user_model
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.urls import reverse

from queuety_celery import RunNotFound, workflow_status

from . import showcase
from .embedded import embedded_site

USUAL_PORT = 8000


def listen(port: int | None) -> ThreadedWSGIServer:
    try:
        return ThreadedWSGIServer(("127.0.0.1", USUAL_PORT if port is None else port), WSGIRequestHandler)
    except (OSError, OverflowError) as error:
        if port is None:
            return listen(0)
        raise SystemExit(f"Cannot listen on port {port}: {error}") from None


def keep_a_run_live(run_id: int) -> None:
    while True:
        with contextlib.suppress(RunNotFound):  # the visitor may delete it
            while not workflow_status(run_id).status.finished:
                time.sleep(1)
        run_id = showcase.start_long_example()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m testproject.demo_admin", description=__doc__)
    parser.add_argument("--port", type=int, help=f"default: {USUAL_PORT}, or a free one if that is taken")
    port = parser.parse_args().port
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listen(port) as server, embedded_site(), contextlib.suppress(KeyboardInterrupt):
        for name in ("django.server", "django.request"):
            logging.getLogger(name).setLevel(logging.ERROR)
        password = secrets.token_hex(6)
        get_user_model().objects.create_superuser("admin", password=password)
        showcase.start_examples()
        live_run = showcase.start_long_example()
        server.set_app(StaticFilesHandler(WSGIHandler()))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        path = reverse("admin:django_queuety_workflowrun_changelist")
        print(f"Open      http://127.0.0.1:{server.server_port}{path}")
        print(f"Username  admin\nPassword  {password}\n")
        print(f"Import a CSV file at http://127.0.0.1:{server.server_port}{reverse('contacts:start')}")
        print("Try Retry on index_site, Skip on close_accounts, Run now on sync_contacts,")
        print("and Change limits on monthly_report and send_reminders.")
        print("Ctrl-C stops the demo and deletes its data.", flush=True)
        try:
            keep_a_run_live(live_run)
        finally:
            server.shutdown()


if __name__ == "__main__":
    main()

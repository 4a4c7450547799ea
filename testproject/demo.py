"""`make demo`: example runs on a real Celery worker inside this process, with no server."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import django
from django.contrib.auth import get_user_model
from django.core.files.base import ContentFile
from django.db.models import Count

from queuety_celery import RunStatus, WorkflowStatus, retry_failed, retry_workflow, workflow_branches, workflow_status

from .embedded import embedded_site
from .indexing import mirrors
from .indexing.workflows import index_site

LATENCIES = {"oslo": 0.9, "lima": 0.2, "pune": 0.1, "kobe": 0.5, "cork": 5}
ACCOUNTS = 10_000
FULL_ACCOUNTS = (404, 7_777, 9_001)
CONTACTS = 10_000
BAD_CONTACTS = {
    12: "Zoë again;person11@example.com",
    4_321: "René;rene.example.com",
    9_876: "Zoë" * 40 + ";long@example.com",
}


def follow(run_id: int) -> WorkflowStatus:
    """Show the run's progress until it has finished."""
    last_line, shown_at = "", 0.0
    while True:
        status = workflow_status(run_id)
        line = f"   {status.status:<9} {status.current_step:<14}"
        if progress := status.progress:
            total = max(progress.total, progress.estimated_total or 0) if progress.more_to_read else progress.total
            filled = 30 * progress.done // max(total, 1)
            line += f" [{'#' * filled:.<30}] {progress.done:,}/{total:,}"
        if sys.stdout.isatty():
            print(f"\r{line}\033[K", end="\n" if status.status.finished else "", flush=True)
        elif line != last_line and (status.status.finished or time.monotonic() > shown_at + 0.25):
            print(line, flush=True)
            last_line, shown_at = line, time.monotonic()
        if status.status.finished:
            return status
        time.sleep(0.03)


def show_index(folder: Path, scratch: Path) -> None:
    print(f"1. index_site: plan, a branch for each text file, reduce, publish\n   over {folder}")
    status = follow(index_site.dispatch({"folder": str(folder), "index_path": str(scratch / "index.json")}))
    if status.status is not RunStatus.COMPLETED:
        sys.exit(f"   {status.error!r}")
    summary, seconds = status.state["summary"], (status.finished_at - status.created_at).total_seconds()
    print(f"   Indexed {summary['pages']:,} files, {summary['lines']:,} lines, in {seconds:.1f} s.")
    print(f"   Longest: {summary['longest']!r}. Common words: {', '.join(summary['keywords']) or 'none'}.")


def show_mirrors(run_id: int, scratch: Path) -> None:
    follow(run_id)
    # A failed run lets its running branches finish, and records them.
    while any(workflow_branches(run_id, status="running")):
        time.sleep(0.03)
    for branch in workflow_branches(run_id):
        record = scratch / f"{branch.item['name']}.calls"
        calls = record.read_text().split().count(str(run_id)) if record.exists() else 0
        print(f"     {branch.item['name']}  {branch.status:<10}  calls: {calls}  {branch.error_message or ''}".rstrip())


def show_backfill() -> None:
    from .backfill.models import Account
    from .backfill.workflows import grant_bonus

    def show(run_id: int) -> None:
        if (status := follow(run_id)).status is not RunStatus.COMPLETED:
            sys.exit(f"   {status.error!r}")
        for branch in workflow_branches(run_id, status="failed"):
            print(f"     account {branch.item:<6} failed  {branch.error_message}")
        counts = Account.objects.values_list("points").annotate(Count("pk")).order_by("points")
        print("   Accounts: " + ", ".join(f"{count:,} with points={points}" for points, count in counts) + ".")

    print(f"\n5. A backfill adds a point to each of {ACCOUNTS:,} rows, in chunks. Bad rows fail alone.")
    Account.objects.bulk_create(Account(pk=key) for key in range(1, ACCOUNTS + 1))
    full = Account.objects.filter(pk__in=FULL_ACCOUNTS)
    full.update(points=Account.MAX_POINTS)
    show(run_id := grant_bonus.dispatch())
    full.update(points=0)
    print("   The full accounts have been emptied. retry_failed() runs only those rows:")
    show(retry_failed(run_id))


def show_import() -> None:
    from .contacts.models import Contact, Upload
    from .contacts.workflows import import_contacts

    print(f"\n6. An import reads {CONTACTS:,} rows of CSV, as Excel saves it. Bad rows fail alone, and at once.")
    rows = (BAD_CONTACTS.get(line, f"Zoë Müller;person{line}@example.com") for line in range(2, CONTACTS + 2))
    file = ContentFile("\r\n".join(["Name;Email", *rows]).encode("cp1252"), "contacts.csv")
    upload = Upload.objects.create(owner=get_user_model().objects.create_user("demo"), file=file)
    if (status := follow(import_contacts.dispatch({"upload_id": upload.pk}))).status is not RunStatus.COMPLETED:
        sys.exit(f"   {status.error!r}")
    for branch in workflow_branches(status.id, status="failed"):
        print(f"     line {branch.item.line:<6} failed  {branch.error_message}")
    print(f"   Contacts: {Contact.objects.count():,}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(django.__file__).parent)
    folder = parser.parse_args().folder.expanduser().resolve()
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    with embedded_site(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        scratch = Path(directory)
        show_index(folder, scratch)

        five = [{"name": name, "latency": latency} for name, latency in LATENCIES.items()]
        state = {"mirrors": five, "mirror_folder": directory}
        (scratch / "pune.down").touch()
        print("\n2. First success among five mirrors. The quickest is down, and the losers are superseded.")
        show_mirrors(mirrors.to_any_mirror.dispatch(state), scratch)
        print("\n3. A quorum of three. Nobody waits for cork, which would take five seconds.")
        show_mirrors(mirrors.to_three_mirrors.dispatch(state), scratch)

        print("\n4. All of four mirrors. One is down, so the run fails.")
        run_id = mirrors.to_all_mirrors.dispatch(state | {"mirrors": [five[0], five[1], five[3], five[2]]})
        show_mirrors(run_id, scratch)
        (scratch / "pune.down").unlink()
        print("   The mirror is back. retry_workflow() calls only the branch that failed:")
        retry_workflow(run_id)
        show_mirrors(run_id, scratch)
        if workflow_status(run_id).status is not RunStatus.COMPLETED:
            sys.exit("The retry did not complete the run.")
        show_backfill()
        show_import()


if __name__ == "__main__":
    main()

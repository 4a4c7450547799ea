"""Sent after the commit, on a best-effort basis, by whichever process made the change.

Each gives `run_id`, `name` and `error`; `branch_failed` also gives `step` and `index`.
"""

from django.dispatch import Signal

workflow_completed = Signal()
workflow_failed = Signal()
workflow_cancelled = Signal()
workflow_late = Signal()
branch_failed = Signal()

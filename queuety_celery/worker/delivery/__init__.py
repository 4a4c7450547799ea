"""A Celery task that is a branch, from its message's arrival to its report. Celery runs it, and we count it."""

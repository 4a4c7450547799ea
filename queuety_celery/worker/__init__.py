"""What runs inside a Celery worker.

A `slot` is one Celery task at work on one run. Its `run_client` gets it leases, an executor runs their branches, and
`handler_call` makes each attempt. A project's own Celery task that is a branch has a `delivery` in place of a slot.

A process has four kinds of background thread: the `watchdog`, the `heartbeat`,
`maintenance`, and the outbound ones of `transport`. `inline` stands in for the process in eager mode and `drain()`.
"""

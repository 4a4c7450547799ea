"""One Celery task at work on one run: it gets leases, runs their branches and reports them."""

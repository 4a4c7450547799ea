"""The connections on which `queuety_celery.store` runs: the caller's own, a handler's, and a pool that only we use."""

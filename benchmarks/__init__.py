"""Benchmarks: `make bench`. Every result is checked, and every ratio is between figures of one run."""

import testproject  # noqa: F401 (it names the settings and makes the Celery app)

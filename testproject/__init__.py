"""A small Django and Celery site: the demo, the example workflows and the benchmarks."""

from .celery import app as celery_app

__all__ = ["celery_app"]

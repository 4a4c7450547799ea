"""A small Django and Celery site: the demo and the example workflows."""

from .celery import app as celery_app

__all__ = ["celery_app"]

"""Runs that take the place of a part of a Celery canvas: `chord`, `group` and `Workflow.s()`."""

from .signatures import chord, group

__all__ = ["chord", "group"]

"""Runs that take the place of a task in a Celery canvas: `chord`, and `Workflow.s()`."""

from .chords import chord

__all__ = ["chord"]
